"""Calls a running server's API on behalf of a command."""

import http.client
import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain


def call(server: str, method: str, path: str, body: object = None) -> Any:
    """Send JSON and return the JSON answer. The token comes from SPANWATCH_TOKEN."""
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
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        # Ours are a line of text. A proxy's, or another program's, may be a whole page.
        ours = error.headers.get_content_type() == "text/plain"
        cause = error.read(500).decode(errors="replace").strip() if ours else error.reason
        raise UserError(plain(f"{server} answered {error.code}: {cause}")) from None
    except OSError as error:
        cause = str(getattr(error, "reason", error))
        raise UserError(f"cannot reach {server}: {cause}. Name a running server with --server") from None
    except (ValueError, http.client.HTTPException):
        raise UserError(f"{server} did not answer as a spanwatch server's HTTP port does") from None
