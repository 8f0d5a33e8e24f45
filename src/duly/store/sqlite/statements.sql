-- The hot paths. A batch goes in as one statement and comes out as one JSON text:
-- Python's driver gives up the GIL for every row, and waits up to 5 ms to get it back from a busy event loop.
-- `@name` is a field of the rows that `run_batch` is given.
-- The events 'new', 'run' and 'ok' are short names; see SHORT_NAMES in store/feed.py.

-- name: has schema
SELECT 1 FROM sqlite_master WHERE name = 'duly_meta'

-- name: clock and existing
SELECT json_array((SELECT now FROM duly.clock), json_group_array(o.id))
FROM json_each($1) j CROSS JOIN duly_operations o ON o.id = j.value

-- name: any unfinished
SELECT 1 FROM json_each($1) j CROSS JOIN duly_pending p ON p.id = j.value WHERE p.type = $2 LIMIT 1

-- name: live keys
SELECT json_group_object(k.digest, json_array(k.fingerprint, k.operation_id))
FROM json_each($1) j CROSS JOIN duly_keys k ON k.digest = j.value
WHERE k.expires_at IS NULL OR k.expires_at > $2

-- name: live references
SELECT json_group_object(p.reference, p.id)
FROM json_each($1) j CROSS JOIN duly_pending p ON p.reference = j.value

-- name: last turns
-- Also the journal's position. Turns follow that, so that they can be compared across lanes.
SELECT json_array(
    json_group_object(j.value, (SELECT max(turn) FROM duly_pending WHERE lane = j.value)),
    max($2, coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'duly_journal'), 0))
)
FROM json_each($1) j

-- name: insert operations
INSERT INTO duly_operations (id, type, queue, priority, owner, roles, value, value_view,
                             correlation_id, causation_id, inline, lane, trace, origin_id,
                             options, created_at)
SELECT @id, @type, @queue, @priority, @owner, @roles, @value, @value_view,
       @correlation_id, @causation_id, @inline, @lane, @trace, @origin_id, @options, $1 FROM batch

-- name: insert pending
INSERT INTO duly_pending (id, type, rank, state, due, fence, sequence, attempt,
                          parked, lane, turn, reference, key, expires, fair_lane, cost, bytes, key_id)
SELECT @id, @type, @priority, iif(@inline, 'running', 'accepted'), @due,
       @inline, 1 + @inline, @inline,
       @parked, @lane, @turn, @reference, @digest, @expires, @fair_lane, @cost, @bytes, @key_id
FROM batch

-- name: insert tags
INSERT INTO duly_tags (term, id) SELECT @term, @id FROM batch

-- name: record accepted
INSERT INTO duly_journal (operation_id, sequence, event, at, due)
SELECT @id, 1, 'new', $1, iif(@inline, NULL, @due) FROM batch

-- name: set held keys aside
-- The record of an expired key that is used again stays, under another name, if it is held.
UPDATE duly_keys SET digest = 'held:' || operation_id
WHERE digest = ANY($1) AND EXISTS (SELECT 1 FROM duly_holds h WHERE h.operation_id = duly_keys.operation_id)

-- name: insert keys
INSERT OR REPLACE INTO duly_keys (digest, fingerprint, ttl, operation_id)
SELECT @digest, @fingerprint, @ttl, @operation_id FROM batch

-- name: skip ahead
-- Positions keep up with the clock, so that a restored backup gives none out a second time.
UPDATE sqlite_sequence SET seq = $1 WHERE name = 'duly_journal' AND seq < $1

-- name: insert records
INSERT INTO duly_journal (operation_id, sequence, event, attempt, due, data, at)
SELECT @id, @sequence, @event, @attempt, @due, @data, $1 FROM batch

