-- name: from the top
SELECT sort_key, tie_key, account, score FROM duly.season_scores
WHERE board = $1 ORDER BY sort_key, tie_key, account LIMIT $2

-- name: from
SELECT sort_key, tie_key, account, score FROM duly.season_scores
WHERE board = $1 AND (sort_key, tie_key, account) >= ($3::bigint, $4::bigint, $5::text)
ORDER BY sort_key, tie_key, account LIMIT $2

-- name: before
SELECT sort_key, tie_key, account, score FROM duly.season_scores
WHERE board = $1 AND (sort_key, tie_key, account) < ($3::bigint, $4::bigint, $5::text)
ORDER BY sort_key DESC, tie_key DESC, account DESC LIMIT $2

-- name: score
SELECT sort_key, tie_key, account, score FROM duly.season_scores WHERE board = $1 AND account = $2

-- name: ahead
SELECT
    (SELECT count(*) FROM duly.season_scores WHERE board = $1 AND sort_key < $2),
    (
        SELECT count(*) FROM duly.season_scores
        WHERE board = $1 AND sort_key = $2 AND (tie_key, account) < ($3::bigint, $4::text)
    )
