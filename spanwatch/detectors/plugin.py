"""A loaded detector: its settings applied, its state saved and restored, its faults contained."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from time import perf_counter
from typing import Any, ClassVar, TypedDict, TypeVar, cast, get_origin, get_type_hints

import msgspec
from msgspec import Raw

from spanwatch.detectors.base import BaseDetector, Detector, FleetDetector
from spanwatch.detectors.finding import Action, Finding

log = logging.getLogger(__name__)

Hook = Callable[..., Any]
F = TypeVar("F", bound=Hook)
SavedState = tuple[int, Raw]
HookCall = tuple["Plugin", float]  # with the time at which it began

CALL_SECONDS = 0.005
DEBT_SECONDS = 2.0
HUNG_SECONDS, HUNG_AGAIN_SECONDS = 5, 1
STATE_BYTES = 256 * 1024

faults: Counter[tuple[str, str]] = Counter()  # by detector and kind, for the metrics
_calls: list[HookCall] = []  # the innermost last. All hooks run on one thread
_encode = msgspec.msgpack.Encoder().encode
_NO_STATE = Raw(_encode({}))
UNSAVABLE = (TypeError, ValueError, OverflowError, RecursionError)


class Hung(BaseException):
    """Raised into a hook that does not return."""


def running() -> HookCall | None:
    """The call of a user's hook that is going on. Any thread may ask: to read another's stack can crash Python."""
    return next(iter(_calls[-1:]), None)


def once_a_class(function: F) -> F:
    """`cache`, with the function's own type: mypy takes no class for hashable."""
    return cast(F, cache(function))


def annotations(cls: type[BaseDetector]) -> dict[str, Any]:
    """The types of a detector's settings and state."""
    hints = get_type_hints(cls, include_extras=True)
    return {
        name: hint
        for name, hint in hints.items()
        if ClassVar not in (hint, get_origin(hint)) and not hasattr(BaseDetector, name)
    }


def dict_type(fields: dict[str, Any]) -> Any:
    """The type of a dict that may have any of these keys, each with a value of its own type."""
    return TypedDict("State", fields, total=False)  # type: ignore[operator]


@once_a_class
def _state_type(cls: type[BaseDetector]) -> Any:
    types = annotations(cls)
    return dict_type({name: types.get(name, Any) for name in cls.state_fields})


def _declared_state(detector: BaseDetector) -> dict[str, Any]:
    return {name: value for name, value in vars(detector).items() if name in detector.state_fields}


class Plugin:
    """One detector class, ready to run."""

    def __init__(
        self, cls: type[BaseDetector], owner: str, settings: Mapping[str, Any], max_action: Action, timed: bool
    ) -> None:
        self.key = cls.name
        self.name = owner  # a companion's findings carry its owner's name
        self.max_action = max_action
        self.cls: Any = type(cls.__name__, (cls,), {"name": cls.name, "__module__": cls.__module__, **settings})
        # An __init__ with nothing to do would still cost each run a call.
        if cls.__init__ is BaseDetector.__init__ and not cls._mutable:
            self.cls.__init__ = object.__init__  # type: ignore[misc]
        self.switched_off = False
        self.custom = timed  # a user's detector, which is timed
        self._debt = 0.0
        self.state_type = _state_type(cls)
        self._decode = msgspec.msgpack.Decoder(self.state_type).decode
        # A user's detector may have other attributes too.
        self.state_of: Callable[[BaseDetector], dict[str, Any]] = _declared_state if timed else vars

    @property
    def dormant(self) -> bool:
        """Never of a user's detector, which may extend one of ours and want every step."""
        return not self.custom and bool(self.cls._dormant)

    @property
    def hung_seconds(self) -> int:
        """How long a call may last. The first long one may be loading something, but all else waits for each."""
        return HUNG_AGAIN_SECONDS if self._debt > DEBT_SECONDS / 8 else HUNG_SECONDS

    def hook(self, name: str) -> Hook | None:
        """The class's own version of a hook, or None if it has only the base's."""
        base = Detector if issubclass(self.cls, Detector) else FleetDetector
        return None if getattr(self.cls, name) is getattr(base, name) else self.method(name)

    def method(self, name: str) -> Hook:
        function: Hook = getattr(self.cls, name)
        if not self.custom:
            return function

        def timed(*arguments: Any) -> Any:
            if self.switched_off:
                return None
            started = perf_counter()
            _calls.append((self, started))
            try:
                return function(*arguments)
            except Hung as error:
                self._switch_off(str(error))
                return None
            finally:
                _calls.pop()
                self._charge(perf_counter() - started)

        return timed

    def _charge(self, seconds: float) -> None:
        # One long call may be the machine's fault, so it takes several to run up the debt.
        self._debt = max(0.0, self._debt + min(seconds, DEBT_SECONDS / 4) - CALL_SECONDS)
        if self._debt > DEBT_SECONDS:
            self._switch_off(f"it keeps taking over {CALL_SECONDS * 1000:g} ms a call")

    def _switch_off(self, cause: str) -> None:
        if not self.switched_off:
            self.switched_off = True
            log.critical("detector %s is SWITCHED OFF until a restart or a change of settings: %s", self.name, cause)

    def new(self) -> Any:
        try:
            return self.cls()
        except BaseException as error:
            self.raised(error)
            return object.__new__(self.cls)

    def checked(self, finding: object) -> Finding | None:
        """What a hook returned, if it is a Finding that can be stored and sent."""
        try:
            if not isinstance(finding, Finding):
                raise TypeError(f"a hook returned {type(finding).__name__}, not a Finding or None")
            return msgspec.msgpack.decode(_encode(finding), type=Finding) if self.custom else finding
        except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
            self.fault("error", f"its finding is skipped: {error}")
            return None

    def raised(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            raise error
        where = traceback.extract_tb(error.__traceback__)[-1]
        self.fault("error", f"{error!r} at {where.filename}:{where.lineno}; the call is skipped")

    def fault(self, kind: str, message: str) -> None:
        faults[self.name, kind] += 1
        count = faults[self.name, kind]
        if str(count).rstrip("0") == "1":  # the 1st, 10th, 100th, ...
            log.error("detector %s: %s%s", self.name, message, f" ({count} times so far)" if count > 1 else "")

    def dump(self, detector: BaseDetector) -> SavedState:
        try:
            data = _encode(self.state_of(detector))
            if len(data) > STATE_BYTES:
                raise ValueError(f"it is over {STATE_BYTES // 1024} KiB")
        except UNSAVABLE as error:
            self.fault("state", f"its state is not saved: {error}")
            return detector.version, _NO_STATE
        return detector.version, Raw(data)

    def restore(self, saved: SavedState | None) -> Any:
        detector = self.new()
        if saved is None or saved[1] == _NO_STATE:
            return detector
        version, data = saved
        try:
            if version != detector.version:
                raise ValueError(f"it has version {version}, and the detector version {detector.version}")
            vars(detector).update(self._decode(data))
        except (ValueError, msgspec.MsgspecError) as error:
            self.fault("state", f"its saved state is RESET: {error}")
        return detector

    def adopt(self, detector: BaseDetector | None) -> Any:
        """An instance from before the settings changed, now under the new ones."""
        if detector is None:
            return self.new()
        detector.__class__ = self.cls
        return detector
