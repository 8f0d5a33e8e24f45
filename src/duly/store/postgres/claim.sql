-- Claiming and renewing leases. The notes at the head of functions.sql hold here too.

-- name: promote
CREATE OR REPLACE FUNCTION duly.promote() RETURNS void LANGUAGE plpgsql USING INDEXES AS $$
DECLARE
    lanes text[];
    fair uuid[];
BEGIN
    PERFORM pg_advisory_xact_lock('duly.nudges'::regclass::oid::int, 0);
    WITH taken AS (
        DELETE FROM duly.nudges WHERE ctid = ANY(ARRAY(SELECT ctid FROM duly.nudges LIMIT 100000))
        RETURNING lane
    )
    SELECT array_agg(DISTINCT lane) INTO lanes FROM taken WHERE left(lane, 1) <> '~';
    WITH promoted AS (
        UPDATE duly.pending SET parked = false
        WHERE id = ANY(ARRAY(
            SELECT (SELECT p.id FROM duly.pending p WHERE p.lane = name AND p.parked ORDER BY p.turn LIMIT 1)
            FROM unnest(lanes) name
            WHERE NOT EXISTS (SELECT FROM duly.pending p WHERE p.lane = name AND NOT p.parked OFFSET 0)
        ))
        RETURNING id, fair_lane
    )
    SELECT array_agg(id) INTO fair FROM promoted WHERE fair_lane IS NOT NULL;
    IF fair IS NOT NULL THEN
        PERFORM duly.line_up(fair);
    END IF;
END $$;

-- name: firsts
-- The first operation of each type at each rank, due or not. `n` is its type's place in `types`.
-- Each look-up skips to the next rank that has any, so a type with nothing waiting takes just one.
CREATE OR REPLACE FUNCTION duly.firsts(types text[])
RETURNS TABLE (n integer, rank smallint, due bigint, id uuid) LANGUAGE sql STABLE AS $$
WITH RECURSIVE found (n, rank, due, id) AS (
    SELECT n, -1::smallint, NULL::bigint, NULL::uuid FROM generate_series(1, cardinality(types)) n
    UNION ALL
    SELECT found.n, next.* FROM found, LATERAL (
        SELECT p.rank, p.due, p.id FROM duly.pending p
        WHERE p.type = types[found.n] AND p.rank > found.rank
          AND p.state <> 'running' AND NOT p.parked AND p.fair_lane IS NULL
        ORDER BY p.rank, p.due LIMIT 1
    ) next
)
SELECT * FROM found WHERE rank >= 0
$$;

-- name: claim
-- If something is left, a last row with no ID says why: `late` is how long it is held back for, `lost`
-- that the bytes ran out, and `error` and `type` a key that the worker lacks.
CREATE OR REPLACE FUNCTION duly.claim(
    room integer, lease bigint, note text, last_try boolean, bytes_left bigint, keys text[], skipped uuid[],
    types text[], most_running integer[], bursts integer[], spacings bigint[], queues text[],
    key_running integer[], key_bursts integer[], key_spacings bigint[], shared_gates text[]
) RETURNS TABLE (
    id text, type text, priority smallint, fence integer, sequence integer, attempt integer,
    failures integer, losses smallint, inline boolean, lost boolean, late bigint, owner text, roles text,
    correlation_id text, causation_id text, value text, value_view text, trace text,
    origin_id text, error text, options text, expired boolean, saved boolean
) LANGUAGE plpgsql USING INDEXES SET lock_timeout = '2s' AS $$
#variable_conflict use_column
DECLARE
    clock bigint := duly.now();
    here bigint;
    places tid[];
    seized tid[] := '{}';  -- lapsed leases, and what has expired
    stale tid[];
    heads refcursor;
    head record;
    gates record;
    line record;
    wanted integer;
    paid integer;
    started jsonb := '{}';
    held_until bigint;
    any_lane boolean;
    any_control boolean;
    any_lapsed boolean;
    nudged boolean;
    woken boolean;
    gated boolean;
    more boolean;
    offered integer;
    large bigint;
    first_expiry bigint;
    cut boolean := false;
    encrypted boolean;
    lacked_key text;
    lacked_type text;
