"""One WebSocket for each agent process: spans and receipts come up, and signals, refusals and flags go down."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.listeners import EVERYTHING, Interest, Subscriber
from spanwatch.control.signals import read_receipt
from spanwatch.protocol import flag, refusals
from spanwatch.protocol.stream import (
    EVERY_RUN,
    HEARTBEAT_SECONDS,
    LARGEST_MESSAGE,
    MOST_HELD,
    PATH,
    PROTOCOL,
    AgentMessage,
    ServerMessage,
    is_id,
)
from spanwatch.streams.host import Unavailable, Unsaved
from spanwatch.streams.tasks import race
from spanwatch.web.access import admits_agent
from spanwatch.web.agents.receiver import RECEIVER, Answer, Export, Receiver
from spanwatch.web.agents.signals import EXTRAS, admit_listener, boards, follow_refusals, settle_header
from spanwatch.web.routes import Route

SOURCE = "stream"  # in metrics and dead letters
NEWS_AT_ONCE = 500  # signals and flags in one message
CLOSE_SECONDS = 1.0
LONGEST_REASON = 123  # bytes, by the WebSocket standard

_decode = msgspec.json.Decoder(AgentMessage).decode


class AgentStream:
    """A span costs one call to the receiver. Nothing is written for it until the agent asks, or the heartbeat comes."""

    def __init__(self, request: web.Request, socket: web.WebSocketResponse, listener: Subscriber) -> None:
        self._socket, self._listener = socket, listener
        self._receiver: Receiver = request.app[RECEIVER]
        self._host = self._receiver.host
        self._peer = request.remote or ""
        self._authorization = request.headers.get("Authorization", "")
        self._wants_refusals = request.query.get("refusals") == refusals.VERSION
        self._boards = boards(self._host, request.query.get("flags") == flag.VERSION)
        self._held: set[str] = set()
        self._received = 0  # messages, of either type
        self._unsaved: deque[int] = deque()  # the numbers of those with spans that wait for a commit
        self._asked: deque[int] = deque()  # and of those whose acknowledgement the agent waits for
        self._failure = ""  # why a message was not saved. From then on, nothing is acknowledged
        self._ending = WSCloseCode.GOING_AWAY, "the server is stopping, or the agent has fallen behind"

    async def serve(self) -> None:
        jobs = [self._read(), self._write()]
        if self._wants_refusals:
            jobs.append(follow_refusals(self._host.refusals, self._write_refusals))
        try:
            with suppress(ConnectionError):
                await race(*jobs)
        finally:
            self._release(list(self._held))
        code, reason = self._ending
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._socket.close(code=code, message=reason.encode("ascii", "replace")[:LONGEST_REASON])

    def beat(self) -> None:
        """Acknowledge what is saved, which also shows that we are alive. A token that is withdrawn ends the stream."""
        if not admits_agent(self._authorization, self._host.settings.server.tokens):
            self._end(WSCloseCode.POLICY_VIOLATION, "the token is no longer valid")
        if self._failure and not self._host.problem():  # on a new stream, the agent sends it all again
            self._end(WSCloseCode.TRY_AGAIN_LATER, self._failure)
        self._listener.wake()

    def _end(self, code: WSCloseCode, reason: str) -> None:
        if not self._listener.closed:
            self._ending = code, reason
            self._listener.close()

    async def _read(self) -> None:
        receive, take, on_answer = self._socket.receive, self._receiver.take, self._on_answer
        try:
            while not self._listener.closed:
                kind, data, _ = await receive()
                if kind is WSMsgType.BINARY:
                    self._received += 1
                    self._unsaved.append(self._received)
                    await take(Export(SOURCE, self._peer, data, data.startswith(b"{"), on_answer, patient=True))
                elif kind is WSMsgType.TEXT:
                    await self._obey(_decode(data))
                else:
                    return
        except Unavailable as error:
            self._end(WSCloseCode.TRY_AGAIN_LATER, str(error))
        except (UserError, msgspec.DecodeError, RecursionError) as error:
            self._end(WSCloseCode.POLICY_VIOLATION, str(error))

    async def _obey(self, message: AgentMessage) -> None:
        self._release(message.release)
        for id in message.hold:
            self._hold(id)
        for receipt in message.receipts:
            with suppress(Unsaved):  # the host saves it as soon as it can
                await self._host.send(read_receipt(bytes(receipt), clock.now()))
        self._received += 1
        if message.ack:
            self._asked.append(self._received)
            if self._unsaved:
                self._receiver.answer_soon()
            self._answer_if_asked()

    def _hold(self, id: str) -> None:
        if id in self._held:
            return
        if not (is_id(id) or id == EVERY_RUN):
            raise UserError("hold takes the ids of traces and runs, as 32 or 16 hexadecimal digits in lower case")
        if len(self._held) >= MOST_HELD:
            raise UserError(f"one stream may hold {MOST_HELD:,} ids: release those of runs that have ended")
        self._held.add(id)
        for board in self._boards:
            board.audience.add(self._listener, _interest(id))
            self._listener.catch_up(board.matching((), ()) if id == EVERY_RUN else board.addressed_to(id))

    def _release(self, ids: list[str]) -> None:
        for id in self._held.intersection(ids):
            self._held.remove(id)
            for board in self._boards:
                board.audience.remove(self._listener, _interest(id))

    def _on_answer(self, answer: Answer) -> None:
        """Spans that cannot be read have been set aside, and to send them again would not help."""
        if isinstance(answer, Unsaved):  # the stream stays open, so that kills still reach the agent
            self._failure = str(answer)
        elif isinstance(answer, Unavailable):
            self._end(WSCloseCode.TRY_AGAIN_LATER, str(answer))
        elif not (self._listener.closed or self._failure):  # else an earlier message may not have been saved
            self._unsaved.popleft()
            if self._asked:
                self._answer_if_asked()

    def _saved(self) -> int:
        return self._unsaved[0] - 1 if self._unsaved else self._received

    def _answer_if_asked(self) -> None:
        while self._asked and self._asked[0] <= self._saved():
            self._asked.popleft()
            self._listener.wake()

    async def _write(self) -> None:
        while not self._listener.closed:
            news = await self._listener.wait()
            saved = self._saved()
            # The acknowledgement of a hold tells the agent that it has been sent all that is in force, so it is last.
            for at in range(0, len(news) or 1, NEWS_AT_ONCE):
                message = ServerMessage(ack=saved if at + NEWS_AT_ONCE >= len(news) else None)
                for is_flag, json in news[at : at + NEWS_AT_ONCE]:
                    (message.flags if is_flag else message.signals).append(msgspec.Raw(json))
                await self._send(message)

    async def _write_refusals(self, changes: bytes) -> None:
        await self._send(ServerMessage(refusals=msgspec.Raw(changes)))

    async def _send(self, message: ServerMessage) -> None:
        await self._socket.send_frame(msgspec.json.encode(message), WSMsgType.TEXT)


def _interest(id: str) -> Interest:
    return EVERYTHING if id == EVERY_RUN else ("held", id)


STREAMS = web.AppKey("streams", set[AgentStream])


async def heartbeats(app: web.Application) -> AsyncIterator[None]:
    """One timer for all streams, which costs far less than one for each."""
    streams = app[STREAMS] = set()

    async def beat() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for stream in streams:
                stream.beat()

    task = asyncio.create_task(beat())
    yield
    task.cancel()


@Route(f"GET {PATH}", status=101, parameters=EXTRAS, allow_head=False)
async def open_stream(request: web.Request) -> web.StreamResponse:
    """A WebSocket with the subprotocol `spanwatch.v1`: spans go up, and the signals of the runs held come down."""
    host = admit_listener(request)
    largest = min(LARGEST_MESSAGE, host.settings.limits.request_bytes)
    socket = web.WebSocketResponse(protocols=[PROTOCOL], compress=False, max_msg_size=largest + 1)
    offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    if PROTOCOL not in offered or not socket.can_prepare(request):
        raise UserError(f"this is a WebSocket, and it needs the subprotocol {PROTOCOL}")
    socket.headers.update(settle_header(host))
    with host.signals.listener() as listener:
        stream = AgentStream(request, socket, listener)
        try:
            await socket.prepare(request)
        except ConnectionError:  # the agent gave up while it waited
            return web.Response()
        request.app[STREAMS].add(stream)
        try:
            await stream.serve()
        finally:
            request.app[STREAMS].remove(stream)
    return socket
