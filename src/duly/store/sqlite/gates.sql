-- Gates and fair lanes, in the manner of statements.sql.

-- name: gate
SELECT c.closed_until, c.running, c.burst, c.spacing, c.budget,
       (SELECT next_at FROM duly_paces WHERE type = $1)
FROM (SELECT 1) LEFT JOIN duly_controls c ON c.scope = $1

-- name: running
SELECT count(*) FROM duly_pending INDEXED BY duly_pending_leases
WHERE state = 'running' AND type = ANY($1)

-- name: forget spends
DELETE FROM duly_spends WHERE scope = $1 AND at <= $2

-- name: spent
SELECT coalesce(sum(cost), 0), min(at) FROM duly_spends WHERE scope = $1

-- name: spend
INSERT INTO duly_spends (scope, at, cost) VALUES ($1, $2, $3)
ON CONFLICT DO UPDATE SET cost = cost + excluded.cost

-- name: reservation
SELECT seniority FROM duly_reservations WHERE scope = $1 AND until > $2

-- name: reserve
INSERT OR REPLACE INTO duly_reservations (scope, seniority, until) VALUES ($1, $2, $3)

-- name: end reservation
DELETE FROM duly_reservations WHERE scope = $1

-- name: pace
INSERT OR REPLACE INTO duly_paces (type, next_at) SELECT @scope, @next_at FROM batch

-- name: candidates
SELECT json_group_array(json_array(id, due, cost, coalesce(expires <= $3, 0), bytes)) FROM (
    SELECT id, due, cost, expires, bytes FROM duly_pending INDEXED BY duly_pending_waiting
    WHERE type = $1 AND rank = $2 AND due <= $3
      AND state <> 'running' AND parked = 0 AND fair_lane IS NULL
      AND ($5 IS NULL OR (key_id IS NULL OR key_id = ANY($5)) AND NOT id = ANY($6))
    ORDER BY due LIMIT $4
)

-- name: first lanes
-- For each type and rank: when its first lane is due, and when that lane's first operation was.
WITH ranks (rank) AS (VALUES (0), (1), (2), (3), (4))
SELECT json_group_array(json_array(j.value, ranks.rank, l.due, coalesce((
    SELECT min(due) FROM duly_pending p INDEXED BY duly_pending_fair
    WHERE p.fair_lane = l.lane AND p.rank = l.rank AND state <> 'running' AND parked = 0
), l.due)))
FROM json_each($1) j CROSS JOIN ranks CROSS JOIN duly_fair_lanes l
WHERE l.rank = ranks.rank AND l.lane = (
    SELECT lane FROM duly_fair_lanes WHERE type = j.value AND rank = ranks.rank ORDER BY due LIMIT 1
)

-- name: lanes
SELECT json_group_array(json_array(
    l.lane, max(coalesce(c.closed_until, 0), coalesce(p.next_at, 0)), p.next_at IS NOT NULL,
    coalesce(c.burst, $6), coalesce(c.spacing, $7),
    CASE WHEN coalesce(c.running, $5) IS NOT NULL THEN coalesce(c.running, $5) - (
        SELECT count(*) FROM duly_pending INDEXED BY duly_pending_holders
        WHERE fair_lane = l.lane AND state = 'running'
    ) END
))
FROM (
    SELECT lane FROM duly_fair_lanes WHERE type = $1 AND rank = $2 AND due <= $3 ORDER BY due LIMIT $4
) l
LEFT JOIN duly_controls c ON c.scope = l.lane
LEFT JOIN duly_paces p ON p.type = l.lane

-- name: firsts of lanes
SELECT json_group_array(json((
    SELECT json_group_array(json_array(id, due, cost, coalesce(expires <= $3, 0), bytes, key_id)) FROM (
        SELECT id, due, cost, expires, bytes, key_id FROM duly_pending INDEXED BY duly_pending_fair
        WHERE fair_lane = j.value AND rank = $2 AND state <> 'running' AND parked = 0
        ORDER BY due LIMIT $4
    )
)))
FROM json_each($1) j

-- name: readable of lane
SELECT json_group_array(json_array(id, due, cost, coalesce(expires <= $3, 0), bytes, key_id)) FROM (
    SELECT id, due, cost, expires, bytes, key_id FROM duly_pending INDEXED BY duly_pending_fair
    WHERE fair_lane = $1 AND rank = $2 AND due <= $3 AND state <> 'running' AND parked = 0
      AND (key_id IS NULL OR key_id = ANY($5)) AND NOT id = ANY($6)
    ORDER BY due LIMIT $4
)

-- name: last in line
-- Of any of these types, so that they take turns within one tick of the clock too.
SELECT max((SELECT max(due) FROM duly_fair_lanes WHERE type = j.value AND rank = $2 AND due <= $3))
FROM json_each($1) j

-- name: move lanes
UPDATE duly_fair_lanes SET due = b.due FROM (SELECT @lane AS lane, @due AS due FROM batch) b
WHERE duly_fair_lanes.lane = b.lane AND rank = $1

-- name: drop lanes
DELETE FROM duly_fair_lanes WHERE lane = ANY($1) AND rank = $2

-- name: drop paces
DELETE FROM duly_paces WHERE type = ANY($1) AND next_at <= $2

-- name: line up
-- Puts the lanes of these operations in line, no later than when those are due.
INSERT INTO duly_fair_lanes (lane, rank, type, due)
SELECT p.fair_lane, p.rank, p.type, max(min(p.due), $2)
FROM json_each($1) j CROSS JOIN duly_pending p ON p.id = j.value
WHERE p.fair_lane IS NOT NULL AND p.state <> 'running' AND p.parked = 0
GROUP BY p.fair_lane, p.rank
ON CONFLICT DO UPDATE SET due = excluded.due WHERE excluded.due < due AND due > $3

-- name: recheck
UPDATE duly_fair_lanes SET due = $2 WHERE lane = ANY($1) AND due > $3
