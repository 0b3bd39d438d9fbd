"""Runs the demo's scenes, and prints what really came of each."""

import asyncio
import logging
import random
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict
from textwrap import shorten
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import NoOpTracer
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from spanwatch.agent import RunKilled, connect, current_run
from spanwatch.common.errors import UserError
from spanwatch.common.figures import money
from spanwatch.demo import scripts
from spanwatch.demo.actor import MODELS, Cast, Conversation
from spanwatch.demo.inbox import Inbox, listening
from spanwatch.demo.scripts import BILLING, RESEARCH, SALES, SUPPORT
from spanwatch.demo.server import Server, serving
from spanwatch.prices import Prices, PriceSettings
from spanwatch.protocol.step import Step

PACE = 0.15  # seconds a model call: quicker than life, so that the demo is short
RECORDING_SECONDS = 10
LINE = 90  # characters
BEAT = 0.5  # between scenes, for the reader
BASELINE_SECONDS = 3.0  # for the usual runs to close, so that their P99 is known


class Scene(NamedTuple):
    agent: str
    detector: str
    story: str
    script: scripts.Script


async def _cost_spike(cast: Cast) -> None:
    await scripts.learn_usual_costs(cast)
    while True:  # on a busy machine the first may come before the baseline has settled
        await asyncio.sleep(BASELINE_SECONDS)
        await scripts.read_a_huge_page(cast)


SCENES = [
    Scene(RESEARCH, "truncation", "runs out of output tokens in the middle of a report", scripts.cut_off),
    Scene(SUPPORT, "quality", "gives an answer that its evaluator scores low", scripts.answer_badly),
    Scene(BILLING, "tool_failure_rate", "meets a payment outage, run after run", scripts.meet_an_outage),
    Scene(SUPPORT, "empty_result", "finds nothing, and answers anyway", scripts.answer_from_nothing),
    Scene(RESEARCH, "budget", "reads on past its budget of five cents", scripts.overspend),
    Scene(SALES, "vitals", "gets a new, much longer prompt. Nobody has set a threshold", scripts.release_a_long_prompt),
    Scene(BILLING, "stall", "hangs in a tool", scripts.hang),
    Scene(RESEARCH, "cost_spike", f"reads a huge page, after {scripts.BASELINE_RUNS} usual runs", _cost_spike),
]


def present(stay: bool, http: str | None) -> None:
    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        asyncio.run(_present(stay, http))


async def _present(stay: bool, http: str | None) -> None:
    if task := asyncio.current_task():
        with suppress(NotImplementedError):  # Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    console = Console(highlight=False)
    console.width = min(console.width, 110)
    console.print("\n[bold]spanwatch demo[/]: a real server, scripted agents, real OpenTelemetry spans")
    async with listening() as inbox, serving(http, inbox.url) as server:
        console.print(f"[dim]The server is at {server.url}. Its alerts go to a local webhook.[/]")
        with _casting(server) as cast:
            show = Show(console, server, cast, inbox)
            await show.play()
            if not stay:
                console.print("\nTo see these runs in the console, keep the demo up: [bold]spanwatch demo --stay[/]\n")
                return
            server.slow_down()
            console.print(f"\nThe console is at [bold]{server.url}/[/]", soft_wrap=True)
            console.print("[dim]The agents keep working, so there is more to see. Ctrl-C ends the demo.[/]\n")
            traffic = asyncio.create_task(scripts.keep_busy(cast))
            try:
                await server.process.wait()
            finally:
                traffic.cancel()
                await asyncio.wait([traffic])
            raise UserError("the demo's server has stopped")


@contextmanager
def _casting(server: Server) -> Iterator[Cast]:
    logging.getLogger("spanwatch").setLevel(logging.ERROR)  # Ctrl-C reaches the server too, and that is no outage
    provider = TracerProvider(resource=Resource({"deployment.environment.name": "demo"}), shutdown_on_exit=False)
    watches = {
        agent: connect(server.url, service=agent, token=server.token, provider=provider, record=True)
        for agent in MODELS
    }
    try:
        yield Cast(watches, provider.get_tracer("spanwatch.demo"), random.Random(7), PACE)
    finally:
        provider.shutdown()


