-- name: ruled on
-- A flag moves a score only if the account has been confirmed.
SELECT DISTINCT account FROM duly.season_rulings r
WHERE season = $1 AND number > $2 AND number <= $3
  AND (event_id IS NOT NULL OR EXISTS (
    SELECT 1 FROM duly.season_rulings f
    WHERE f.account = r.account AND f.season = r.season AND f.kind = 'confirmed'))

-- name: scores
SELECT account, score, reached_at, event_id FROM duly.season_scores
WHERE board = $1 AND account = ANY($2)

-- name: replace
ON CONFLICT (board, account) DO UPDATE
SET score = excluded.score, reached_at = excluded.reached_at, event_id = excluded.event_id,
    sort_key = excluded.sort_key, tie_key = excluded.tie_key

-- name: remove
DELETE FROM duly.season_scores WHERE board = $1 AND account = ANY($2)

-- name: show
UPDATE duly.seasons SET board = $2, board_version = $3, board_through = $4 WHERE id = $1

-- name: new board
UPDATE duly.seasons SET last_board = last_board + 1 WHERE id = $1 RETURNING last_board

-- name: left over
SELECT board FROM duly.season_scores WHERE board >= $1 AND board < $2 LIMIT 1

-- name: sweep
DELETE FROM duly.season_scores WHERE board = $1 AND account = ANY(ARRAY(
    SELECT account FROM duly.season_scores WHERE board = $1 ORDER BY account LIMIT $2))
