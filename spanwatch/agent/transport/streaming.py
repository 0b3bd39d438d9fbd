"""Keeps the stream open. Where it cannot be opened, signals come as server-sent events, and it is tried again later."""

import logging
import random
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlencode

from spanwatch.agent.transport.base import Listener, Unavailable
from spanwatch.agent.transport.holdings import CONFIRM_SECONDS, Holdings
from spanwatch.agent.transport.http import HttpTransport, unavailable
from spanwatch.agent.transport.stream import OpenStream
from spanwatch.agent.transport.websocket import WebSocket
from spanwatch.content.values import number
from spanwatch.protocol.flag import SETTLE_HEADER
from spanwatch.protocol.stream import PATH, PROTOCOL

log = logging.getLogger("spanwatch")

FIRST_RETRY_SECONDS = 5.0
LONGEST_RETRY_SECONDS = 300.0
# Attempts in a row that connect and get no acknowledgement. A server that is only slow gets a second chance, since the
# event stream would cost it more.
MOST_FALSE_STARTS = 2


class NoStream(Exception):
    """Something answers at the address, but it does not open a stream."""


class Streaming:
    def __init__(self, http: HttpTransport, holdings: Holdings) -> None:
        self.tried = threading.Event()  # the first attempt to open it is over
        self.on_progress: Callable[[], None] = lambda: None  # messages were acknowledged, or a stream began or ended
        self._http, self._holdings = http, holdings
        self._stream: OpenStream | None = None
        self._questions: deque[threading.Event] = deque()
        self._prompt = True  # the server answered the latest question in time
        self._false_starts = 0
        self._closed = False
        self._jitter = random.Random()

    def current(self) -> OpenStream | None:
        stream = self._stream
        return stream if stream and not stream.failure else None

    def listen(self, listener: Listener) -> None:
        """As `ServerTransport.listen`."""
        if self._stream is None:
            try:
                self._open_unless_hopeless(listener)
            except NoStream as error:
                log.debug("using plain OTLP and the event stream for now, as %s", error)
            finally:
                self.tried.set()
        if stream := self._stream:
            self._follow(stream, listener)
        else:
            self._fall_back(listener)

    def _open_unless_hopeless(self, listener: Listener) -> None:
        if self._false_starts >= MOST_FALSE_STARTS:
            raise NoStream("requests for a stream get no answer, or the stream ends at once")
        self._stream = self._open(listener)

    def _follow(self, stream: OpenStream, listener: Listener) -> None:
        def progress() -> None:
            if stream.acknowledged and not stream.failure:
                listener.ready()
            self.on_progress()

        if self._closed:
            stream.fail(Unavailable("the connection is closed"))
        try:
            stream.read(listener, progress)
        finally:
            self._stream = None
            self._false_starts = 0 if stream.acknowledged else self._false_starts + 1

    def _fall_back(self, listener: Listener) -> None:
        over, opened = threading.Event(), list[OpenStream]()

        def keep_trying() -> None:
            wait = FIRST_RETRY_SECONDS
            while not over.wait(wait * self._jitter.uniform(0.5, 1)):
                wait = min(wait * 2, LONGEST_RETRY_SECONDS)
                with suppress(Exception):
                    opened.append(self._open(listener))
                    while not over.wait(0.05):  # the event stream may be between two connections
                        self._http.refresh()

        trying = threading.Thread(target=keep_trying, name="spanwatch-retry", daemon=True)
        trying.start()
        try:
            while not (opened or self._closed):
                self._http.listen(listener)
        finally:
            over.set()
            trying.join()
            self._stream = opened[0] if opened else None
            if self._closed:
                self.close()

    def _open(self, listener: Listener) -> OpenStream:
        url = self._http.websocket_url(f"{PATH}?{urlencode(listener.extras())}")
        socket = WebSocket(self._http.connect(), url, PROTOCOL)
        try:
            settle_seconds = self._shake_hands(socket)
        except Exception:
            socket.close()
            raise
        self._holdings.start_over()
        stream = OpenStream(socket, self._holdings, settle_seconds)
        stream.send(ack=True)
        return stream

    def _shake_hands(self, socket: WebSocket) -> float | None:
        try:
            answer = socket.shake_hands(self._http.headers)
        except (Unavailable, OSError):
            self._false_starts += 1
            raise
        if answer.status_code == 503 and "Retry-After" in answer.headers:  # it is busy, and has no other room either
            raise unavailable(503, answer.reason_phrase, answer.headers["Retry-After"], bytes(answer.body or b""))
        if not socket.agreed:
            raise NoStream(f"the request for a stream was answered with {answer.status_code}")
        return number(answer.headers.get(SETTLE_HEADER))

    def ask(self) -> threading.Event | None:
        """An event that is set once we have heard the signals for all that we hold. None if it is not worth a wait."""
        if not self.current():
            return None
        self._questions.append(answered := threading.Event())
        self._holdings.hurry()
        return answered if self._prompt else None

    def announce(self) -> None:
        """A thread's work: tell the server of new runs, unless spans have taken the news along already."""
        while not self._closed:
            self._holdings.wait()
            questions = [self._questions.popleft() for _ in range(len(self._questions))]
            if stream := self.current():
                number = stream.send(ack=bool(questions))
                if questions:
                    self._prompt = stream.reaches(number, CONFIRM_SECONDS)
            for answered in questions:
                answered.set()

    def close(self) -> None:
        self._closed = True
        self._holdings.hurry()
        if stream := self._stream:
            stream.fail(Unavailable("the connection is closed"))
