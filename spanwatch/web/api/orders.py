"""Operators' orders: to kill, spare, pause and resume, and to erase."""

import secrets
from typing import Annotated, Literal, Self

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field, StringConstraints, model_validator

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.section import Section
from spanwatch.content import values
from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.records import Command, Erasure, digest
from spanwatch.detectors.builtin.budget.accounts import SessionAccount
from spanwatch.history.store import erasure
from spanwatch.history.store.schema import label
from spanwatch.streams.host import Host
from spanwatch.web.api.common import Words, new_id, stored
from spanwatch.web.routes import Route, as_json, read

LONGEST_SECONDS = 30 * 86400
MOST_ORDERS = 10_000
# A kill covers the runs that have begun. A pause lasts until it is lifted, or for as long as an order can.
DEFAULT_SECONDS = {"kill": 0.0, "spare": 24 * SIGNAL_SECONDS, "pause": LONGEST_SECONDS, "resume": 0.0}

Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=500)]


class Order(Section):
    verb: Literal["kill", "spare", "pause", "resume"]
    author: Words
    reason: Name = Field("", description="Only a resume may leave it out.")
    seconds: float | None = Field(None, ge=0, description="At most 30 days.")
    trace_id: Annotated[str, StringConstraints(to_lower=True, pattern="^([0-9a-fA-F]{32})?$")] = ""
    run_id: Annotated[str, StringConstraints(to_lower=True, pattern="^([0-9a-fA-F]{16})?$")] = ""
    session: Name = ""
    agent: Name = ""
    order_id: Name = Field("", description="The one order that a resume lifts. If it has ended, the answer is 204.")

    @model_validator(mode="after")
    def _aimed(self) -> Self:
        if not self.reason and self.verb != "resume":
            raise ValueError(f"give a reason to {self.verb}")
        if self.order_id and (self.verb != "resume" or self.trace_id or self.session or self.agent):
            raise ValueError("order_id goes with resume, and needs no other target")
        if self.verb in ("kill", "spare") and not (self.trace_id or self.session or self.agent):
            raise ValueError(f"say which run, session or agent to {self.verb}")
        if (self.seconds or 0) > LONGEST_SECONDS:
            raise ValueError("an order lasts 30 days at most; for longer, write a [[policy]] rule")
        if self.run_id and not self.trace_id:
            raise ValueError("run_id needs its trace_id")
        if self.trace_id and (self.session or self.agent):
            raise ValueError("give a run, or else a session or an agent")
        return self


class NewErasure(Section):
    dimension: Words = Field(description='Such as "user" or "tenant".')
    value: Annotated[str, Field(min_length=1, max_length=2000)]
    author: Words


class Erased(Struct):
    id: str
    runs: int  # stored runs that had the value
    done: bool  # if not, the order is durable, and history has yet to reach it


@Route("POST /api/commands", status=201, others={204: "That order is not in force."})
async def post_command(request: web.Request, host: Host, order: Order) -> Command | web.Response:
    """Kill or spare a run, a session or an agent; pause automatic kills; or lift an order (`resume`)."""
    now = clock.now()
    seconds = DEFAULT_SECONDS[order.verb] if order.seconds is None else order.seconds
    command = Command(id=new_id(request, 16), time=now, until=now + seconds, **order.model_dump(exclude={"seconds"}))
    command.turn = host.orders.turn_of_order(now, host.signals.highest_rank)
    if given := host.orders.holds.get(command.id) or host.orders.kills.get(command.id):
        return given
    if order.order_id:
        lifted = host.orders.holds.get(order.order_id) or host.orders.kills.get(order.order_id)
        if lifted is None:
            return web.Response(status=204)
        command = _lifting(lifted, command)
    if order.verb == "resume" and not host.orders.lifted_by(command):
        raise UserError("no order with exactly that target is in force; `spanwatch orders` lists them")
    if order.verb != "resume" and len(host.orders.holds) + len(host.orders.kills) >= MOST_ORDERS:
        raise UserError(f"{MOST_ORDERS:,} orders are in force: lift some first")
    await host.send(command)
    return command


def _lifting(order: Command, resume: Command) -> Command:
    """It has the order's target, and an id made from the order's, so that two requests at once are logged once."""
    reason = resume.reason or f"Lifted the {order.verb} that {order.author} gave."
    own = {"verb": "resume", "author": resume.author, "reason": reason, "order_id": order.id}
    return replace(order, id=f"{order.id}-lifted", time=resume.time, until=resume.time, turn=resume.turn, **own)


@Route("GET /api/commands")
def orders_in_force(host: Host) -> list[Command]:
    """The pauses, spares and kills that are in force."""
    now = clock.now()
    return [order for order in [*host.orders.holds.values(), *host.orders.kills.values()] if order.until > now]


@Route("POST /api/erasures", others={202: "Saved, and not yet carried out."})
async def post_erasure(request: web.Request, host: Host, new: NewErasure) -> Erased | web.Response:
    """Erase what is stored of the runs that have had a value of a dimension until now."""
    value = values.label(new.value)  # as intake stored it
    count = "SELECT count(*) FROM labels JOIN catalog ON id = run WHERE label = ?"
    (runs,) = await read(request, lambda db: db.execute(count, (label(new.dimension, value),)).fetchone())
    traces, sessions = _in_use(host)
    linked = await read(request, lambda db: erasure.linked(db, new.dimension, value, traces, sessions))
    order = Erasure(
        id=secrets.token_hex(8),
        dimension=new.dimension,
        digest=digest(new.dimension, value),
        author=new.author,
        time=clock.now(),
        linked=linked,
    )
    await host.send(order)
    done = await stored(request, order.id, order.time)
    return as_json(Erased(order.id, runs, done), 200 if done else 202)


def _in_use(host: Host) -> tuple[set[str], set[str]]:
    """The traces and the sessions that orders, signals and budgets name without saying whose they are."""
    orders = list(host.orders.commands())
    traces = {each.trace_id for each in orders} | {signal.trace_id for signal in host.signals.by_id.values()}
    accounts = {subject for detector, _, subject in host.published if detector == SessionAccount.name}
    return traces, accounts | {order.session for order in orders}