BEGIN
    SELECT EXISTS (SELECT FROM duly.nudges), EXISTS (SELECT FROM duly.wakes),
           EXISTS (SELECT FROM duly.controls WHERE lane_type = ''),
           EXISTS (SELECT FROM duly.fair_lanes l WHERE l.type = ANY(types))
           OR EXISTS (SELECT FROM duly.fair_nudges n WHERE n.type = ANY(types)),
           EXISTS (SELECT FROM duly.pending WHERE state = 'running' AND due <= clock),
           EXISTS (SELECT FROM duly.meta m WHERE m.encrypted), SYNC_COMMIT
    INTO nudged, woken, any_control, any_lane, any_lapsed, encrypted;
    IF encrypted AND keys IS NULL THEN
        error := '';
        type := '';
        RETURN NEXT;
        RETURN;
    END IF;
    IF nudged THEN
        PERFORM duly.promote();
    END IF;
    IF woken THEN
        PERFORM duly.wake_noted();
    END IF;
    IF nudged OR woken THEN
        clock := duly.now();
        any_lane := true;
    END IF;
    IF any_lane AND duly.take_nudges(types, clock) THEN
        held_until := clock + LOCKED_MICROS;
    END IF;

    IF any_lapsed THEN
        SELECT coalesce(array_agg(ctid), '{}'), sum(bytes) INTO seized, large FROM (
            SELECT ctid, bytes FROM duly.pending it
            WHERE state = 'running' AND due <= clock AND type = ANY(types) AND IT_IS_READABLE
            ORDER BY due LIMIT room FOR UPDATE SKIP LOCKED
        ) lapsed;
        IF large > 0 THEN
            offered := cardinality(seized);
            seized := duly.fit(seized, bytes_left);
            cut := cardinality(seized) < offered;
            bytes_left := bytes_left - (SELECT coalesce(sum(bytes), 0) FROM duly.pending WHERE ctid = ANY(seized));
        END IF;
        room := room - cardinality(seized);
    END IF;

    -- The types and ranks that have work due, in the order of their turns. Merely starting the
    -- query with lanes would be a fifth of an empty claim.
    IF NOT any_lane THEN
        OPEN heads FOR
        SELECT n, types[n] AS type, rank, false AS fair, id, NULL COLLATE "C" AS lane
        FROM duly.firsts(types) WHERE due <= clock ORDER BY rank DESC, due;
    ELSE
        OPEN heads FOR
        SELECT n, types[n] AS type, rank, turn IS NOT NULL AS fair, id, lane FROM (
            SELECT n, rank, due, id, NULL::bigint AS turn, NULL AS lane FROM duly.firsts(types) WHERE due <= clock
            UNION ALL
            SELECT n, l.rank, coalesce((
                SELECT p.due FROM duly.pending p
                WHERE p.fair_lane = l.lane AND p.rank = l.rank AND p.state <> 'running' AND NOT p.parked
                ORDER BY p.due LIMIT 1
            ), l.due), NULL, l.due, l.lane
            FROM generate_series(1, cardinality(types)) n, generate_series(0, 4) r (rank), LATERAL (
                SELECT * FROM duly.fair_lanes l WHERE l.type = types[n] AND l.rank = r.rank AND l.due <= clock
                ORDER BY l.due LIMIT 1
            ) l
        ) oldest
        ORDER BY rank DESC,
                 CASE WHEN turn IS NULL THEN due
                      ELSE min(due) FILTER (WHERE turn IS NOT NULL) OVER (PARTITION BY rank) END,
                 turn;
    END IF;
    LOOP
        FETCH heads INTO head;
        EXIT WHEN NOT FOUND;
        gated := any_control OR coalesce(most_running[head.n], bursts[head.n]) IS NOT NULL
                 OR shared_gates[head.n] IS NOT NULL;
        IF keys IS NOT NULL AND lacked_key IS NULL THEN
            SELECT LACKED_KEY, head.type INTO lacked_key, lacked_type FROM (SELECT coalesce(head.id, (
                SELECT p.id FROM duly.pending p
                WHERE p.fair_lane = head.lane AND p.rank = head.rank AND p.state <> 'running' AND NOT p.parked
                ORDER BY p.due LIMIT 1
            )) AS id) it;
        END IF;
        more := true;
        FOR pass IN 1..PASSES LOOP
            wanted := CASE WHEN head.rank = 4 THEN least(room, last_try::int) ELSE room END;
            EXIT WHEN wanted <= 0 OR NOT more;
            IF gated THEN
                gates := duly.pass_gates(
                    jsonb_build_array(
                        jsonb_build_object('scope', head.type, 'types', ARRAY[head.type],
                                           'running', most_running[head.n], 'burst', bursts[head.n],
                                           'spacing', spacings[head.n]),
                        jsonb_build_object('scope', 'queue ' || queues[head.n])
                    ) || coalesce(shared_gates[head.n], '[]')::jsonb,
                    started, clock, wanted, held_until
                );
                wanted := gates.wanted;
                held_until := gates.held_until;
                EXIT WHEN wanted = 0;
            END IF;

            IF NOT head.fair THEN
                SELECT coalesce(array_agg(ctid), '{}'), sum(bytes), min(expires)
                INTO places, large, first_expiry FROM (
                    SELECT ctid, bytes, expires FROM duly.pending it
                    WHERE type = head.type AND rank = head.rank AND due <= clock
                      AND state <> 'running' AND NOT parked AND fair_lane IS NULL AND IT_IS_READABLE
                    ORDER BY due LIMIT wanted FOR UPDATE SKIP LOCKED
                ) firsts;
            ELSE
                IF NOT duly.try_lock(head.type) THEN
                    held_until := least(held_until, clock + LOCKED_MICROS);
                    EXIT;
                END IF;
                line := duly.offer(
                    head.type, head.rank, wanted, key_running[head.n], key_bursts[head.n], key_spacings[head.n],
                    clock, keys, skipped
                );
                EXIT WHEN line.lanes IS NULL;
                places := coalesce(line.candidates[:wanted], '{}');
                SELECT sum(bytes), min(expires) INTO large, first_expiry FROM duly.pending WHERE ctid = ANY(places);
            END IF;
            offered := cardinality(places);
            IF large > 0 THEN
                places := duly.fit(places, bytes_left);
                cut := cut OR cardinality(places) < offered;
            END IF;
            paid := cardinality(places);
            IF gated THEN
                IF gates.budget_scope IS NOT NULL THEN
                    SELECT * INTO held_until, paid FROM duly.afford(
                        gates.budget_scope, gates.funds, gates.empty, gates.refill_at, places, clock, held_until
                    );
                END IF;
            END IF;
            more := head.fair AND paid = offered;
            IF head.fair THEN
                more := more AND (paid > 0 OR cardinality(line.lanes) = wanted);
                IF more AND pass = PASSES THEN  -- the lanes further on have not been looked at
                    held_until := least(held_until, clock + RECHECK_MICROS / 1000);
                END IF;
                PERFORM duly.move_lanes(head.rank, line.owners, paid, line.spots, line.lanes, line.opens,
                                        line.spacings, line.places, clock);
            END IF;
            CONTINUE WHEN paid = 0;
            room := room - paid;
            places := places[:paid];
            IF large > 0 THEN
                bytes_left := bytes_left - (SELECT coalesce(sum(bytes), 0) FROM duly.pending WHERE ctid = ANY(places));
            END IF;
            IF first_expiry <= clock THEN
                stale := ARRAY(SELECT ctid FROM duly.pending WHERE ctid = ANY(places) AND expires <= clock);
                -- Out of the way of the next pass. The end of this function takes them.
                WITH moved AS (
                    UPDATE duly.pending SET due = clock + lease WHERE ctid = ANY(stale) RETURNING ctid
                )
                SELECT seized || array_agg(ctid) INTO seized FROM moved;
                places := ARRAY(SELECT unnest(places) EXCEPT SELECT unnest(stale));
                CONTINUE WHEN cardinality(places) = 0;
            END IF;
            clock := duly.now();  -- so that no start is dated before the ending that made room for it
            here := duly.here();
            IF gated THEN
                SELECT * INTO started, held_until FROM duly.charge(gates.counted, places, clock, started, held_until);
            END IF;

            RETURN QUERY
            WITH started AS (
                UPDATE duly.pending p
                SET state = 'running', due = clock + lease, fence = p.fence + 1, sequence = p.sequence + 1,
                    attempt = p.attempt + (p.state <> 'waiting')::int, position = greatest(p.position, here)
                FROM duly.pending was WHERE was.ctid = ANY(places) AND p.ctid = was.ctid
                RETURNING p.id, p.position, was.due, p.fence, p.sequence, p.attempt, p.failures, p.losses,
                          p.saved IS NOT NULL AS has_saved, was.state = 'waiting' AS resumed
            ), records AS (
                INSERT INTO duly.journal (operation_id, position, at, due, sequence, attempt, event, data)
                SELECT id, position, clock, due, sequence, attempt,
                       CASE WHEN resumed THEN 'operation.resumed' ELSE 'run' END, note
                FROM started
            )
            SELECT p.id::text, head.type, o.priority, p.fence, p.sequence, p.attempt,
                   p.failures, p.losses, o.inline, false, clock - p.due,
                   o.owner, o.roles, o.correlation_id::text,
                   o.causation_id::text, o.value, o.value_view, o.trace, o.origin_id::text, NULL::text,
                   o.options, false, p.has_saved
            FROM started p, LATERAL (SELECT * FROM duly.operations WHERE id = p.id OFFSET 0) o;

            last_try := last_try AND head.rank <> 4;
        END LOOP;
    END LOOP;
    CLOSE heads;

    IF cardinality(seized) > 0 THEN
        PERFORM duly.line_up(ARRAY(SELECT p.id FROM duly.pending p WHERE ctid = ANY(seized)));
        RETURN QUERY
        WITH held AS (
            UPDATE duly.pending SET fence = fence + 1, due = clock + lease
            WHERE ctid = ANY(seized) RETURNING *, state = 'running' AS lapsed
        )
        SELECT p.id::text, p.type COLLATE "default", o.priority, p.fence, p.sequence, p.attempt,
               p.failures, p.losses, o.inline, p.lapsed, 0::bigint, o.owner, o.roles,
               o.correlation_id::text, o.causation_id::text, o.value, o.value_view, o.trace,
               o.origin_id::text, CASE WHEN p.lapsed THEN p.error END, o.options, NOT p.lapsed, false
        FROM held p, LATERAL (SELECT * FROM duly.operations WHERE id = p.id OFFSET 0) o;
    END IF;
    IF any_lane THEN
        SELECT least(held_until, min(first.due) FILTER (WHERE first.due > clock)) INTO held_until
        FROM unnest(types) name, generate_series(0, 4) r (rank), LATERAL (
            SELECT due FROM duly.fair_lanes l WHERE l.type = name AND l.rank = r.rank ORDER BY due LIMIT 1
        ) first;
    END IF;
    IF held_until < NEVER_MICROS OR cut OR lacked_key IS NOT NULL THEN
        late := CASE WHEN held_until < NEVER_MICROS THEN greatest(held_until - clock, 0) END;
        lost := cut;
        error := lacked_key;
        type := lacked_type;
        RETURN NEXT;
    END IF;
END $$;

-- name: renew
-- A row that someone has locked is being settled, so it is neither waited for nor reported lost.
CREATE OR REPLACE FUNCTION duly.renew(lease bigint, ids uuid[], fences integer[])
RETURNS SETOF bigint LANGUAGE plpgsql USING INDEXES AS $$
DECLARE
    clock bigint := duly.now();
BEGIN
    PERFORM SYNC_COMMIT;
    UPDATE duly.pending SET due = clock + lease
    WHERE id = ANY(ARRAY(
        SELECT p.id FROM unnest(ids, fences) a (id, fence),
        LATERAL (SELECT id, state FROM duly.pending WHERE id = a.id AND fence = a.fence
                 FOR UPDATE SKIP LOCKED) p
        WHERE p.state = 'running'
    ));
    RETURN QUERY
    SELECT a.n - 1 FROM unnest(ids, fences) WITH ORDINALITY a (id, fence, n)
    WHERE a.fence IS DISTINCT FROM (SELECT p.fence FROM duly.pending p WHERE p.id = a.id);
END $$;
