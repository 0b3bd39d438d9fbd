-- Tables for version 1 of spanwatch's feed. Insert each of its records into spanwatch_feed, as kafka.sql does.
-- A record may come twice, and a run again after a late span, so query the tables with FINAL.

CREATE TABLE spanwatch_feed (record String) ENGINE = Null;

CREATE TABLE spanwatch_runs (
    trace_id String,
    run_id String,
    first_arrival DateTime64(6, 'UTC'),
    revision UInt64,
    agent LowCardinality(String),
    name String,
    status LowCardinality(String),
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    began DateTime64(6, 'UTC'),
    failed Bool,
    killed Bool,
    dimensions Map(String, String),
    actions Map(String, String),
    llm_calls UInt64,
    tool_calls UInt64,
    tool_errors UInt64,
    empty_results UInt64,
    truncated_calls UInt64,
    input_tokens UInt64,
    cached_input_tokens UInt64,
    output_tokens UInt64,
    cost_usd Nullable(Float64),
    left_out_calls UInt64,
    usage Array(Tuple(
        kind String, name String, count UInt64, failed UInt64,
        input_tokens UInt64, cached_input_tokens UInt64, output_tokens UInt64, cost_usd Nullable(Float64)
    ))
)
ENGINE = ReplacingMergeTree(revision)
PARTITION BY toYYYYMM(first_arrival)
ORDER BY (first_arrival, trace_id, run_id);

CREATE TABLE spanwatch_findings (
    id String,
    time DateTime64(6, 'UTC'),
    began DateTime64(6, 'UTC'),
    detector LowCardinality(String),
    scope LowCardinality(String),
    action LowCardinality(String),
    severity LowCardinality(String),
    withheld LowCardinality(String),
    resolved Bool,
    agent LowCardinality(String),
    subject String,
    tool String,
    trace_id String,
    run_id String,
    summary String,
    advice String,
    evidence String,
    dimensions Map(String, String),
    cost_usd Nullable(Float64),
    tokens UInt64
)
ENGINE = ReplacingMergeTree(time)
ORDER BY (detector, id);

CREATE TABLE spanwatch_erasures (id String, time DateTime64(6, 'UTC'), dimension String, digest String)
ENGINE = ReplacingMergeTree
ORDER BY id;

CREATE MATERIALIZED VIEW spanwatch_to_runs TO spanwatch_runs AS
SELECT
    JSONExtractString(record, 'trace_id') AS trace_id,
    JSONExtractString(record, 'run_id') AS run_id,
    toDateTime64(JSONExtractFloat(record, 'first_arrival'), 6, 'UTC') AS first_arrival,
    JSONExtractUInt(record, 'revision') AS revision,
    JSONExtractString(record, 'agent') AS agent,
    JSONExtractString(record, 'name') AS name,
    JSONExtractString(record, 'status') AS status,
    toDateTime64(JSONExtractFloat(record, 'start'), 6, 'UTC') AS start,
    toDateTime64(JSONExtractFloat(record, 'end'), 6, 'UTC') AS end,
    toDateTime64(JSONExtractFloat(record, 'began'), 6, 'UTC') AS began,
    JSONExtractBool(record, 'failed') AS failed,
    JSONExtractBool(record, 'killed') AS killed,
    JSONExtract(record, 'dimensions', 'Map(String, String)') AS dimensions,
    JSONExtract(record, 'actions', 'Map(String, String)') AS actions,
    JSONExtractUInt(record, 'llm_calls') AS llm_calls,
    JSONExtractUInt(record, 'tool_calls') AS tool_calls,
    JSONExtractUInt(record, 'tool_errors') AS tool_errors,
    JSONExtractUInt(record, 'empty_results') AS empty_results,
    JSONExtractUInt(record, 'truncated_calls') AS truncated_calls,
    JSONExtractUInt(record, 'input_tokens') AS input_tokens,
    JSONExtractUInt(record, 'cached_input_tokens') AS cached_input_tokens,
    JSONExtractUInt(record, 'output_tokens') AS output_tokens,
    JSONExtract(record, 'cost_usd', 'Nullable(Float64)') AS cost_usd,
    JSONExtractUInt(record, 'left_out_calls') AS left_out_calls,
    JSONExtract(record, 'usage', 'Array(Tuple(
        kind String, name String, count UInt64, failed UInt64,
        input_tokens UInt64, cached_input_tokens UInt64, output_tokens UInt64, cost_usd Nullable(Float64)
    ))') AS usage
FROM spanwatch_feed
WHERE JSONExtractUInt(record, 'version') = 1 AND JSONExtractString(record, 'type') = 'run';

CREATE MATERIALIZED VIEW spanwatch_to_findings TO spanwatch_findings AS
SELECT
    JSONExtractString(record, 'id') AS id,
    toDateTime64(JSONExtractFloat(record, 'time'), 6, 'UTC') AS time,
    toDateTime64(JSONExtractFloat(record, 'began'), 6, 'UTC') AS began,
    JSONExtractString(record, 'detector') AS detector,
    JSONExtractString(record, 'scope') AS scope,
    JSONExtractString(record, 'action') AS action,
    JSONExtractString(record, 'severity') AS severity,
    JSONExtractString(record, 'withheld') AS withheld,
    JSONExtractBool(record, 'resolved') AS resolved,
    JSONExtractString(record, 'agent') AS agent,
    JSONExtractString(record, 'subject') AS subject,
    JSONExtractString(record, 'tool') AS tool,
    JSONExtractString(record, 'trace_id') AS trace_id,
    JSONExtractString(record, 'run_id') AS run_id,
    JSONExtractString(record, 'summary') AS summary,
    JSONExtractString(record, 'advice') AS advice,
    JSONExtractRaw(record, 'evidence') AS evidence,
    JSONExtract(record, 'dimensions', 'Map(String, String)') AS dimensions,
    JSONExtract(record, 'cost_usd', 'Nullable(Float64)') AS cost_usd,
    JSONExtractUInt(record, 'tokens') AS tokens
FROM spanwatch_feed
WHERE JSONExtractUInt(record, 'version') = 1 AND JSONExtractString(record, 'type') = 'finding';

CREATE MATERIALIZED VIEW spanwatch_to_erasures TO spanwatch_erasures AS
SELECT
    JSONExtractString(record, 'id') AS id,
    toDateTime64(JSONExtractFloat(record, 'time'), 6, 'UTC') AS time,
    JSONExtractString(record, 'dimension') AS dimension,
    JSONExtractString(record, 'digest') AS digest
FROM spanwatch_feed
WHERE JSONExtractUInt(record, 'version') = 1 AND JSONExtractString(record, 'type') = 'erasure';