-- name: lapsed
-- Also whether anything at all has expired, waits in a fair lane, has a control that is no lane's, or
-- is large, and whether the store requires encryption.
SELECT json_array(
    json_group_array(json_array(id, due, cost, 0, bytes)), EXISTS (SELECT 1 FROM duly_pending WHERE expires <= $2),
    EXISTS (SELECT 1 FROM duly_fair_lanes), EXISTS (SELECT 1 FROM duly_controls WHERE lane_type = ''),
    EXISTS (SELECT 1 FROM duly_pending WHERE bytes IS NOT NULL), (SELECT encrypted FROM duly_meta)
) FROM (
    SELECT id, due, cost, bytes FROM duly_pending INDEXED BY duly_pending_leases
    WHERE state = 'running' AND due <= $2 AND type = ANY($1)
      AND ($4 IS NULL OR (key_id IS NULL OR key_id = ANY($4)) AND NOT id = ANY($5))
    ORDER BY due LIMIT $3
)

-- name: heads
WITH ranks (rank) AS (VALUES (0), (1), (2), (3), (4))
SELECT json_group_array(json_array(-rank, due, type)) FROM (
    SELECT j.value AS type, ranks.rank, (
        SELECT min(due) FROM duly_pending p INDEXED BY duly_pending_waiting
        WHERE p.type = j.value AND p.rank = ranks.rank AND state <> 'running' AND parked = 0 AND fair_lane IS NULL
    ) AS due
    FROM json_each($1) j, ranks
)
WHERE due <= $2

-- name: due
SELECT json_group_array(id) FROM (
    SELECT id FROM duly_pending INDEXED BY duly_pending_waiting
    WHERE type = $1 AND rank = $2 AND due <= $3 AND state <> 'running' AND parked = 0 AND fair_lane IS NULL
      AND ($5 IS NULL OR (key_id IS NULL OR key_id = ANY($5)) AND NOT id = ANY($6))
    ORDER BY due LIMIT $4
)

-- name: key of first
SELECT key_id FROM duly_pending INDEXED BY duly_pending_waiting
WHERE type = $1 AND rank = $2 AND state <> 'running' AND parked = 0 AND fair_lane IS NULL
ORDER BY due LIMIT 1

-- name: expired
SELECT json_group_array(p.id) FROM json_each($1) j CROSS JOIN duly_pending p ON p.id = j.value
WHERE p.expires <= $2

-- name: seize
UPDATE duly_pending SET fence = fence + 1, due = $2 WHERE id = ANY($1)

-- name: record started
INSERT INTO duly_journal (operation_id, sequence, event, at, attempt, due, data)
SELECT p.id, p.sequence + 1, iif(p.state = 'waiting', 'operation.resumed', 'run'), $2,
       p.attempt + (p.state <> 'waiting'), p.due, $3
FROM json_each($1) j CROSS JOIN duly_pending p ON p.id = j.value

-- name: start
UPDATE duly_pending
SET state = 'running', due = $2, fence = fence + 1, sequence = sequence + 1,
    attempt = attempt + (state <> 'waiting')
WHERE id = ANY($1)

-- name: claims
SELECT json_group_array(json_array(
    p.id, p.type, o.priority, p.fence, p.sequence, p.attempt, p.failures, p.losses,
    o.inline, j.key < $2 AND p.state = 'running',
    CASE WHEN j.key < $2 THEN 0 ELSE (
        SELECT at - due FROM duly_journal WHERE operation_id = p.id AND sequence = p.sequence
    ) END,
    o.owner, o.roles, o.correlation_id, o.causation_id, o.value, o.value_view,
    o.trace, o.origin_id, CASE WHEN j.key < $2 AND p.state = 'running' THEN p.error END,
    o.options, p.state <> 'running', p.saved IS NOT NULL
))
FROM json_each($1) j
CROSS JOIN duly_pending p ON p.id = j.value
CROSS JOIN duly_operations o ON o.id = j.value

-- name: renew
UPDATE duly_pending SET due = $2 WHERE id = ANY($1) AND state = 'running'

-- name: note progress
UPDATE duly_pending SET progress = $3 WHERE id = $1 AND attempt = $2 AND state = 'running' RETURNING id

