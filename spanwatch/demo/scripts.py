"""What the scripted agents do: their usual work, and one way of going wrong for each detector."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from spanwatch.agent import Budget, RunKilled
from spanwatch.demo.actor import MAX_TOKENS, Cast, Conversation

Script = Callable[[Cast], Awaitable[None]]

SUPPORT, RESEARCH, BILLING, SALES = "support-agent", "research-agent", "billing-agent", "sales-assistant"
TURN_LIMIT = 50  # the looping agent's own
POLLS = 20
BASELINE_RUNS = 110
PROMPT_TOKENS = {"p12": 2400, "p13": 6400}  # beyond those of every agent
POLICY = "Parcels that are more than three days late are sent again free of charge. " * 20
ORDERS = [{"order": 1000 + number, "item": "kettle", "total": 39.5} for number in range(40)]


async def track_order(cast: Cast) -> None:
    order = cast.chance.randint(1000, 9999)
    async with cast.run(SUPPORT, "track_order") as chat:
        await chat.use("get_order", {"order": order}, {"order": order, "item": "kettle", "status": "shipped"})
        await chat.use("get_parcel", {"order": order}, {"depot": "Leeds", "due": "Tuesday"})
        if cast.chance.random() < 0.5:
            await chat.use("read_policy", {"topic": "late delivery"}, POLICY)
        await chat.answer()


async def wait_for_a_report(cast: Cast) -> None:
    """Good work that repeats itself more often than the looping agent gets to."""
    async with cast.run(BILLING, "monthly_report") as chat:
        chat.pace /= 3
        for _ in range(POLLS):
            await chat.use("get_report", {"month": "May"}, {"status": "processing"})
        await chat.use("get_report", {"month": "May"}, {"status": "done", "total": 52_000})
        await chat.answer()


async def summarise(cast: Cast, page: str = POLICY) -> None:
    async with cast.run(RESEARCH, "summarise") as chat:
        await chat.use("fetch_page", {"page": cast.chance.randint(1, 999)}, page)
        await chat.answer()


async def refund(cast: Cast, outage: bool = False) -> None:
    order = cast.chance.randint(1000, 9999)
    async with cast.run(BILLING, "refund") as chat:
        await chat.use("get_invoice", {"order": order}, {"order": order, "total": 39.5})
        if outage:
            await chat.use("refund_card", {"order": order}, "the gateway timed out", error="TimeoutError")
            chat.helped = False
        else:
            await chat.use("refund_card", {"order": order}, {"refunded": 39.5})
        await chat.answer()


async def quote(cast: Cast, version: str = "p13") -> None:
    async with cast.run(SALES, "quote", prompt_version=version) as chat:
        chat.context += PROMPT_TOKENS[version]
        await chat.answer()


async def release_a_long_prompt(cast: Cast) -> None:
    for version, runs in (("p12", 50), ("p13", 20)):
        await asyncio.gather(*(quote(cast, version) for _ in range(runs)))


async def learn_usual_costs(cast: Cast) -> None:
    await asyncio.gather(*(summarise(cast) for _ in range(BASELINE_RUNS)))


async def cut_off(cast: Cast) -> None:
    async with cast.run(RESEARCH, "write_report") as chat:
        await chat.use("fetch_page", {"page": 12}, POLICY)
        await chat.think("length", MAX_TOKENS)


async def answer_from_nothing(cast: Cast) -> None:
    async with cast.run(SUPPORT, "warranty") as chat:
        await chat.use("search_manuals", {"query": "kettle warranty"}, [])
        await chat.answer()


async def read_a_huge_page(cast: Cast) -> None:
    await summarise(cast, POLICY * 100)


async def meet_an_outage(cast: Cast) -> None:
    await asyncio.gather(*(refund(cast, outage=True) for _ in range(14)))


async def answer_badly(cast: Cast) -> None:
    async with cast.run(SUPPORT, "warranty") as chat:
        await chat.use("read_policy", {"topic": "warranty"}, POLICY)
        await chat.answer(groundedness=0.21)


async def hang(cast: Cast) -> None:
    async with cast.run(BILLING, "export") as chat:
        await chat.use("export_ledger", {"year": 2026}, {"rows": 52_000}, seconds=4.5)
        await chat.answer()


async def overspend(cast: Cast) -> None:
    async with cast.run(RESEARCH, "survey", budget=Budget(usd=0.05)) as chat:
        for page in range(TURN_LIMIT):
            words = [cast.chance.choice(POLICY.split()) for _ in range(2500)]
            await chat.use("fetch_page", {"page": page}, " ".join(words))


async def repeat_a_search(chat: Conversation, after_turn: Callable[[int], None] = lambda turn: None) -> None:
    for turn in range(1, TURN_LIMIT + 1):
        await chat.use("search_orders", {"query": "blue kettle"}, ORDERS)
        after_turn(turn)


async def loop(cast: Cast) -> None:
    async with cast.run(SUPPORT, "find_order") as chat:
        await repeat_a_search(chat)


async def keep_busy(cast: Cast) -> None:
    """About a run a second at a lifelike pace, nearly all of them healthy."""
    cast = replace(cast, pace=1.2)
    weights: dict[Script, int] = {
        track_order: 45,
        summarise: 20,
        refund: 22,
        quote: 10,
        wait_for_a_report: 2,
        lambda cast: refund(cast, outage=True): 1,
        loop: 3,
        cut_off: 2,
        answer_from_nothing: 2,
        read_a_huge_page: 1,
        answer_badly: 1,
        overspend: 1,
    }
    async with asyncio.TaskGroup() as runs:
        while True:
            [script] = cast.chance.choices(list(weights), list(weights.values()))
            runs.create_task(attempt(script, cast))
            await asyncio.sleep(cast.chance.uniform(0.3, 1.7))


async def attempt(script: Script, cast: Cast) -> RunKilled | None:
    """Any script may be killed, by a detector or from the console."""
    try:
        await script(cast)
    except RunKilled as stop:
        return stop
    return None
