"""Calls a running server's API on behalf of a command."""

import getpass
import json
import os
import sys
from typing import Any
from urllib.parse import urlencode

from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain


def get(server: str, path: str, answer: Any = Any, /, **query: object) -> Any:
    """`answer` is the type that the answer must have."""
    given = {name: value for name, value in query.items() if value is not None}
    return call(server, "GET", f"{path}?{urlencode(given, doseq=True)}", answer=answer)


def post(server: str, path: str, author: str | None, **fields: object) -> Any:
    return call(server, "POST", path, fields | {"author": author or getpass.getuser()})


def call(server: str, method: str, path: str, body: object = None, answer: Any = Any) -> Any:
    """Send JSON and return the JSON answer. The token comes from SPANWATCH_TOKEN."""
    import http.client
    import urllib.request

    import msgspec

    if not server.startswith(("http://", "https://")):
        raise UserError(f"--server must be an http:// or https:// URL, not {server!r}")
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        server.rstrip("/") + path, data, {"Content-Type": "application/json"}, method=method
    )
    if token := os.environ.get("SPANWATCH_TOKEN", "").strip():
        if not (token.isascii() and token.isprintable()):
            raise UserError("SPANWATCH_TOKEN holds characters that no token has, such as curly quotes")
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            if "Spanwatch-History" in response.headers:
                print(f"History on {server} is catching up, so this lacks the latest runs.", file=sys.stderr)
            return msgspec.convert(json.loads(response.read() or "null"), answer)
    except urllib.error.HTTPError as error:
        # Ours are a line of text. A proxy's, or another program's, may be a whole page.
        ours = error.headers.get_content_type() == "text/plain"
        cause = error.read(500).decode(errors="replace").strip() if ours else error.reason
        raise UserError(plain(f"{server} answered {error.code}: {cause}")) from None
    except OSError as error:
        cause = str(getattr(error, "reason", error))
        raise UserError(f"cannot reach {server}: {cause}. Name a running server with --server") from None
    except msgspec.ValidationError:
        raise UserError(f"{server} did not answer as this version of spanwatch does") from None
    except (ValueError, http.client.HTTPException):
        raise UserError(f"{server} did not answer as a spanwatch server's HTTP port does") from None