-- name: fences
SELECT json_group_object(p.id, p.fence),
       json_group_array(json_array(p.id, p.lane, p.key, p.fair_lane))
           FILTER (WHERE coalesce(p.lane, p.key, p.fair_lane) IS NOT NULL)
FROM json_each($1) j CROSS JOIN duly_pending p ON p.id = j.value

-- name: recorded
SELECT event, attempt, data FROM duly_journal
WHERE operation_id = $1 AND sequence > $2 ORDER BY sequence LIMIT $3

-- name: insert endings
INSERT INTO duly_endings (id, state, attempt, ended_at, error, outcome, outcome_view, purged)
SELECT p.id, @state, p.attempt, $1, @error, @outcome, @outcome_view, iif(@state = 'dead_lettered', 8, 0)
FROM batch CROSS JOIN duly_pending p ON p.id = @id

-- name: ask for attention
UPDATE duly_endings AS e SET attention = (
    SELECT e.state || ':' || o.type FROM duly_operations o
    WHERE o.id = e.id AND instr(coalesce(o.options, ''), '"step":"run"') = 0
) WHERE id = ANY($1)

-- name: resolve
UPDATE duly_endings SET attention = NULL, resolution = @replay FROM batch
WHERE id = @id AND +state IN ('failed', 'dead_lettered') AND coalesce(resolution, 'dismissed') = 'dismissed'

-- name: delete pending
DELETE FROM duly_pending WHERE id = ANY($1)

-- name: put back
UPDATE duly_pending
SET state = b.state, rank = b.rank, sequence = b.sequence, fence = fence + 1,
    due = iif(b.state NOT IN ('running', 'waiting') AND expires < b.due, expires, b.due),
    expires = iif(b.state = 'waiting', NULL, expires), cost = iif(b.state = 'waiting', NULL, cost),
    ends = b.ends, listens = b.listens,
    failures = b.failures, losses = b.losses, error = b.error
FROM (
    SELECT @id AS id, @state AS state, @due AS due, @rank AS rank, @sequence AS sequence,
           @failures AS failures, @losses AS losses, @error AS error, @ends AS ends, @listens AS listens
    FROM batch
) b
WHERE duly_pending.id = b.id

-- name: post ends
INSERT INTO duly_inbox (operation_id, name, at, id) SELECT @parent, '', $1, @id FROM batch
WHERE EXISTS (SELECT 1 FROM duly_pending WHERE id = @parent)

-- name: take entries
DELETE FROM duly_inbox WHERE (operation_id, name, at, id) IN (SELECT @workflow, @name, @at, @id FROM batch)

-- name: unread ends
SELECT json_group_object(operation_id, unread) FROM (
    SELECT operation_id, count(*) AS unread FROM json_each($1) j
    CROSS JOIN duly_inbox ON operation_id = j.value AND name = '' GROUP BY operation_id
)

-- name: wake
-- Counts down what each waits for, and makes it due if it can go on.
UPDATE duly_pending
SET ends = max(ends - b.arrived, 0),
    due = iif(ends BETWEEN 1 AND b.arrived OR listens IS NOT NULL AND EXISTS (
        SELECT 1 FROM json_each('["' || replace(listens, ' ', '","') || '"]') j
        CROSS JOIN duly_inbox i ON i.operation_id = b.id AND i.name = j.value
    ), min(due, $1), due)
FROM (SELECT @id AS id, @arrived AS arrived FROM batch) b
WHERE duly_pending.id = b.id AND +state = 'waiting'

-- name: arrivals
SELECT json_array((SELECT now FROM duly.clock), json_group_array(json((
    SELECT json_group_array(json_array(
        i.name, i.at, i.id, iif(length(e.outcome) <= $4, e.outcome, s.value),
        coalesce(length(e.outcome) > $4, 0), e.state, e.error, s.owner, s.roles
    ))
    FROM (
        SELECT * FROM (
            SELECT * FROM duly_inbox WHERE operation_id = a.id AND name = '' AND a.name = ''
            ORDER BY at, id LIMIT $2
        )
        UNION ALL
        SELECT * FROM (
            SELECT * FROM duly_inbox WHERE operation_id = a.id AND name = a.name AND a.name <> ''
            ORDER BY at, id LIMIT $3
        )
    ) i
    LEFT JOIN duly_endings e ON i.name = '' AND e.id = i.id
    LEFT JOIN duly_signals s ON i.name <> '' AND s.operation_id = i.operation_id AND s.id = i.id
))))
FROM (SELECT json_extract(value, '$[0]') AS id, json_extract(value, '$[1]') AS name FROM json_each($1)) a

