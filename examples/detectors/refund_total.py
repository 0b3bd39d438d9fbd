"""A run that pays out more than it may. An extractor reads the amount, which spanwatch itself would not keep.

spanwatch serve --detector refund_total:RefundTotal
"""

from spanwatch.detectors import Detector, Finding, Run, Step, state
from spanwatch.spans.extractors import SpanView


def refund_amount(span: SpanView) -> float | None:
    if span.kind == "tool" and span.name == "refund" and isinstance(span.arguments, dict):
        return float(span.arguments["amount"])
    return None


class RefundTotal(Detector):
    kinds = {"tool"}
    extractors = (refund_amount,)

    limit: float = 500.0

    total: float = state(0.0)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.failed or not step.features or "refund_amount" not in step.features:
            return None
        self.total += float(step.features["refund_amount"])
        if self.total <= self.limit:
            return None
        return Finding(
            f"The run has refunded {self.total:,.2f}, over its limit of {self.limit:,.2f}.",
            action="kill",  # it only notifies until the settings say max_action = "kill"
            advice="Check these refunds before they settle.",
            evidence={"total": self.total, "limit": self.limit},
            span_ids=[step.span_id],
        )
