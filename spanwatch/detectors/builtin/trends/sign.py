"""A sign is something measured in each run or call, whose rise is bad."""

from dataclasses import dataclass

from spanwatch.detectors.finding import Unit
from spanwatch.detectors.run import VERSIONS


@dataclass(frozen=True, slots=True, eq=False)
class Sign:
    name: str
    subject: str  # signs with the same subject are a family: they move together, and make one finding
    label: str  # what is measured, as a heading
    title: str  # what is wrong. It may hold {agent}, {subject}, and {grown}, as in "has doubled"
    advice: str = ""
    unit: Unit = "share"  # a share's samples are 0 or 1, and its value is its amount
    # The least rise that matters: for a share, in the part that was good; for a score, in standard deviations; for all
    # else, in the logarithm.
    least: float = 0.05
    wander: float = 0.0  # how far it is taken to move by itself in some hours, until that is learned
    hours: float = 0.0  # how long a doubling must last, unless a release brought it
    sudden: bool = False  # it is compared with its latest samples, from which it has had no time to wander
    suspects: tuple[str, ...] = (*VERSIONS, "model", "tenant")  # the labels that may be its cause, if not new
    fewest: int = 0  # bad samples, before it is worse
    warm_up: int = 20  # samples, before it has a usual level
    tested: bool = True  # if not, it only describes its family's change
    sample: str = "run"


# A sign, the value that is tested, and the amount that is shown.
Reading = tuple[Sign, float, float]
