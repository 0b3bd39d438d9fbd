"""The alerts stage under a small host with a simulated clock."""

import json
from importlib.resources import files
from typing import Any

import jsonschema
import msgspec
from msgspec.structs import replace

from spanwatch.alerts.delivery.outbox import Notification
from spanwatch.alerts.message import Message
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.stage import Alerts
from spanwatch.control.orders import Orders
from spanwatch.control.policy import SEVERITY
from spanwatch.control.records import AnyRecord, Command, FindingRecord, Incident, Receipt, Recurrence, Signal, Silence

START = 1_800_000_000.0
CONSOLE = "http://console.test"
SCHEMA = json.loads(files("spanwatch.alerts").joinpath("message.v1.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def hook(name: str) -> dict[str, str]:
    """A destination for tests that never deliver."""
    return {"type": "webhook", "url": f"http://{name}.invalid/"}


def trace_id(run: int) -> str:
    return f"{run + 1:032x}"


def finding(run: int = 0, action: str = "notify", *, time: float, **fields: Any) -> FindingRecord:
    values = {"detector": "loop", "agent": "shop", "subject": "", "scope": "run"} | fields
    defaults = {
        "id": "/".join(map(str, (run, values["agent"][:40], values["detector"], values["subject"][:40], action))),
        "trace_id": trace_id(run) if values["scope"] == "run" else None,
        "span_id": "00000000000000ab" if values["scope"] == "run" else None,
        "summary": f"Run {run} repeats itself.",
        "severity": SEVERITY[action],
    }
    return FindingRecord(action=action, time=time, **defaults | values)


def signal(found: FindingRecord) -> Signal:
    return Signal(
        id=found.id,
        action=found.action,
        trace_id=found.trace_id,
        run_id=found.run_id,
        detector=found.detector,
        reason=found.summary,
        expires=found.time + 3600,
        agent=found.agent,
        time=found.time,
    )


def receipt(found: FindingRecord, status: str = "stopped") -> Receipt:
    return Receipt(signal_id=found.id, trace_id=found.trace_id, status=status)


class Bench:
    """Every message is taken from the outbox as soon as it is saved, and checked against the schema."""

    def __init__(self, **settings: Any) -> None:
        self.settings = AlertSettings.model_validate({"destinations": {"hook": hook("hook")}} | settings)
        self.now = START
        self.disk: dict[str, bytes] = {}
        self.sent: list[tuple[float, str, Message]] = []
        self.history: list[AnyRecord] = []
        self.orders = Orders(lambda: self.now)
        self.restart()

    def restart(self) -> None:
        self.alerts = Alerts(self.settings, CONSOLE, orders=self.orders)
        for key, value in sorted(self.disk.items()):
            self.alerts.restore(key, value)
        self.alerts.advance(self.now)
        self.flush()

    def found(self, run: int = 0, action: str = "notify", **fields: Any) -> FindingRecord:
        return finding(run, action, **{"time": self.now} | fields)

    def outage(self, episode: int = 0, **fields: Any) -> FindingRecord:
        own = {"detector": "failures", "scope": "fleet", "subject": "search", "tool": "search"}
        return self.found(episode, **own | fields)

    def kill(self, run: int = 0, **fields: Any) -> FindingRecord:
        found = self.found(run, "kill", **fields)
        self.apply(found, *([] if found.withheld else [signal(found)]))
        return found

    def silence(self, seconds: float, **match: str) -> Silence:
        silence = Silence(id="s", author="ops", reason="deploy", time=self.now, until=self.now + seconds, match=match)
        self.apply(silence)
        return silence

    def end(self, silence: Silence) -> None:
        self.apply(replace(silence, time=self.now, until=self.now))

    def order(self, verb: str, seconds: float = 86400, **target: str) -> None:
        by_ops = {"author": "ops", "reason": "deploy", "time": self.now, "until": self.now + seconds}
        self.orders.hear(Command(id=f"{verb} {target}", verb=verb, **by_ops | target))

    def go_on(self, found: FindingRecord, seconds: float, **changes: Any) -> None:
        """The finding holds for this long, and the engine says so twice a minute."""
        for _ in range(round(seconds / 30)):
            self.wait(30, step=10)
            self.apply(Recurrence(id=found.id, finding=replace(found, time=self.now, **changes), time=self.now))

    def apply(self, *records: AnyRecord) -> None:
        self.alerts.apply(records, self.now)
        self.flush()

    def wait(self, seconds: float, step: float = 1) -> None:
        for _ in range(round(seconds / step)):
            self.now += step
            self.alerts.advance(self.now)
            self.flush()

    def flush(self) -> None:
        self.history += self.alerts.drain()
        self.save()
        outbox = self.alerts.outbox
        for name in list(outbox.waiting):
            while isinstance(item := outbox.next(name, self.now), Notification):
                VALIDATOR.validate(json.loads(msgspec.json.encode(item.message)))
                self.sent.append((self.now - START, name, item.message))
                outbox.done(item)
        self.save()

    def save(self) -> None:
        for key, value in self.alerts.changes().items():
            if value is None:
                self.disk.pop(key, None)
            else:
                assert len(value) < 500_000
                self.disk[key] = value
        self.alerts.saved()

    def to(self, destination: str) -> list[Message]:
        return [message for _, name, message in self.sent if name == destination]

    @property
    def messages(self) -> list[Message]:
        return [message for _, _, message in self.sent]

    @property
    def timeline(self) -> list[tuple[int, str]]:
        return [(round(moment), message.event) for moment, _, message in self.sent]

    @property
    def incidents(self) -> list[Incident]:
        return list({record.id: record for record in self.history if isinstance(record, Incident)}.values())
