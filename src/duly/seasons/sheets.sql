-- name: begin
INSERT INTO duly.season_sheets (sheet, season) VALUES ($1, $2) ON CONFLICT DO NOTHING

-- name: count
SELECT count(*) FROM duly.season_standings WHERE sheet = $1

-- name: page
SELECT place, rank, account, score FROM duly.season_standings
WHERE sheet = $1 AND place > $2 ORDER BY place LIMIT $3

-- name: of accounts
SELECT place, rank, account, score FROM duly.season_standings
WHERE sheet = $1 AND account = ANY($2)

-- name: abandoned
SELECT sheet FROM duly.season_sheets
WHERE season = $1 AND sheet NOT IN (SELECT sheet FROM duly.season_cutoffs WHERE season = $1)
LIMIT 1

-- name: last place
SELECT max(place) FROM duly.season_standings WHERE sheet = $1

-- name: shorten
DELETE FROM duly.season_standings WHERE sheet = $1 AND place > $2

-- name: forget
DELETE FROM duly.season_sheets WHERE sheet = $1
