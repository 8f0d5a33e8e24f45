-- name: seasons
SELECT id, name, created_at, rule_version, last_number, volume, cutoff, board, board_version,
       board_through, needs_provider, (SELECT now FROM duly.clock)
FROM duly.seasons

-- name: lock
SELECT id FROM duly.seasons WHERE id = $1 FOR UPDATE

-- name: bind to provider
UPDATE duly.seasons SET needs_provider = 1 WHERE id = $1

-- name: rules
SELECT rules FROM duly.season_rules WHERE season = $1 AND version = $2