-- name: promote
UPDATE duly_pending SET parked = 0
WHERE parked = 1 AND id IN (
    SELECT (SELECT id FROM duly_pending WHERE lane = j.value ORDER BY turn LIMIT 1)
    FROM json_each($1) j WHERE substr(j.value, 1, 1) <> '~'
)
RETURNING iif(fair_lane IS NULL, NULL, id)

-- name: expire keys
UPDATE duly_keys SET expires_at = $2 + ttl WHERE digest = ANY($1)

-- name: answer
UPDATE duly_keys SET answer = $2 WHERE digest = $1

-- name: upcoming
WITH ranks (rank) AS (VALUES (0), (1), (2), (3), (4)), clock AS (SELECT now FROM duly.clock)
SELECT (SELECT now FROM clock), json_group_array(json((
    SELECT json_group_array(json_array(due, id, j.value)) FROM (
        SELECT due, id FROM duly_pending p INDEXED BY duly_pending_waiting
        WHERE p.type = j.value AND p.rank = ranks.rank AND state <> 'running' AND parked = 0 AND fair_lane IS NULL
          AND due > (SELECT now FROM clock) AND due <= (SELECT now FROM clock) + $2
        ORDER BY due LIMIT $3
    )
)))
FROM json_each($1) j, ranks

-- name: unchecked
SELECT json_group_array(id) FROM (
    SELECT p.id FROM json_each($1) j CROSS JOIN duly_pending p
    ON p.id IN (SELECT id FROM duly_pending WHERE lane = j.value ORDER BY turn LIMIT $2)
    ORDER BY p.turn LIMIT $2
)

-- name: still unchecked
SELECT json_group_array(p.id) FROM json_each($1) j CROSS JOIN duly_pending p ON p.id = j.value
WHERE substr(p.lane, 1, 1) = '~'

-- name: place operations
UPDATE duly_operations
SET queue = b.queue, priority = b.priority, value = b.value, value_view = b.value_view,
    lane = b.lane, options = b.options
FROM (
    SELECT @id AS id, @queue AS queue, @priority AS priority, @value AS value,
           @value_view AS value_view, @lane AS lane, @options AS options
    FROM batch
) b
WHERE duly_operations.id = b.id

-- name: place pending
UPDATE duly_pending
SET fence = fence + 1, rank = b.rank, lane = b.lane, parked = b.lane IS NOT NULL,
    due = min(due, coalesce(b.expires, due)), expires = b.expires, fair_lane = b.fair_lane, cost = b.cost,
    bytes = nullif(max(b.bytes, $1), $1)
FROM (
    SELECT @id AS id, @priority AS rank, @lane AS lane, @expires_at AS expires,
           @fair_lane AS fair_lane, @cost AS cost,
           length(@value) + coalesce(length(@value_view), 0) AS bytes
    FROM batch
) b
WHERE duly_pending.id = b.id

-- name: give way
-- A lane's head is parked if an earlier turn has joined. One that has started moves ahead of that.
UPDATE duly_pending SET parked = attempt = 0, turn = iif(attempt = 0, turn, b.first - 1)
FROM (
    SELECT (SELECT min(turn) FROM duly_pending WHERE lane = j.value) AS first,
           (SELECT id FROM duly_pending WHERE lane = j.value AND +parked = 0 ORDER BY turn LIMIT 1) AS id
    FROM json_each($1) j
) b
WHERE duly_pending.id = b.id AND turn > b.first
