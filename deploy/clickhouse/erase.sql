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
CREATE TABLE IF NOT EXISTS spanwatch_erased_keys (kind String, key String)
ENGINE = ReplacingMergeTree
ORDER BY (kind, key);

INSERT INTO spanwatch_erased_keys SELECT DISTINCT kind, key FROM spanwatch_erased;

ALTER TABLE spanwatch_runs
DELETE WHERE ('trace', trace_id) IN (SELECT kind, key FROM spanwatch_erased_keys)
SETTINGS mutations_sync = 1;

ALTER TABLE spanwatch_findings
DELETE WHERE if(scope = 'run', ('trace', trace_id), ('finding', id)) IN (SELECT kind, key FROM spanwatch_erased_keys)
SETTINGS mutations_sync = 1;
