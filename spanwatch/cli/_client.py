"""Calls a running server's API on behalf of a command."""

import json
import os
import urllib.error
import urllib.request
from typing import Any

from spanwatch.errors import UserError


def call(server: str, method: str, path: str, body: object = None) -> Any:
    """Send JSON and return the JSON answer. The token comes from SPANWATCH_TOKEN."""
    if not server.startswith(("http://", "https://")):
        raise UserError(f"--server must be an http:// or https:// URL, not {server!r}")
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        server.rstrip("/") + path, data, {"Content-Type": "application/json"}, method=method
    )
    if token := os.environ.get("SPANWATCH_TOKEN"):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        raise UserError(f"{server} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
    except OSError as error:
        raise UserError(f"cannot reach {server}: {getattr(error, 'reason', error)}") from None
    except ValueError:
        raise UserError(f"{server} did not answer as a spanwatch server does") from None
