-- name: how many
SELECT count(*) FROM duly.season_events WHERE season = $1 AND number > $2

-- name: by id
SELECT number, event_id, account, score, occurred_at, shard, position, evidence
FROM duly.season_events WHERE event_id = ANY($2) AND season = $1

-- name: count on
UPDATE duly.seasons SET last_number = $2, volume = $3 WHERE id = $1
