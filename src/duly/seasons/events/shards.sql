-- name: latest
SELECT position, complete_to FROM duly.season_watermarks WHERE season = $1 AND shard = $2
ORDER BY position DESC LIMIT 1

-- name: move
INSERT INTO duly.season_watermarks VALUES ($1, $2, $3, $4)
ON CONFLICT (season, shard, position) DO UPDATE SET complete_to = excluded.complete_to

-- name: behind
-- Each watermark that is the last before some position of a range.
SELECT position, complete_to FROM duly.season_watermarks
WHERE season = $1 AND shard = $2 AND position < $4 AND position >= coalesce((
    SELECT max(position) FROM duly.season_watermarks
    WHERE season = $1 AND shard = $2 AND position < $3), 0)
ORDER BY position

-- name: received
SELECT count(*), coalesce(max(position), 0) FROM duly.season_events
WHERE season = $1 AND shard = $2 AND position <= $3 AND number + 0 <= $4

-- name: gaps
SELECT previous + 1, position - 1 FROM (
    SELECT position, coalesce(lag(position) OVER (ORDER BY position), 0) AS previous
    FROM duly.season_events
    WHERE season = $1 AND shard = $2 AND position <= $3 AND number + 0 <= $4
) AS steps WHERE position > previous + 1 LIMIT $5
