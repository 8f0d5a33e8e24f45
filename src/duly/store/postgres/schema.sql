-- One migration under each name. Times are microseconds since 1970.

-- name: 1
CREATE TABLE duly.meta (version integer NOT NULL, hash_key text NOT NULL);
INSERT INTO duly.meta
VALUES (0, encode(sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())
                         || uuid_send(gen_random_uuid())), 'hex'));

CREATE FUNCTION duly.now() RETURNS bigint LANGUAGE sql VOLATILE
AS 'SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint';
CREATE VIEW duly.clock AS SELECT duly.now() AS now;

-- One row for each operation ever admitted.
CREATE TABLE duly.operations (
    id uuid PRIMARY KEY,
    created_at bigint NOT NULL,
    priority smallint NOT NULL,
    inline boolean NOT NULL,
    type text COLLATE "C" NOT NULL,
    queue text NOT NULL,
    owner text NOT NULL,
    roles text,
    correlation_id uuid,
    causation_id uuid,
    lane text,
    trace text,
    value_view text,
    value text
);
-- The condition always holds. It keeps a plan made on an empty table from walking this for an ID.
CREATE INDEX operations_type ON duly.operations (type, id) WHERE type IS NOT NULL;
CREATE INDEX operations_chain ON duly.operations (correlation_id) WHERE correlation_id IS NOT NULL;

-- One narrow row for each unfinished operation. While it runs, `due` is the end of its lease.
-- Every row dies twice, so it is vacuumed by the count of dead rows, at full speed.
CREATE TABLE duly.pending (
    id uuid PRIMARY KEY,
    due bigint NOT NULL,
    position bigint NOT NULL,  -- of its last journal record
    fence integer NOT NULL,
    sequence integer NOT NULL,
    attempt integer NOT NULL,
    failures integer NOT NULL DEFAULT 0,
    losses smallint NOT NULL DEFAULT 0,
    rank smallint NOT NULL,
    parked boolean NOT NULL,  -- waits behind another in its lane
    state text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    lane text COLLATE "C",
    turn bigint,
    reference text COLLATE "C",
    key text COLLATE "C",
    error text
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);
CREATE INDEX pending_waiting ON duly.pending (type, rank, due) WHERE state <> 'running' AND NOT parked;
CREATE INDEX pending_leases ON duly.pending (due) WHERE state = 'running';
CREATE INDEX pending_retries ON duly.pending (id) WHERE state = 'retry_scheduled';
CREATE INDEX pending_parked ON duly.pending (lane, turn) WHERE parked;
CREATE UNIQUE INDEX pending_heads ON duly.pending (lane) WHERE lane IS NOT NULL AND NOT parked;
CREATE UNIQUE INDEX pending_references ON duly.pending (reference) WHERE reference IS NOT NULL;

-- Whatever joins or leaves a lane names it here, in the same commit, and the next claim promotes.
-- So admitting takes no lock on a lane, and no open transaction can stall one or be overlooked.
CREATE TABLE duly.nudges (lane text COLLATE "C" NOT NULL)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE SEQUENCE duly.turns;

-- One row for each operation that has ended.
CREATE TABLE duly.endings (
    id uuid PRIMARY KEY,
    ended_at bigint NOT NULL,
    attempt integer NOT NULL,
    purged smallint NOT NULL DEFAULT 0,  -- the parts that are gone: 1 value, 2 outcome, 4 journal; 8 marks a dead letter
    state text COLLATE "C" NOT NULL,
    error text,
    outcome_view text,
    outcome text
);
CREATE INDEX endings_state ON duly.endings (state, id) WHERE state <> 'completed';
CREATE INDEX endings_age ON duly.endings (purged, ended_at);

-- `position` is the ID of the writing transaction, or the position of the operation's record
-- before if that is higher. Below a snapshot's xmin, no more can appear.
CREATE TABLE duly.journal (
    operation_id uuid NOT NULL,
    position bigint NOT NULL,
    at bigint NOT NULL,
    due bigint,
    sequence integer NOT NULL,
    attempt integer,
    event text NOT NULL,
    data text,
    PRIMARY KEY (operation_id, sequence)
);
CREATE INDEX journal_position ON duly.journal (position);

