"""A WebSocket on a socket that is already connected. One thread reads it, and any may write."""

import logging
import selectors
import socket
import ssl
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, Frame
from websockets.http11 import Response
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from spanwatch.agent.transport.base import TIMEOUT, Unavailable

READ_BYTES = 1 << 16
LARGEST_MESSAGE = 16 << 20

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# At DEBUG the library logs the request's headers, and the token is among them.
_quiet = logging.getLogger("spanwatch.websocket")
_quiet.setLevel(logging.WARNING)


class WebSocket:
    """The socket never blocks, so that a writer who waits for room does not keep the reader from a kill."""

    def __init__(self, connected: socket.socket, url: str, subprotocol: str) -> None:
        self._socket = connected
        self._protocol = ClientProtocol(
            parse_uri(url), subprotocols=[Subprotocol(subprotocol)], max_size=LARGEST_MESSAGE, logger=_quiet
        )
        self._using = threading.Lock()  # neither TLS nor the protocol may be used by two threads at once
        self._writing = threading.Lock()
        self._events: list[object] = []
        connected.setblocking(False)

    def shake_hands(self, headers: Mapping[str, str]) -> Response:
        """Returns the answer, whatever its status. `agreed` says whether it has opened the WebSocket."""
        request = self._protocol.connect()
        request.headers.update(headers)
        self._protocol.send_request(request)
        self.send(())
        while not self._events:
            if self._protocol.handshake_exc:
                raise Unavailable(str(self._protocol.handshake_exc))
            self._read(TIMEOUT)
        response = self._events.pop(0)
        assert isinstance(response, Response)
        return response

    @property
    def agreed(self) -> bool:
        return self._protocol.handshake_exc is None and self._protocol.subprotocol is not None

    def send(self, messages: Iterable[bytes | str]) -> None:
        """All go in one write, after any answers that the protocol owes."""
        with self._writing:
            with self._using:
                for message in messages:
                    if isinstance(message, str):
                        self._protocol.send_text(message.encode())
                    else:
                        self._protocol.send_binary(message)
                unsent = memoryview(b"".join(self._protocol.data_to_send()))
            while unsent:
                try:
                    with self._using:
                        unsent = unsent[self._socket.send(unsent) :]
                except _NOT_NOW:
                    self._wait(selectors.EVENT_WRITE, TIMEOUT)

    def messages(self, silence: float) -> Iterator[bytes]:
        """Ends by raising: when the connection closes, or nothing has come for `silence` seconds."""
        message = b""
        while True:
            events, self._events = self._events, []
            for frame in events:
                if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                    message += frame.data
                    if frame.fin:
                        yield message
                        message = b""
                else:
                    self.send(())
            if close := self._protocol.close_rcvd or self._protocol.close_sent:
                raise Unavailable(f"it closed the stream: {close.reason or close}")
            self._read(silence)

    def _read(self, timeout: float) -> None:
        while True:
            try:
                with self._using:
                    if data := self._socket.recv(READ_BYTES):
                        self._protocol.receive_data(data)
                    else:
                        self._protocol.receive_eof()  # which may be what ends the body of a refusal
                    self._events += self._protocol.events_received()
            except _NOT_NOW:
                self._wait(selectors.EVENT_READ, timeout)
                continue
            if not (data or self._events):
                raise Unavailable("it closed the connection")
            return

    def _wait(self, event: int, timeout: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, event)
            if not selector.select(timeout):
                raise TimeoutError("it does not answer")

    def interrupt(self) -> None:
        """Make the reader and any writer raise."""
        with self._using, suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS

    def close(self) -> None:
        self.interrupt()
        with self._using:
            self._socket.close()
