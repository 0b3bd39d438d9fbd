"""Block Kit for Slack's incoming webhooks, and for anything that speaks their format."""

import html
import re
from typing import Any

from spanwatch.alerts.destinations.base import Chat, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import HookUrl
from spanwatch.alerts.text import inert

_ICONS = {"resolved": "✅", "digest": "📋", "critical": "🚨", "warning": "⚠️", "info": "🔹"}
_HEADER, _SECTION, _FIELD, _FIELDS, _TEXT = 150, 3000, 2000, 10, 4000  # Slack's limits


class Slack(Chat):
    url: HookUrl  # of an incoming webhook

    async def send(self, message: Message, transport: Transport) -> None:
        await transport.post(self.url, payload(message))


def payload(message: Message) -> dict[str, Any]:
    """Everything that came from a span goes in as plain text. Only our own links are marked up."""
    icon = _ICONS[message.severity if message.status == "firing" else message.status]
    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": _plain(f"{icon} {message.title}", _HEADER)},
        {"type": "section", "text": _plain("\n".join(message.story()), _SECTION)},
    ]
    fields = [_plain(detail, _FIELD) for detail in message.details]
    blocks += [{"type": "section", "fields": fields[at : at + _FIELDS]} for at in range(0, len(fields), _FIELDS)]
    links = [f"<{html.escape(url, False).replace('|', '%7C')}|{label}>" for label, url in message.labelled_links()]
    if elements := [{"type": "mrkdwn", "text": link, "verbatim": True} for link in links if len(link) <= _SECTION]:
        blocks.append({"type": "context", "elements": elements})
    blocks += [{"type": "section", "text": _plain(advice, _SECTION)} for advice in message.what_to_do()]
    return {
        # Shown in a phone's notification, and by services that know no blocks.
        "text": _escape(f"{icon} {message.title}\n" + "\n".join(message.story()), _TEXT),
        "blocks": blocks,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _plain(text: str, limit: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escape(text, limit), "emoji": False}


def _escape(text: str, limit: int) -> str:
    escaped = html.escape(inert(text), quote=False)
    # Counted in UTF-16 units, which fits however a service counts characters.
    units = escaped.encode("utf-16-le")
    if len(units) <= 2 * limit:
        return escaped
    return re.sub(r"&\w*$", "", units[: 2 * (limit - 1)].decode("utf-16-le", "ignore")) + "…"