CREATE TABLE duly.keys (
    digest text COLLATE "C" PRIMARY KEY,
    fingerprint text NOT NULL,
    operation_id uuid NOT NULL,
    ttl bigint,
    expires_at bigint,  -- set when its operation ends
    answer text  -- the outcome of an inline operation
);
CREATE INDEX keys_expiry ON duly.keys (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX keys_answers ON duly.keys (operation_id) WHERE answer IS NOT NULL;

CREATE TABLE duly.audit (
    id uuid PRIMARY KEY,
    at bigint NOT NULL,
    action text NOT NULL,
    actor text NOT NULL,
    operation_id uuid,
    data text NOT NULL
);
CREATE INDEX audit_operation ON duly.audit (operation_id, id) WHERE operation_id IS NOT NULL;

CREATE TABLE duly.holds (
    operation_id uuid PRIMARY KEY,
    reason text NOT NULL,
    actor text NOT NULL,
    at bigint NOT NULL
);

CREATE TABLE duly.tombstones (
    operation_id uuid PRIMARY KEY,
    at bigint NOT NULL,
    audit_id uuid NOT NULL,
    parts smallint NOT NULL,
    owner text NOT NULL,
    type text NOT NULL
);

-- When a rate-limited type may next be claimed.
CREATE TABLE duly.paces (type text PRIMARY KEY, next_at bigint NOT NULL);

CREATE TABLE duly.documents (
    kind text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    stamp text NOT NULL,
    body text NOT NULL,
    version integer NOT NULL,
    PRIMARY KEY (kind, name)
);

-- name: 2
-- The oldest format that may use the store. A migration that only adds leaves it alone.
ALTER TABLE duly.meta ADD COLUMN oldest integer NOT NULL DEFAULT 2;

ALTER TABLE duly.operations ADD COLUMN origin_id uuid, ADD COLUMN options text;
ALTER TABLE duly.pending ADD COLUMN expires bigint;

-- Each claim adds a second entry for its row. With room left for that, it splits no page.
ALTER INDEX duly.pending_pkey SET (fillfactor = 45);

-- The length of a large value, which claims go by.
ALTER TABLE duly.pending ADD COLUMN bytes integer;
UPDATE duly.pending p SET bytes = octet_length(o.value) + coalesce(octet_length(o.value_view), 0)
FROM duly.operations o
WHERE o.id = p.id AND octet_length(o.value) + coalesce(octet_length(o.value_view), 0) > 4096;

-- Whether the store refuses clear text.
ALTER TABLE duly.meta ADD COLUMN encrypted boolean NOT NULL DEFAULT false;

-- What a handler has noted on its way, which goes with this row.
ALTER TABLE duly.pending ADD COLUMN progress text, ADD COLUMN saved text;

-- What a `waiting` workflow waits for: so many more ends of steps, or a signal with one of these names.
ALTER TABLE duly.pending ADD COLUMN ends integer, ADD COLUMN listens text;
CREATE INDEX pending_workflows ON duly.pending (id) WHERE state = 'waiting';

-- What a workflow has yet to read: signals by their name, and under no name the ends of its steps.
CREATE TABLE duly.inbox (
    operation_id uuid NOT NULL,
    id uuid NOT NULL,
    at bigint NOT NULL,
    name text COLLATE "C" NOT NULL,
    PRIMARY KEY (operation_id, name, at, id)
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);

-- Whoever adds to an inbox and cannot lock its workflow's row, or should not, names the workflow here,
-- and the next claim wakes it. So a user's open transaction never holds a workflow up.
CREATE TABLE duly.wakes (operation_id uuid NOT NULL, ends integer NOT NULL)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

CREATE TABLE duly.signals (
    operation_id uuid NOT NULL,
    id uuid NOT NULL,
    at bigint NOT NULL,
    name text NOT NULL,
    key text COLLATE "C" NOT NULL,
    fingerprint text NOT NULL,
    owner text NOT NULL,
    roles text,
    value_view text,
    value text,
    PRIMARY KEY (operation_id, id),
    UNIQUE (operation_id, key)
);

-- An operation with a fair lane waits in that, and not in its type's index.
ALTER TABLE duly.pending ADD COLUMN fair_lane text COLLATE "C", ADD COLUMN cost bigint;
DROP INDEX duly.pending_waiting;
CREATE INDEX pending_waiting ON duly.pending (type, rank, due)
WHERE state <> 'running' AND NOT parked AND fair_lane IS NULL;
CREATE INDEX pending_fair ON duly.pending (fair_lane, rank, due)
WHERE fair_lane IS NOT NULL AND state <> 'running' AND NOT parked;
CREATE INDEX pending_holders ON duly.pending (fair_lane) WHERE fair_lane IS NOT NULL AND state = 'running';

-- A type's line of lanes. `due` is when one is next to be looked at, and so its place.
CREATE TABLE duly.fair_lanes (
    due bigint NOT NULL,
    rank smallint NOT NULL,
    lane text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    PRIMARY KEY (lane, rank)
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);
CREATE INDEX fair_lanes_line ON duly.fair_lanes (type, rank, due);

-- Lanes for the next claim of a type to put in line or, with no ranks, to look at again.
CREATE TABLE duly.fair_nudges (type text COLLATE "C" NOT NULL, lanes text[], ranks smallint[], dues bigint[])
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
ALTER TABLE duly.fair_nudges ALTER lanes SET STORAGE EXTERNAL;
CREATE INDEX fair_nudges_type ON duly.fair_nudges (type);

-- These three, and from here on `paces`, go by a gate's scope.
CREATE TABLE duly.controls (
    closed_until bigint NOT NULL,
    spacing bigint,
    budget bigint,
    running integer,
    burst integer,
    scope text COLLATE "C" PRIMARY KEY,
    lane_type text COLLATE "C" NOT NULL,
    body text NOT NULL
);
CREATE INDEX controls_listed ON duly.controls (lane_type, scope);
CREATE TABLE duly.spends (scope text COLLATE "C", at bigint, cost bigint NOT NULL, PRIMARY KEY (scope, at));
CREATE TABLE duly.reservations (
    scope text COLLATE "C" PRIMARY KEY,
    seniority bigint NOT NULL,
    until bigint NOT NULL
);

-- A row for each term of an operation's tags. They go with its value.
CREATE TABLE duly.tags (id uuid NOT NULL, term text COLLATE "C" NOT NULL, PRIMARY KEY (term, id));
CREATE INDEX tags_operation ON duly.tags (id);

-- Search finds by these what any caller but `local` asked for. An owner is the JSON [ID, tenant], and
-- a tenant is listed under what follows the ID's closing quote.
CREATE INDEX operations_owner ON duly.operations (substr(owner, 1, 200), id)
WHERE owner <> '["local",null]';
CREATE INDEX operations_tenant ON duly.operations (
    substr(owner, 3 + strpos(replace(replace(substr(owner, 3), '\\', '..'), '\"', '..'), '"'), 200), id
) WHERE owner <> '["local",null]';

-- From here on a position is a transaction's ID plus the offset of its era; see eras.sql.
CREATE SEQUENCE duly.era_mark;
CREATE SEQUENCE duly.era_offset;
-- One row: the server of the last era that was surveyed, and the last restore or failover.
CREATE TABLE duly.server (
    era bigint PRIMARY KEY,
    cluster bigint,
    timeline text,
    copy bigint,
    cause text,
    noticed_at timestamptz,
    resumed bigint NOT NULL DEFAULT 0,
    kept bigint NOT NULL DEFAULT 0,
    kept_at bigint,
    forgotten uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000'  -- the latest to leave no tombstone
);
INSERT INTO duly.server (era) VALUES (0);

-- Erasure finds the replays of a purged operation by these.
ALTER TABLE duly.tombstones ADD COLUMN correlation_id uuid, ADD COLUMN causation_id uuid,
    ADD COLUMN created_at bigint, ADD COLUMN ended_at bigint;

-- Readers number the audit entries that have committed, and page by that number.
ALTER TABLE duly.audit ADD COLUMN number bigint;
CREATE UNIQUE INDEX audit_order ON duly.audit (number) WHERE number IS NOT NULL;
CREATE INDEX audit_unnumbered ON duly.audit (id) WHERE number IS NULL;
CREATE TABLE duly.audit_numbers (one integer PRIMARY KEY, taken bigint NOT NULL);

-- An operation may have several holds. One of format 1 takes its operation's ID as its own.
ALTER TABLE duly.holds ADD COLUMN id uuid;
ALTER TABLE duly.holds ALTER COLUMN id TYPE uuid USING operation_id;
ALTER TABLE duly.holds DROP CONSTRAINT holds_pkey, ADD PRIMARY KEY (operation_id, id);

-- Retention finds by these the tombstones of what is gone whole, and its own audit entries.
CREATE INDEX tombstones_age ON duly.tombstones (at) WHERE parts IN (7, 15);
CREATE INDEX audit_purges ON duly.audit (at) WHERE action = 'purge';

-- A schedule in code has no value. One that is in code or paused is never due.
CREATE TABLE duly.schedules (
    id text COLLATE "C" PRIMARY KEY,
    type text NOT NULL,
    due bigint NOT NULL,
    stamp text NOT NULL,
    body text NOT NULL,
    value text
);
CREATE INDEX schedules_due ON duly.schedules (type, due);

-- Format 1 gave outside services each operation's own ID. A replay that has started keeps that key,
-- and one that has not takes the key of its dead letter.
UPDATE duly.operations SET origin_id = causation_id
WHERE id = ANY(ARRAY(SELECT id FROM duly.pending WHERE attempt = 0 AND key LIKE 'replay:%'));

-- A failure has STATE:TYPE in `attention` until it has a `resolution`: its replay's ID, or 'dismissed'.
ALTER TABLE duly.endings ADD COLUMN attention text COLLATE "C", ADD COLUMN resolution text;
UPDATE duly.endings e SET (resolution, attention) = (
    SELECT k.operation_id::text, CASE WHEN k.digest IS NULL THEN e.state || ':' || o.type END
    FROM duly.operations o LEFT JOIN duly.keys k ON k.digest = 'replay:' || e.id WHERE o.id = e.id
) WHERE state <> 'completed' AND state IN ('failed', 'dead_lettered');
CREATE INDEX endings_attention ON duly.endings (attention, id) WHERE attention IS NOT NULL;

-- A handler that began before this moment stored its keys as `local`'s.
INSERT INTO duly.documents (kind, name, stamp, body, version)
SELECT 'format', '2', '', CAST(now AS text), 1 FROM duly.clock WHERE EXISTS (SELECT 1 FROM duly.operations);

-- Each format has a clock of its own, which its writes read, and which fails once it is barred.
ALTER FUNCTION duly.now RENAME TO micros;
CREATE FUNCTION duly.now_2() RETURNS bigint LANGUAGE sql AS 'SELECT duly.micros()';
-- Reading `oldest` in each call would cost a lone `defer` 6%, so raising it replaces the clock.
CREATE FUNCTION duly.bar_2() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    CREATE OR REPLACE FUNCTION duly.now_2() RETURNS bigint LANGUAGE plpgsql
    AS $barred$ BEGIN RAISE 'this store bars format 2, so upgrade Duly' USING ERRCODE = 'DU001'; END $barred$;
    RETURN NULL;
END $$;
CREATE TRIGGER bar_2 AFTER UPDATE ON duly.meta
FOR EACH ROW WHEN (NEW.oldest > 2) EXECUTE FUNCTION duly.bar_2();
CREATE VIEW duly.clock_2 AS SELECT duly.now_2() AS now;

-- Format 1 has no such check, so what it calls is replaced. Its functions read the clock first.
CREATE FUNCTION duly.now() RETURNS bigint LANGUAGE plpgsql
AS $$ BEGIN RAISE 'this store has format 2, so upgrade Duly'; END $$;
CREATE OR REPLACE VIEW duly.clock AS SELECT duly.now() AS now;
ALTER TABLE duly.documents RENAME TO documents_2;
CREATE VIEW duly.documents AS SELECT * FROM duly.documents_2 WHERE duly.now() > 0 WITH CHECK OPTION;

-- Whoever could use the store may use what is new in it.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT (aclexplode(relacl)).* FROM pg_class WHERE oid = 'duly.operations'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON duly.clock_2, duly.server, duly.inbox, duly.wakes, duly.signals, duly.tags, '
            'duly.schedules, duly.audit_numbers, '
            'duly.fair_lanes, duly.fair_nudges, duly.controls, duly.spends, duly.reservations TO %s',
            given.privilege_type,
            CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END
        );
    END LOOP;
END $$;
