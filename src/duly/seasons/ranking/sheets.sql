-- name: begin
INSERT INTO duly.season_sheets (sheet, season) VALUES ($1, $2) ON CONFLICT DO NOTHING

-- name: count
SELECT (SELECT count(*) FROM duly.season_standings WHERE sheet = $1),
       (SELECT count(*) FROM duly.season_places WHERE sheet = $1)

-- name: page
SELECT place, rank, account, score FROM duly.season_standings
WHERE sheet = $1 AND place > $2 ORDER BY place LIMIT $3

-- name: of accounts
SELECT place, rank, account, score FROM duly.season_standings
WHERE sheet = $1 AND place IN (
    SELECT place FROM duly.season_places WHERE sheet = $1 AND account = ANY($2)
)

-- name: abandoned
SELECT sheet FROM duly.season_sheets
WHERE season = $1 AND sheet NOT IN (SELECT sheet FROM duly.season_cutoffs WHERE season = $1)
LIMIT 1

-- name: remove lines
DELETE FROM duly.season_standings WHERE sheet = $1 AND place IN (
    SELECT place FROM duly.season_standings WHERE sheet = $1 ORDER BY place LIMIT $2
)

-- name: remove places
DELETE FROM duly.season_places WHERE sheet = $1 AND account IN (
    SELECT account FROM duly.season_places WHERE sheet = $1 ORDER BY account LIMIT $2
)

-- name: forget
DELETE FROM duly.season_sheets WHERE sheet = $1
AND NOT EXISTS (SELECT 1 FROM duly.season_standings WHERE sheet = $1)
AND NOT EXISTS (SELECT 1 FROM duly.season_places WHERE sheet = $1)
