"""A run's spans, as far as loops care."""

from typing import Final, get_args

from msgspec import Struct

from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.spans.step import Dialogue, Kind

LINK: Final = 0  # it only joins the tree
MODEL: Final = 1
CALL: Final = 2
AGENT: Final = 3
SKIPPED: Final = 4  # a call that was paused or killed
HANDOFF: Final = 5

ROLES = dict.fromkeys(get_args(Kind), LINK) | {"model": MODEL, "agent": AGENT, "workflow": AGENT}
ROLES |= {"tool": CALL, "retrieval": CALL, "handoff": HANDOFF}


class CourseEvent(Struct, array_like=True, omit_defaults=True, gc=False):
    end: float
    start: float
    role: int
    span_id: str
    parent_id: str
    name: str = ""
    call: Invocation | None = None
    # Of a model call.
    output_tokens: int | None = None
    input_tokens: int | None = None
    dialogue: Dialogue | None = None
    actor: str = ""
