"""A JSON POST, signed to the Standard Webhooks specification."""

from datetime import UTC, datetime

import msgspec
from standardwebhooks import Webhook as Signer

from spanwatch.alerts.destinations.base import Destination, Refused, Retry, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Headers, HookUrl, SigningSecret, reveal
from spanwatch.common import clock

# The specification retries every failure. These are the client errors that a deployment or a new secret can cure.
_CURABLE = (401, 403, 404, 405, 409)


class Webhook(Destination):
    url: HookUrl  # where each message is posted
    secret: SigningSecret | None = None  # signs; in a rotation, several with spaces
    headers: Headers = {}  # sent with each request

    async def send(self, message: Message, transport: Transport) -> None:
        body = msgspec.json.encode(message)
        now = datetime.fromtimestamp(clock.now(), UTC)
        headers = reveal(self.headers) | {"webhook-id": message.id, "webhook-timestamp": str(int(now.timestamp()))}
        if self.secret:
            keys = self.secret.get_secret_value().split()
            headers["webhook-signature"] = " ".join(Signer(key).sign(message.id, now, body.decode()) for key in keys)
        try:
            await transport.post(self.url, body, headers)
        except Refused as error:
            if error.status in _CURABLE:
                raise Retry(str(error), status=error.status, after=error.after) from None
            raise
