"""One connection of the stream: it numbers what it sends, and passes on what it hears."""

import threading
from collections.abc import Callable, Sequence

import msgspec

from spanwatch.agent.transport.base import TIMEOUT, Listener, Unavailable
from spanwatch.agent.transport.holdings import Holdings
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.agent.transport.websocket import WebSocket
from spanwatch.protocol.stream import HEARTBEAT_SECONDS, AgentMessage, ServerMessage

SILENCE = 4 * HEARTBEAT_SECONDS
IDS_AT_ONCE = 10_000  # well inside the largest message

_decode = msgspec.json.Decoder(ServerMessage).decode


class OpenStream:
    def __init__(self, socket: WebSocket, holdings: Holdings, settle_seconds: float | None) -> None:
        self.acknowledged = 0  # of the messages that we have sent
        self.failure: Exception | None = None
        self._socket, self._holdings, self._settle_seconds = socket, holdings, settle_seconds
        self._sent = 0
        self._sending = threading.Lock()
        self._progress = threading.Condition()

    def send(self, spans: bytes = b"", receipts: Sequence[bytes] = (), ack: bool = False) -> int:
        """Any change in what we hold goes along. Returns the number that `acknowledged` must reach."""
        with self._sending:
            last = self._holdings.changes()
            messages: list[bytes | str] = []
            while len(last.release) + len(last.hold) > IDS_AT_ONCE:
                messages.append(_text(_split_off(last)))
            if spans:
                messages.append(spans)
            last.receipts, last.ack = list(map(msgspec.Raw, receipts)), ack
            if last.hold or last.release or receipts or ack:
                messages.append(_text(last))
            if not messages:
                return self._sent
            self._sent += len(messages)
            try:
                self._socket.send(messages)
            except Exception as error:
                self.fail(error)
            return self._sent

    def reaches(self, number: int, timeout: float) -> bool:
        """Whether that message is acknowledged in time."""
        with self._progress:
            self._progress.wait_for(lambda: self.acknowledged >= number or self.failure, timeout)
        return self.acknowledged >= number

    def wait(self, number: int, timeout: float = TIMEOUT) -> None:
        """Raises Unavailable, and gives the connection up, unless that message is acknowledged."""
        if not self.reaches(number, timeout):
            self.fail(TimeoutError("it does not answer"))
            raise Unavailable(str(self.failure))

    def read(self, listener: Listener, on_progress: Callable[[], None]) -> None:
        """Until the connection ends, and then it raises."""
        refusals = RefusalList()
        try:
            if listener.flags:
                listener.flags.connected(self._settle_seconds)
            for data in self._socket.messages(SILENCE):
                message = _decode(data)
                _pass_on(message, listener, refusals)
                if message.ack is not None and message.ack > self.acknowledged:
                    with self._progress:
                        self.acknowledged = message.ack
                        self._progress.notify_all()
                    on_progress()
        except Exception as error:
            self.fail(error)
            raise Unavailable(str(self.failure)) from None
        finally:
            self._socket.close()
            on_progress()

    def fail(self, error: Exception) -> None:
        with self._progress:
            self.failure = self.failure or error
            self._progress.notify_all()
        self._socket.interrupt()


def _pass_on(message: ServerMessage, listener: Listener, refusals: RefusalList) -> None:
    for signal in message.signals:
        listener.hear(bytes(signal))
    if listener.flags:
        for flag in message.flags:
            listener.flags.hear(bytes(flag))
    if message.refusals:
        listener.update(refusals, bytes(message.refusals))


def _split_off(message: AgentMessage) -> AgentMessage:
    """Releases go first, so that the server's limit is not passed on the way."""
    if message.release:
        part, message.release = AgentMessage(release=message.release[:IDS_AT_ONCE]), message.release[IDS_AT_ONCE:]
    else:
        part, message.hold = AgentMessage(hold=message.hold[:IDS_AT_ONCE]), message.hold[IDS_AT_ONCE:]
    return part


def _text(message: AgentMessage) -> str:
    return msgspec.json.encode(message).decode()
