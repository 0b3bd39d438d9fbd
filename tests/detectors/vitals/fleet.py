"""Seeded traffic of a few agents. Steps go straight to the engine, as days of spans would take long to encode."""

import random
from itertools import count

from spanwatch.protocol.step import Dialogue, Step
from spanwatch.testing import Simulation

HOUR, DAY = 3600.0, 86400.0


class Fleet:
    def __init__(self, seed=1, **options):
        self.rng, self.simulation, self._ids = random.Random(seed), Simulation(**options), count(1)

    def run(self, agent="shop", *, tokens=4000, calls=1, model="gpt-4o", pace=1.0, tool_fails=None, **more):
        """`more` has its dimensions, and the chances of `crashes`, `blank`, `cut`, `fails` and `model_fails`."""
        rng, trace, start = self.rng, f"{next(self._ids):032x}", self.simulation.now
        crashes, blank, cut, fails, model_fails = (
            rng.random() < more.pop(name, 0) for name in ("crashes", "blank", "cut", "fails", "model_fails")
        )
        steps, now = [], start

        def add(kind, name, seconds, parent="root", **facts):
            nonlocal now
            span, began = (f"{next(self._ids):016x}", now) if parent else ("root", start)
            now += seconds
            steps.append(Step(trace, span, parent, agent, kind, name, began, now, now, dimensions=more, **facts))

        if tool_fails is not None:
            broken = rng.random() < tool_fails
            add("tool", "get_order", 0.1, failed=broken, error_type="Timeout" * broken)
            fails = fails or broken
        for _ in range(calls):
            usage = {"input_tokens": round(tokens * rng.lognormvariate(0, 0.2)), "output_tokens": 100}
            reply = {"dialogue": Dialogue(ending="blank" if blank else "answers"), "truncated": cut, "finish": "stop"}
            facts = {"failed": True, "error_type": "RateLimitError"} if model_fails else usage | reply
            add("model", model, 2 * pace * rng.lognormvariate(0, 0.2), **facts)
        more = more | {"outcome": "failure" if fails else "success"}
        add("agent", agent, 0, "", failed=crashes or model_fails, error_type="KeyError" * crashes)
        self.simulation.send(*steps)

    def runs(self, number, every=30.0, **facts):
        """Returns the fleet findings that they bring. A fact may be a function, which is called for each run."""
        known = len(self.findings)
        for _ in range(number):
            start = self.simulation.now
            self.run(**{name: fact() if callable(fact) else fact for name, fact in facts.items()})
            self.simulation.now = max(self.simulation.now, start + every)
            self.simulation.engine.advance(self.simulation.now)
        self.simulation.send()
        return self.findings[known:]

    def wait(self, seconds):
        return [finding for finding in self.simulation.wait(seconds) if finding.scope == "fleet"]

    def any_of(self, *choices):
        return lambda: self.rng.choice(choices)

    def fresh(self, prefix):
        return lambda: f"{prefix}-{next(self._ids)}"

    @property
    def findings(self):
        return [
            finding
            for finding in self.simulation.findings
            if finding.scope == "fleet" and (finding.action == "notify" or finding.title)
        ]
