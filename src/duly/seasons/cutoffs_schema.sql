-- name: 1
-- Never changed, but that a forced one is approved once.
CREATE TABLE duly.season_cutoffs (
    season int NOT NULL,
    number int NOT NULL,
    id text NOT NULL UNIQUE,
    through bigint NOT NULL,
    rule_version int NOT NULL,
    digest text NOT NULL,
    parts text NOT NULL,  -- JSON: the digests that make up the whole
    counted bigint NOT NULL,
    ranked bigint NOT NULL,
    positions text NOT NULL,  -- JSON: each shard's watermark
    missing text NOT NULL,  -- JSON: a sentence for each thing
    forced_by text,
    approved_by text,
    reason text NOT NULL,
    actor text NOT NULL,
    sealed_at bigint NOT NULL,
    sheet bigint NOT NULL,
    PRIMARY KEY (season, number)
);

-- A sheet is one set of standings. It is written in batches, and is seen only through a cutoff.
CREATE TABLE duly.season_sheets (
    sheet bigint PRIMARY KEY,
    season int NOT NULL
);

CREATE TABLE duly.season_standings (
    sheet bigint NOT NULL,
    place bigint NOT NULL,
    rank bigint NOT NULL,
    account text COLLATE "C" NOT NULL,
    score bigint NOT NULL,
    PRIMARY KEY (sheet, place)
) /* WITHOUT ROWID */;

-- An index would do, but each batch would rewrite all of it. This is written in its own order.
CREATE TABLE duly.season_places (
    sheet bigint NOT NULL,
    account text COLLATE "C" NOT NULL,
    place bigint NOT NULL,
    PRIMARY KEY (sheet, account)
) /* WITHOUT ROWID */;
