-- The two commonest batches, as single statements that skip what the functions check.
-- Each returns the IDs that it leaves to the function. {varying} is a row for each item, and {same}
-- one row of the columns in which all items agree, which so need not be copied for each.
-- The events 'new', 'run' and 'ok' are short names; see SHORT_NAMES in store/feed.py.

-- name: admit
-- No reference, lane, origin, options or expiry, and not inline. A repeat fails on the primary key.
WITH items AS MATERIALIZED (
    SELECT * FROM (SELECT duly.now() AS clock, duly.here() AS here, {sync_commit} OFFSET 0) c, ({varying}) v
), batch AS NOT MATERIALIZED (
    SELECT *, CASE WHEN at IS NULL THEN clock + delay ELSE greatest(at, clock) END AS due
    FROM items, ({same}) s
), {gate}, operations AS (
    INSERT INTO duly.operations (id, created_at, priority, inline, type, queue, owner, roles,
                                 correlation_id, causation_id, trace, value_view, value)
    SELECT id, clock, priority, false, type, queue, owner, roles,
           correlation_id, causation_id, trace, value_view, value
    FROM judged WHERE applied
), queued AS (
    INSERT INTO duly.pending (id, due, position, fence, sequence, attempt, rank, parked, state, type, key, bytes)
    SELECT id, due, here, 0, 1, 0, priority, false, 'accepted', type, digest, {large_size}
    FROM judged WHERE applied
), records AS (
    INSERT INTO duly.journal (operation_id, position, at, due, sequence, event)
    SELECT id, here, clock, due, 1, 'new' FROM judged WHERE applied
)
SELECT id::text FROM judged WHERE NOT applied

-- name: gate without keys
judged AS NOT MATERIALIZED (SELECT *, true AS applied FROM batch)

-- name: gate with keys
keys AS (
    INSERT INTO duly.keys (digest, fingerprint, operation_id, ttl)
    SELECT digest, fingerprint, id, ttl FROM batch
    WHERE digest IS NOT NULL AND (SELECT set_config('lock_timeout', {patience}, true)) IS NOT NULL
    ORDER BY digest COLLATE "C"
    ON CONFLICT DO NOTHING
    RETURNING operation_id
), judged AS MATERIALIZED (
    SELECT *, digest IS NULL OR id IN (SELECT operation_id FROM keys) AS applied FROM batch
)

-- name: complete
-- Completions of operations without a lane.
-- IS TRUE keeps each IN a hashed look-up, which no statistics can turn into a nested loop.
WITH items AS MATERIALIZED (
    SELECT * FROM (
        SELECT duly.now() AS clock, duly.here() AS here, {sync_commit},
               set_config('lock_timeout', {patience}, true)
        OFFSET 0
    ) c, ({varying}) v
), same AS NOT MATERIALIZED ({same}), ended AS (
    DELETE FROM duly.pending
    WHERE id = ANY(ARRAY(SELECT id FROM items, same))
      AND ((id, fence) IN (SELECT id, fence FROM items, same)) IS TRUE
      AND lane IS NULL
    RETURNING id, key, type, fair_lane
), freed AS (
    INSERT INTO duly.fair_nudges (type, lanes)
    SELECT type, array_agg(fair_lane) FROM ended WHERE fair_lane IS NOT NULL GROUP BY type
), keys AS (
    UPDATE duly.keys SET expires_at = (SELECT clock FROM items LIMIT 1) + ttl
    WHERE digest = ANY(ARRAY(SELECT key FROM ended WHERE key IS NOT NULL))
), judged AS MATERIALIZED (
    SELECT items.*, id IN (SELECT id FROM ended) AS applied FROM items, same
), records AS (
    INSERT INTO duly.journal (operation_id, position, at, sequence, attempt, event)
    SELECT id, here, clock, sequence + 1, attempt, 'ok' FROM judged, same WHERE applied
), endings AS (
    INSERT INTO duly.endings (id, ended_at, attempt, state, outcome_view, outcome)
    SELECT id, clock, attempt, 'completed', outcome_view, outcome FROM judged, same WHERE applied
)
SELECT id::text FROM judged, same WHERE NOT applied