class Show:
    def __init__(self, console: Console, server: Server, cast: Cast, inbox: Inbox) -> None:
        self._console = console
        self._server = server
        self._cast = cast
        self._inbox = inbox

    async def play(self) -> None:
        await self._healthy()
        # The scenes run side by side, as in production, and are told one by one.
        tasks = [asyncio.create_task(scripts.attempt(scene.script, self._cast)) for scene in SCENES]
        try:
            for scene, task in zip(SCENES, tasks, strict=True):
                self._tell(scene.agent, scene.story)
                await self._alert(scene.agent, scene.detector)
                if scene.script is _cost_spike:
                    task.cancel()
                elif scene.script is scripts.overspend and (stop := await task):
                    self._stopped(stop)
                await asyncio.sleep(BEAT)
            await self._spared()
            await self._loop()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _healthy(self) -> None:
        self._tell(SUPPORT, "tracks an order")
        await scripts.track_order(self._cast)
        await asyncio.sleep(1.5)  # until the run has closed
        self._say("healthy", "green", f"It finished, and drew {len(self._inbox.alerts) or 'no'} alerts.")

    async def _spared(self) -> None:
        self._tell(BILLING, f"asks {scripts.POLLS} times for a report that is still being made")
        if await scripts.attempt(scripts.wait_for_a_report, self._cast):
            raise UserError("the waiting agent was stopped")
        if (BILLING, "loop") in self._inbox.alerts:
            raise UserError("the waiting agent drew an alert")
        self._say("spared", "green", "Its tool said that the job was going on. It got its report, and drew no alert.")

    async def _loop(self) -> None:
        self._tell(SUPPORT, f"repeats one search, and would go on to its limit of {scripts.TURN_LIMIT} turns")

        def after_turn(turn: int) -> None:
            self._say(f"turn {turn}", "dim", 'search_orders("blue kettle") returns the same 40 orders')
            if (run := current_run()) and (hint := run.hint()):
                self._say("hint", "cyan", f"{hint} (This agent pays no attention.)")

        alert = asyncio.create_task(self._alert(SUPPORT, "loop"))  # told among the turns, as it arrives
        try:
            async with self._cast.run(SUPPORT, "find_order") as chat:
                chat.pace = 1.5 * PACE
                chat.question = "Where is my blue kettle? Write to ann@example.com."
                twin = Conversation(SUPPORT, NoOpTracer(), deepcopy(chat.chance), 0, chat.context)
                await scripts.repeat_a_search(chat, after_turn)
            raise UserError("the looping agent was not stopped")
        except RunKilled as stop:
            self._stopped(stop)
            await alert
            await self._transcript(stop.trace_id, len(chat.calls) - 1)
        await scripts.repeat_a_search(twin)
        self._compare(chat, twin)

    async def _transcript(self, trace_id: str, turns: int) -> None:
        self._console.print("\n[bold]The killed run's transcript[/] [dim]as the server recorded it, masked[/]")
        recorded = None
        with suppress(TimeoutError):
            async with asyncio.timeout(RECORDING_SECONDS):
                while not recorded or sum(message.role == "result" for message in recorded.messages) < turns:
                    await asyncio.sleep(0.1)
                    recorded = await self._server.conversation(trace_id)
        if not recorded:
            self._say("none", "dim", "The server gave no transcript. With tokens, it takes the operator's to read one.")
            return
        for passage in recorded.passages:
            first, *repeats = passage.rounds
            for message in (recorded.messages[place] for place in first.messages):
                self._say(message.role, "dim", shorten(f"{message.tool} {message.text or ''}", LINE, placeholder=" …"))
            if repeats:
                self._say("folded", "dim", f"That came {len(repeats)} more times.")

    def _compare(self, stopped: Conversation, unwatched: Conversation) -> None:
        prices = Prices(PriceSettings())
        table = Table("", "model calls", "tokens", "cost", box=None, header_style="dim", padding=(0, 2))
        for column in table.columns[1:]:
            column.justify = "right"
        whole, spent = _bill(unwatched, prices), _bill(stopped, prices)
        saved = [all_of_it - part for all_of_it, part in zip(whole, spent, strict=True)]
        rows = {
            "run again, unwatched": whole,
            "stopped by spanwatch": spent,
            f"saved ({saved[2] / whole[2]:.0%})": saved,
        }
        for name, (calls, tokens, usd) in rows.items():
            style = "bold green" if name.startswith("saved") else None
            table.add_row(name, f"{calls:,}", f"{tokens:,}", money(usd), style=style)
        self._console.print(f"\n[bold]What the kill saved[/] [dim]at the list price of {MODELS[SUPPORT][1]}[/]")
        self._console.print(table)

    async def _alert(self, agent: str, detector: str) -> None:
        alert = await self._inbox.wait(agent, detector)
        if alert is None:
            raise UserError(f"no {detector} alert reached the demo's webhook")
        words = f"{alert.title}\n{alert.summary}" if alert.scope == "fleet" else alert.summary
        self._say("alert", "bold yellow", Text.assemble((f"{alert.detector}: ", "bold"), words))

    def _stopped(self, stop: RunKilled) -> None:
        self._say("stopped", "bold red", Text.assemble(("RunKilled: ", "bold"), stop.reason))

    def _tell(self, agent: str, story: str) -> None:
        self._console.print(f"\n[bold cyan]{agent}[/] {story}")

    def _say(self, label: str, style: str, text: str | Text) -> None:
        line = Table.grid(padding=(0, 1))
        line.add_column(width=8, style=style)
        line.add_row(label, text if isinstance(text, Text) else Text(text))
        self._console.print(Padding.indent(line, 2))


def _bill(chat: Conversation, prices: Prices) -> list[float]:
    """The model calls, tokens and dollars of a conversation."""
    provider, model = MODELS[chat.agent]
    now = time.time()
    steps = [
        Step("", "", "", chat.agent, "model", model, now, now, now, provider=provider, **asdict(usage))
        for usage in chat.calls
    ]
    tokens = sum(usage.input_tokens + usage.output_tokens for usage in chat.calls)
    return [len(steps), tokens, sum(prices.cost(step) or 0 for step in steps)]
