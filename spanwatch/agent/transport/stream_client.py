"""Keeps the stream open. Where it cannot be opened, signals come as server-sent events, and it is tried again later."""

import logging
import queue
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPResponse
from urllib.parse import urlencode

from spanwatch.agent.transport.base import Unavailable, start_thread
from spanwatch.agent.transport.http import LONGEST_EXPLANATION, HttpClient, failure
from spanwatch.agent.transport.listener import Listener
from spanwatch.agent.transport.open_stream import OpenStream
from spanwatch.agent.transport.outage import jitter
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.agent.transport.waiting import Waiting
from spanwatch.agent.transport.websocket import WebSocket, interrupt
from spanwatch.content.values import number
from spanwatch.protocol import flag, refusals
from spanwatch.protocol.stream import PATH, PROTOCOL

log = logging.getLogger("spanwatch")

FIRST_RETRY_SECONDS = 5.0
LONGEST_RETRY_SECONDS = 300.0
GATHER_SECONDS = 0.05  # in which a short run may end, or a span may take the news of it along
CONFIRM_SECONDS = 0.1  # how long a sub-agent waits to hear whether its run has been killed
EVENTS_SILENCE = 30.0  # the server writes at least every 10 s
LONGEST_LINE = 1 << 20


class StreamClient(HttpClient):
    def __init__(self, url: str, token: str | None, tls: ssl.SSLContext | None) -> None:
        super().__init__(url, token, tls)
        self._stream: OpenStream | None = None
        self._events: socket.socket | None = None  # None again once it is to be opened anew
        self._news: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()  # with an event if someone waits
        self._prompt = True  # the server answered the latest question in time
        self._query: dict[str, str] = {}
        self._timed_out = self._closed = False

    def current(self) -> OpenStream | None:
        stream = self._stream
        return stream if stream and not stream.failure else None

    def listen(self, listener: Listener) -> None:
        if not self._query:
            self._query = {"refusals": refusals.VERSION} | ({"flags": flag.VERSION} if listener.recorder else {})
            listener.holdings.on_news = lambda: self._news.put(None)
            start_thread("holdings", self._announce)
        self._stream = None
        try:
            with self._websocket() as websocket:
                if listener.recorder:
                    listener.recorder.connected(number(websocket.headers.get(flag.SETTLE_HEADER)))
                self._stream = OpenStream(websocket, listener)
                self._stream.send(ack=True)
                if not self._closed:
                    self._stream.read()
        except Exception as error:
            # A server that is only slow gets a second chance, since the event stream would cost it more.
            self._timed_out = isinstance(error, TimeoutError) and not self._timed_out
            if self._timed_out or self._closed or (self._stream and self._stream.acknowledged):
                raise
            log.debug("trying plain OTLP and the event stream for now, as %s", error)
            self._fall_back(listener)

    @contextmanager
    def _websocket(self) -> Iterator[WebSocket]:
        url = f"{self.url.scheme.replace('http', 'ws')}://{self.url.netloc}{self.path}{PATH}?{urlencode(self._query)}"
        with closing(self.connection()) as connection:
            connection.connect()
            with closing(WebSocket(connection.sock, url, PROTOCOL, self.headers)) as websocket:
                yield websocket

    def _fall_back(self, listener: Listener) -> None:
        with closing(self.connection()) as connection:
            connection.connect()
            self._events = connection.sock
            if self._closed:
                return
            shared, over = listener.holdings.shared, threading.Event()
            query = urlencode(self._query | ({} if shared else {"service": listener.service}))
            start_thread("retry", lambda: self._await_stream(over))
            try:
                connection.sock.settimeout(EVENTS_SILENCE)
                headers = self.headers | {"Accept": "text/event-stream"}
                connection.request("GET", f"{self.path}/v1/signals?{query}", headers=headers)
                with connection.getresponse() as response:
                    _read_events(response, listener, shared)
            except Exception:
                if self._events:
                    raise
            finally:
                over.set()

    def _await_stream(self, over: threading.Event) -> None:
        """Ends the event stream once the stream can be opened."""
        wait = FIRST_RETRY_SECONDS
        while not over.wait(wait * jitter(0.5, 1)):
            wait = min(wait * 2, LONGEST_RETRY_SECONDS)
            with suppress(Exception), self._websocket():
                self.refresh()

    def refresh(self) -> None:
        """Have the event stream opened anew. The stream needs no such word, since it is told what we hold."""
        events, self._events = self._events, None
        if events:
            interrupt(events)

    def ask(self) -> Waiting:
        """Until the stream has brought the signals for all that we hold, unless it has been slow to."""
        self._news.put(answered := threading.Event())
        return Waiting(answered.is_set, CONFIRM_SECONDS if self._prompt else 0.0)

    def _announce(self) -> None:
        """Tell the server of new runs, unless spans have taken the news along already."""
        while not self._closed:
            news, deadline = [self._news.get()], time.monotonic() + GATHER_SECONDS
            with suppress(queue.Empty):
                while True:
                    deadline = 0.0 if news[-1] else deadline
                    news.append(self._news.get(timeout=max(0.0, deadline - time.monotonic())))
            questions = list(filter(None, news))
            if stream := self.current():
                sent = stream.send(ack=bool(questions))
                if questions:
                    self._prompt = stream.reaches(sent, CONFIRM_SECONDS)
            for answered in questions:
                answered.set()

    def close(self) -> None:
        self._closed = True
        super().close()
        self._news.put(None)
        self.refresh()
        if stream := self._stream:
            stream.fail(Unavailable("the connection is closed"))


def _read_events(response: HTTPResponse, listener: Listener, shared: bool) -> None:
    """Until the connection ends, and then it raises."""
    if response.status >= 300:
        raise failure(response, response.read(LONGEST_EXPLANATION) if response.status == 503 else b"")
    if response.headers.get_content_type() != "text/event-stream":
        raise Unavailable("it does not answer as a spanwatch server does")
    listener.caught_up(hears_shared=shared)
    if listener.recorder:
        listener.recorder.connected(number(response.getheader(flag.SETTLE_HEADER)))
    entries, event = RefusalList(), b""
    while line := response.readline(LONGEST_LINE):
        field, _, value = line.strip().partition(b":")
        if field == b"event" or line.isspace():
            event = value.strip()
        elif field == b"data" and event == refusals.EVENT:
            listener.update(entries, value)
        elif field == b"data" and event == flag.EVENT and listener.recorder:
            listener.recorder.hear(value)
        elif field == b"data":
            listener.hear(value)
    raise Unavailable("it closed the connection")
