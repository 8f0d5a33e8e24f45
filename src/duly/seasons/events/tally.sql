-- name: rulings
SELECT number, kind, account, event_id, event_number FROM duly.season_rulings
WHERE season = $1 AND number <= $2

-- name: rulings of
SELECT number, kind, account, event_id, event_number FROM duly.season_rulings
WHERE account = ANY($3) AND season = $1 AND number + 0 <= $2

-- name: events
SELECT event_id, account, score, occurred_at, received_at, hold, number FROM duly.season_events
WHERE season = $1 AND number > $2 AND number <= $3

-- name: events in full
SELECT number, event_id, score, occurred_at, received_at, shard, position, hold, note
FROM duly.season_events WHERE season = $1 AND number > $2 AND number <= $3
