"""Settings that are secrets: given in place, as `{ env = "NAME" }` or as `{ file = "PATH" }`."""

import base64
import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr

_BOT_PATHS = {
    "feishu": r"/open-apis/bot/(v2/)?hook/",
    "dingtalk": r"/robot/send\?(.*&)?access_token=",
    "wecom": r"/cgi-bin/webhook/send\?",
}


def _fetch(source: object) -> object:
    match source:
        case {"env": str(name), **rest} if not rest:
            if not (value := os.environ.get(name, "").strip()):
                # Someone may have put the secret itself where its variable's name belongs.
                shown = f" {name}" if name.isidentifier() and name.isupper() else ""
                raise ValueError(f"the environment variable{shown} is not set")
            return value
        case {"file": str(path), **rest} if not rest:
            try:
                value = Path(path).expanduser().read_text("utf-8-sig", "replace").strip()
            except OSError as error:
                raise ValueError(f"cannot read its file: {error.strerror}") from None
            if not value:
                raise ValueError("its file is empty")
            return value
        case dict():
            raise ValueError('must be text, { env = "NAME" } or { file = "PATH" }')
        case str() if re.search(r"\$\{[\w:]+\}|^\$[A-Z]+(_[A-Z]+)*$", source):
            # Taken as it stands, it would be a token that anyone could guess.
            raise ValueError('variables are not expanded in text: write { env = "NAME" }')
        case str():
            return source.strip()
    return source


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise ValueError("must be an http:// or https:// URL")
    return url


def _check_secret_url(url: SecretStr) -> SecretStr:
    check_url(url.get_secret_value())
    return url


def _refuse_bots(url: SecretStr) -> SecretStr:
    """They go by the path, since a company may host them itself."""
    for kind, path in _BOT_PATHS.items():
        if re.search(path, url.get_secret_value()):
            cure = f'add a table [alerts.destinations.NAME] with type = "{kind}" and this url'
            raise ValueError(f"is the URL of a {kind} bot, which would drop every alert in this format: {cure}")
    return url


def _check_header(value: SecretStr) -> SecretStr:
    if not value.get_secret_value().isprintable():
        raise ValueError("must be one line of text")
    return value


def _check_signing_secret(secret: SecretStr) -> SecretStr:
    for key in secret.get_secret_value().split() or [""]:
        try:
            encoded = key.removeprefix("whsec_").rstrip("=")
            size = len(base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
        except ValueError:
            size = 0
        if size < 24:
            raise ValueError("must be whsec_ and at least 24 bytes in base64: echo whsec_$(openssl rand -base64 32)")
    return secret


def reveal(secrets: dict[str, SecretStr]) -> dict[str, str]:
    return {name: secret.get_secret_value() for name, secret in secrets.items()}


Secret = Annotated[SecretStr, BeforeValidator(_fetch)]
SecretUrl = Annotated[Secret, AfterValidator(_check_secret_url)]
HookUrl = Annotated[SecretUrl, AfterValidator(_refuse_bots)]
SigningSecret = Annotated[Secret, AfterValidator(_check_signing_secret)]
Headers = dict[str, Annotated[Secret, AfterValidator(_check_header)]]
