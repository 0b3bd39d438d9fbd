"""A WebSocket on a socket that is already connected. One thread reads it, and any may write.

The `websockets` package has a threaded client, but there a writer who waits for room keeps the reader from a kill.
"""

import logging
import selectors
import socket
import ssl
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES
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
    def __init__(self, connected: socket.socket, url: str, subprotocol: str, headers: Mapping[str, str]) -> None:
        """Raises unless the handshake succeeds."""
        self._socket = connected
        self._protocol = ClientProtocol(
            parse_uri(url), subprotocols=[Subprotocol(subprotocol)], max_size=LARGEST_MESSAGE, logger=_quiet
        )
        self._using = threading.Lock()  # neither TLS nor the protocol may be used by two threads at once
        self._writing = threading.Lock()
        connected.setblocking(False)
        request = self._protocol.connect()
        request.headers.update(headers)
        self._protocol.send_request(request)
        self.send(())
        response, *self._frames = self._read(TIMEOUT)
        if self._protocol.handshake_exc or not self._protocol.subprotocol:
            raise Unavailable(f"the request for a stream was answered with {response.status_code}")
        self.headers: Mapping[str, str] = response.headers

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
            for frame in self._frames:
                if frame.opcode not in DATA_OPCODES:
                    self.send(())
                    continue
                message += frame.data
                if frame.fin:
                    yield message
                    message = b""
            if close := self._protocol.close_rcvd:
                raise Unavailable(f"it closed the stream: {close.reason or close}")
            self._frames = self._read(silence)

    def _read(self, timeout: float) -> list[Any]:
        """The next frames, or the handshake's answer."""
        while True:
            try:
                with self._using:
                    self._protocol.receive_data(data := self._socket.recv(READ_BYTES))
                    if events := self._protocol.events_received():
                        return events
                if error := self._protocol.handshake_exc or self._protocol.parser_exc or not data:
                    raise Unavailable(str(error) if data else "it closed the connection")
            except _NOT_NOW:
                self._wait(selectors.EVENT_READ, timeout)

    def _wait(self, event: int, timeout: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, event)
            if not selector.select(timeout):
                raise TimeoutError("it does not answer")

    def interrupt(self) -> None:
        """Make the reader and any writer raise."""
        with self._using:
            interrupt(self._socket)

    def close(self) -> None:
        with self._using:
            self._socket.close()


def interrupt(connected: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connected, socket.SHUT_RDWR)  # beneath TLS, which another thread may be reading
