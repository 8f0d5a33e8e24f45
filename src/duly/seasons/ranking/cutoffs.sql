-- name: cutoffs
SELECT number, id, through, rule_version, digest, parts, counted, ranked, positions, missing,
       forced_by, approved_by, reason, actor, sealed_at, sheet
FROM duly.season_cutoffs WHERE season = $1

-- name: insert
INSERT INTO duly.season_cutoffs (
    season, number, id, through, rule_version, digest, parts, counted, ranked, positions, missing,
    forced_by, approved_by, reason, actor, sealed_at, sheet
) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)

-- name: make current
UPDATE duly.seasons SET cutoff = $2 WHERE id = $1

-- name: approve
UPDATE duly.season_cutoffs SET approved_by = $2
WHERE season = $1 AND number = $3 AND approved_by IS NULL
RETURNING id

-- name: paid
SELECT 1 FROM duly.season_payouts WHERE season = $1

-- name: overtaken
SELECT EXISTS (SELECT 1 FROM duly.season_rulings WHERE season = $1 AND number > $2)
    OR EXISTS (
        SELECT 1 FROM duly.season_events
        WHERE season = $1 AND number > $2 AND received_at <= $3 AND hold IS NULL
    )
