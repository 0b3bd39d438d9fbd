"""One connection of the stream: it numbers what it sends, and passes on what it hears."""

import threading
from collections.abc import Sequence

import msgspec

from spanwatch.agent.transport.base import TIMEOUT, Unavailable
from spanwatch.agent.transport.listener import Listener
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.agent.transport.websocket import WebSocket
from spanwatch.protocol.stream import HEARTBEAT_SECONDS, AgentMessage, ServerMessage

SILENCE = 4 * HEARTBEAT_SECONDS

_decode = msgspec.json.Decoder(ServerMessage).decode


class OpenStream:
    def __init__(self, socket: WebSocket, listener: Listener) -> None:
        self.acknowledged = 0  # of the messages that we have sent
        self.failure: Exception | None = None
        self._socket, self._listener = socket, listener
        self._sent = 0
        self._sending = threading.Lock()
        self._progress = threading.Condition()
        listener.holdings.start_over()

    def send(self, spans: bytes = b"", receipts: Sequence[bytes] = (), ack: bool = False) -> int:
        """Any change in what we hold goes along. Returns the number that `acknowledged` must reach."""
        with self._sending:
            if self.failure:  # the changes are for the next stream
                return self._sent + 1
            texts = list(self._listener.holdings.changes())
            if receipts or ack:
                texts.append(AgentMessage(receipts=list(map(msgspec.Raw, receipts)), ack=ack))
            messages: list[bytes | str] = [spans] if spans else []
            messages += [msgspec.json.encode(text).decode() for text in texts]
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

    def demand(self, number: int, timeout: float = TIMEOUT) -> bool:
        """As `reaches`, but a stream that does not answer is given up."""
        if not (reached := self.reaches(number, timeout)):
            self.fail(TimeoutError("it does not answer"))
        return reached

    def read(self) -> None:
        """Until the connection ends, and then it raises."""
        listener, refusals = self._listener, RefusalList()
        try:
            for message in map(_decode, self._socket.messages(SILENCE)):
                for signal in message.signals:
                    listener.hear(bytes(signal))
                if listener.recorder:
                    for flag in message.flags:
                        listener.recorder.hear(bytes(flag))
                if message.refusals:
                    listener.update(refusals, bytes(message.refusals))
                if message.ack is not None and message.ack > self.acknowledged:
                    with self._progress:
                        self.acknowledged = message.ack
                        self._progress.notify_all()
                    listener.caught_up(hears_shared=True)
                    listener.on_progress()
        except Exception as error:
            self.fail(error)
            listener.on_progress()
            raise Unavailable(str(self.failure)) from None

    def fail(self, error: Exception) -> None:
        with self._progress:
            self.failure = self.failure or error
            self._progress.notify_all()
        self._socket.interrupt()
