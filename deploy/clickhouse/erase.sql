-- Deletes what `spanwatch erase` has erased. Run it on a schedule, such as once a day. It may be run any number of times.

CREATE OR REPLACE VIEW spanwatch_erased AS
SELECT kind, key
FROM (
    SELECT 'trace' AS kind, trace_id AS key, dimensions, began FROM spanwatch_runs
    UNION ALL
    SELECT if(scope = 'run', 'trace', 'finding'), if(scope = 'run', trace_id, id), dimensions, began
    FROM spanwatch_findings
) AS stored
ARRAY JOIN mapKeys(dimensions) AS name, mapValues(dimensions) AS value
JOIN spanwatch_erasures AS orders ON lower(hex(SHA256(concat(name, char(0), value)))) = orders.digest
WHERE stored.began <= orders.time;

-- The keys are kept, so that a record which comes later, or without its dimensions, is deleted too.
-- Give this table a replicated engine if the others have one.
CREATE TABLE IF NOT EXISTS spanwatch_erased_keys (kind String, key String)
ENGINE = ReplacingMergeTree
ORDER BY (kind, key);

INSERT INTO spanwatch_erased_keys SELECT DISTINCT kind, key FROM spanwatch_erased;

-- A run's cost stays in its tenant's bill under no other name, until the tenant is erased too.
INSERT INTO spanwatch_runs
SELECT * REPLACE (
    concat('erased-', lower(hex(sipHash128(trace_id, run_id)))) AS trace_id,
    '' AS run_id,
    '' AS name,
    map('tenant', dimensions['tenant']) AS dimensions
)
FROM (
    SELECT * FROM spanwatch_runs
    WHERE ('trace', trace_id) IN (SELECT kind, key FROM spanwatch_erased_keys)
    AND dimensions['tenant'] != '' AND dimensions['tenant'] != dimensions['user']
    AND began > (SELECT maxMap(map(digest, time)) FROM spanwatch_erasures)[
        lower(hex(SHA256(concat('tenant', char(0), dimensions['tenant']))))
    ]
);

-- Replicated tables refuse a subquery unless they are told that every replica has the same keys.
ALTER TABLE spanwatch_runs
DELETE WHERE ('trace', trace_id) IN (SELECT kind, key FROM spanwatch_erased_keys)
SETTINGS mutations_sync = 2, allow_nondeterministic_mutations = 1;

ALTER TABLE spanwatch_findings
DELETE WHERE if(scope = 'run', ('trace', trace_id), ('finding', id)) IN (SELECT kind, key FROM spanwatch_erased_keys)
SETTINGS mutations_sync = 2, allow_nondeterministic_mutations = 1;
