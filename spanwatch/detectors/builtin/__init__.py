"""The detectors that are on by default. They load as a user's do, but may kill and are not timed."""

BUILT_IN = [
    "spanwatch.detectors.builtin.unfinished:Unfinished",  # first, since others ask at a run's close how it ended
    "spanwatch.detectors.builtin.loop.detector:Loop",
    "spanwatch.detectors.builtin.struggle:Struggle",
    "spanwatch.detectors.builtin.truncation:Truncation",
    "spanwatch.detectors.builtin.empty_result:EmptyResult",
    "spanwatch.detectors.builtin.cost_spike:CostSpike",
    "spanwatch.detectors.builtin.cache_miss:CacheMiss",
    "spanwatch.detectors.builtin.vitals.detector:Vitals",  # a model's outage is told before each agent's part in it
    "spanwatch.detectors.builtin.tool_failure_rate:ToolFailureRate",
    "spanwatch.detectors.builtin.budget.detector:Budget",
    "spanwatch.detectors.builtin.stall:Stall",
    "spanwatch.detectors.builtin.quality:Quality",
]
