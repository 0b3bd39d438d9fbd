"""The detectors that are on by default. They load as a user's do, but may kill and are not timed."""

BUILT_IN = [
    "spanwatch.detectors.loop:Loop",
    "spanwatch.detectors.truncation:Truncation",
    "spanwatch.detectors.empty_result:EmptyResult",
    "spanwatch.detectors.cost_spike:CostSpike",
    "spanwatch.detectors.tool_failure_rate:ToolFailureRate",
    "spanwatch.detectors.budget:Budget",
    "spanwatch.detectors.stall:Stall",
    "spanwatch.detectors.quality:Quality",
]
