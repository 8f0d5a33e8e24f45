-- name: undecided
-- Within the season, but late or held on arrival, and with no ruling.
SELECT number, event_id, account, score, occurred_at, received_at, shard, position, hold, note
FROM duly.season_events e
WHERE season = $1 AND number > $2 AND occurred_at >= $3 AND occurred_at < $4
  AND (hold IS NOT NULL OR received_at > $5) AND ($6 OR received_at <= $5)
  AND NOT EXISTS (
    SELECT 1 FROM duly.season_rulings r WHERE r.season = e.season AND r.event_number = e.number)
ORDER BY number LIMIT $7

-- name: events
SELECT event_id, number, account, occurred_at, received_at, hold FROM duly.season_events
WHERE event_id = ANY($2) AND season = $1

-- name: on events
SELECT kind, account, event_id, reason, actor, created_at FROM duly.season_rulings
WHERE season = $1 AND event_number = ANY($2)

-- name: last flag
SELECT kind, account, event_id, reason, actor, created_at FROM duly.season_rulings
WHERE account = $2 AND season = $1 AND event_id IS NULL ORDER BY number DESC LIMIT 1

-- name: count on
UPDATE duly.seasons SET last_number = last_number + $2 WHERE id = $1
