"""The API for operators' orders, and for input that was set aside."""

from typing import Annotated, Literal, Self

from aiohttp import web
from msgspec.structs import replace
from pydantic import Field, StringConstraints, model_validator

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.section import Section
from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.records import Command
from spanwatch.web.access import authored
from spanwatch.web.api.views import orders_in_force
from spanwatch.web.bodies import Words, as_json, new_id
from spanwatch.web.keys import HOST

LONGEST_SECONDS = 30 * 86400
MOST_ORDERS = 10_000
# A kill covers the runs that have begun. A pause lasts until it is lifted, or for as long as an order can.
DEFAULT_SECONDS = {"kill": 0.0, "spare": 24 * SIGNAL_SECONDS, "pause": LONGEST_SECONDS, "resume": 0.0}

routes = web.RouteTableDef()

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


@routes.post("/api/commands")
async def post_command(request: web.Request) -> web.Response:
    """Kill or spare a run, a session or an agent; pause automatic kills; or lift an order (`resume`)."""
    host, order, now = request.app[HOST], await authored(request, Order), clock.now()
    seconds = DEFAULT_SECONDS[order.verb] if order.seconds is None else order.seconds
    command = Command(id=new_id(request, 16), time=now, until=now + seconds, **order.model_dump(exclude={"seconds"}))
    command.turn = host.orders.turn_of_order(now, host.signals.highest_rank)
    if given := host.orders.holds.get(command.id) or host.orders.kills.get(command.id):
        return as_json(given, 201)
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
    return as_json(command, 201)


def _lifting(order: Command, resume: Command) -> Command:
    """It has the order's target, and an id made from the order's, so that two requests at once are logged once."""
    reason = resume.reason or f"Lifted the {order.verb} that {order.author} gave."
    own = {"verb": "resume", "author": resume.author, "reason": reason, "order_id": order.id}
    return replace(order, id=f"{order.id}-lifted", time=resume.time, until=resume.time, turn=resume.turn, **own)


@routes.get("/api/commands")
async def list_commands(request: web.Request) -> web.Response:
    """The pauses, spares and kills that are in force."""
    return as_json(orders_in_force(request.app[HOST]))


@routes.get("/api/dead-letters")
async def list_dead_letters(request: web.Request) -> web.Response:
    """The latest input that could not be read: where it was, and why."""
    return as_json(list(request.app[HOST].dead_letters))
