-- The hot paths, installed after the last migration. As functions they take one round trip from any
-- driver, and keep their plans behind a pooler. A batch arrives as one array for each column, or
-- NULL where the whole column is. `patience` bounds a shared batch's wait for a lock.
-- Each name gets the format as a suffix, so that two releases have their own.
--
-- The queue swings between empty and huge faster than statistics follow. USING INDEXES stands for
-- the planner settings that leave only index scans and nested loops, whatever the statistics say.
-- Those still allow a whole index to be read for a join, so rows are looked up one by one
-- (LATERAL ... OFFSET 0), locked, and then written by their ctid.
--
-- SYNC_COMMIT stands for the expression of that name in schema.py. Its effect outlasts the function,
-- so it also covers a transaction of the user's in which Duly admits or settles.
-- The events 'new', 'run' and 'ok' are short names; see SHORT_NAMES in store/feed.py.

-- name: admit
CREATE OR REPLACE FUNCTION duly.admit(
    patience text, ids uuid[], types text[], queues text[], priorities integer[], owners text[],
    role_lists text[], texts text[], views text[], delays bigint[], ats bigint[],
    correlations uuid[], causations uuid[], inlines boolean[], lanes text[], names text[],
    digests text[], fingerprints text[], ttls bigint[], traces text[], origins uuid[],
    option_lists text[], lifetimes bigint[], expiries bigint[], fair_lanes text[], costs bigint[],
    term_lists text[], withheld uuid[] DEFAULT NULL
) RETURNS TABLE (place bigint, verdict text, holder text) LANGUAGE plpgsql USING INDEXES AS $$
DECLARE
    clock bigint := duly.now();
    here bigint := duly.here();
    -- Those whose settlement was not applied, and those that an earlier call stored, whose reply was lost.
    stored uuid[] := withheld || ARRAY(SELECT id FROM duly.operations WHERE id = ANY(ids));
    refused bigint;
BEGIN
    PERFORM SYNC_COMMIT;
    IF patience IS NOT NULL THEN
        PERFORM set_config('lock_timeout', patience, true);
    END IF;
    IF digests IS NOT NULL THEN
        -- The record of an expired key that is used again stays, under another name, if it is held.
        UPDATE duly.keys k SET digest = 'held:' || k.operation_id
        WHERE k.digest = ANY(digests) AND k.expires_at + 0 <= clock
          AND (SELECT 1 FROM duly.holds h WHERE h.operation_id = k.operation_id LIMIT 1) IS NOT NULL;
        DELETE FROM duly.keys WHERE digest = ANY(digests) AND expires_at <= clock;
        INSERT INTO duly.keys (digest, fingerprint, operation_id, ttl)
        SELECT a.digest, a.fingerprint, a.id, a.ttl
        FROM unnest(ids, digests, fingerprints, ttls) WITH ORDINALITY a (id, digest, fingerprint, ttl, n)
        WHERE a.digest IS NOT NULL AND a.id <> ALL(stored)
        ORDER BY a.digest COLLATE "C", a.n
        ON CONFLICT DO NOTHING;
    END IF;
    IF lanes IS NOT NULL THEN
        INSERT INTO duly.nudges SELECT DISTINCT lane FROM unnest(lanes) lane WHERE lane IS NOT NULL;
    END IF;

    WITH allowed AS MATERIALIZED (
        SELECT a.*, coalesce(clock + a.expires_in, a.expires_at) AS expires,
               greatest(least(coalesce(a.at, clock + a.delay), clock + a.expires_in, a.expires_at), clock) AS due
        FROM unnest(ids, types, queues, priorities, owners, role_lists, texts, views, delays, ats,
                    correlations, causations, inlines, lanes, names, digests, traces, origins,
                    option_lists, lifetimes, expiries, fair_lanes, costs)
             a (id, type, queue, priority, owner, roles, value, value_view, delay, at,
                correlation_id, causation_id, inline, lane, reference, digest, trace, origin_id,
                options, expires_in, expires_at, fair_lane, cost)
        WHERE a.id <> ALL(stored)
          AND (a.digest IS NULL
               OR a.id = (SELECT k.operation_id FROM duly.keys k WHERE k.digest = a.digest))
    ), queued AS (
        INSERT INTO duly.pending (id, due, position, fence, sequence, attempt, rank, parked, state,
                                  type, lane, turn, reference, key, expires, fair_lane, cost, bytes)
        SELECT id, due, here, inline::int, 1 + inline::int, inline::int, priority, lane IS NOT NULL,
               CASE WHEN inline THEN 'running' ELSE 'accepted' END, type, lane,
               CASE WHEN lane IS NOT NULL THEN nextval('duly.turns') END, reference, digest, expires,
               fair_lane, cost, LARGE_SIZE
        FROM allowed
        ON CONFLICT (reference) WHERE reference IS NOT NULL DO NOTHING
        RETURNING id, reference
    ), new AS MATERIALIZED (
        SELECT * FROM allowed
        WHERE reference IS NULL OR id IN (SELECT id FROM queued WHERE reference IS NOT NULL)
    ), operations AS (
        INSERT INTO duly.operations (id, created_at, priority, inline, type, queue, owner, roles,
                                     correlation_id, causation_id, lane, trace, value_view, value,
                                     origin_id, options)
        SELECT id, clock, priority, inline, type, queue, owner, roles,
               correlation_id, causation_id, lane, trace, value_view, value, origin_id, options
        FROM new
    ), records AS (
        INSERT INTO duly.journal (operation_id, position, at, due, sequence, attempt, event)
        SELECT id, here, clock, CASE WHEN NOT inline THEN due END, 1, NULL, 'new'
        FROM new
        UNION ALL
        SELECT id, here, clock, NULL, 2, 1, 'run' FROM new WHERE inline
    )
    SELECT cardinality(ids) - cardinality(stored) - count(*) INTO refused FROM new;
    IF term_lists IS NOT NULL THEN
        INSERT INTO duly.tags (id, term)
        SELECT a.id, unnest(string_to_array(a.terms, ' ')) FROM unnest(ids, term_lists) a (id, terms)
        WHERE a.terms IS NOT NULL AND a.id <> ALL(stored)
          AND (refused = 0 OR EXISTS (SELECT FROM duly.operations o WHERE o.id = a.id OFFSET 0));
    END IF;
    IF origins IS NOT NULL THEN  -- a replay resolves the failure that caused it
        UPDATE duly.endings e SET attention = NULL, resolution = (
            SELECT a.id FROM unnest(ids, causations, origins) a (id, cause, origin)
            WHERE a.cause = e.id AND a.origin IS NOT NULL LIMIT 1
        )
        WHERE e.id = ANY(ARRAY(
            SELECT (SELECT causation_id FROM duly.operations o WHERE o.id = a.id AND origin_id IS NOT NULL)
            FROM unnest(ids) a (id)
        )) AND e.state || '' IN ('failed', 'dead_lettered') AND coalesce(e.resolution, 'dismissed') = 'dismissed';
    END IF;
    IF fair_lanes IS NOT NULL THEN
        PERFORM duly.line_up(ids);
    END IF;

    IF refused > 0 OR cardinality(stored) > 0 THEN
        PERFORM duly.await_replicas();
    END IF;
    IF refused > 0 THEN
        -- A key does not outlive the refusal of its own admission over a reference.
        DELETE FROM duly.keys k
        WHERE k.digest = ANY(digests) AND k.operation_id = ANY(ids)
          AND NOT EXISTS (SELECT FROM duly.operations o WHERE o.id = k.operation_id OFFSET 0);
        FOR place, verdict, holder IN
            SELECT a.n - 1,
                   CASE WHEN k.digest IS NULL THEN 'duplicate'
                        WHEN k.fingerprint = a.fingerprint THEN 'replayed' ELSE 'conflict' END,
                   coalesce(k.operation_id, p.id)::text
            FROM unnest(ids, digests, fingerprints, names) WITH ORDINALITY
                 a (id, digest, fingerprint, reference, n)
            LEFT JOIN LATERAL (SELECT * FROM duly.keys WHERE digest = a.digest OFFSET 0) k ON true
            LEFT JOIN LATERAL (SELECT id FROM duly.pending WHERE reference = a.reference OFFSET 0) p ON true
            WHERE NOT EXISTS (SELECT FROM duly.operations o WHERE o.id = a.id OFFSET 0)
        LOOP
            IF holder IS NULL THEN
                RAISE serialization_failure USING MESSAGE = 'what stood in the way has just gone';
            END IF;
            RETURN NEXT;
        END LOOP;
    END IF;
END $$;

-- name: settle
-- Returns the settlements that this call did not apply, and whether an earlier call had.
CREATE OR REPLACE FUNCTION duly.settle(
    patience text, readers integer[], read_names text[], read_ats bigint[], read_ids uuid[],
    terminals boolean[], ids uuid[], fences integer[], sequences integer[],
    attempts integer[], states text[], events text[], outcomes text[], views text[], notes text[],
    errors text[], causes text[], cause_notes text[], delays bigint[], ats bigint[],
    ranks integer[], failure_counts integer[], loss_counts integer[], answers text[],
    parents uuid[], end_counts integer[], name_lists text[]
) RETURNS TABLE (place bigint, repeated boolean) LANGUAGE plpgsql USING INDEXES AS $$
DECLARE
    clock bigint := duly.now();
    here bigint := duly.here();
    places tid[];
    applied bigint[];
    workflows uuid[];
    arrived bigint[];
BEGIN
    PERFORM SYNC_COMMIT;
    IF patience IS NOT NULL THEN
        PERFORM set_config('lock_timeout', patience, true);
    END IF;
    SELECT array_agg(p.ctid ORDER BY a.n), coalesce(array_agg(a.n) FILTER (WHERE p.ctid IS NOT NULL), '{}')
    INTO places, applied
    FROM (
        SELECT *, row_number() OVER (PARTITION BY id, fence ORDER BY n) = 1 AS first
        FROM unnest(ids, fences) WITH ORDINALITY a (id, fence, n) ORDER BY id
    ) a
    LEFT JOIN LATERAL (
        SELECT ctid FROM duly.pending WHERE id = a.id AND fence = a.fence AND a.first FOR UPDATE
    ) p ON true;

    WITH batch AS NOT MATERIALIZED (
        SELECT a.*, a.sequence + 1 + (a.cause IS NOT NULL)::int AS last
        FROM unnest(places, terminals, ids, sequences, attempts, states, events, outcomes, views,
                    notes, errors, causes, cause_notes, delays, ats, ranks, failure_counts, loss_counts,
                    answers, end_counts, name_lists)
             a (place, terminal, id, sequence, attempt, state, event, outcome, outcome_view, data,
                error, cause, cause_data, delay, at, rank, failures, losses, answer, ends, listens)
    ), ended AS (
        DELETE FROM duly.pending p USING batch b WHERE b.terminal AND p.ctid = b.place
        RETURNING b.*, greatest(p.position, here) AS position, p.attempt AS made, p.lane, p.key,
                  p.type, p.fair_lane
    ), moved AS (
        UPDATE duly.pending p
        SET state = b.state, fence = p.fence + 1, sequence = b.last, rank = b.rank,
            failures = b.failures, losses = b.losses, error = b.error,
            position = greatest(p.position, here),
            due = least(greatest(coalesce(b.at, clock + b.delay), clock),
                        CASE WHEN b.state NOT IN ('running', 'waiting') THEN p.expires END),
            expires = CASE WHEN b.state <> 'waiting' THEN p.expires END,
            cost = CASE WHEN b.state <> 'waiting' THEN p.cost END, ends = b.ends, listens = b.listens
        FROM batch b WHERE false = ANY(terminals) AND NOT b.terminal AND p.ctid = b.place
        RETURNING b.*, p.position, p.due, p.type, p.fair_lane
    ), done AS (
        SELECT id, position, NULL::bigint AS due, last, attempt, event, data, cause, cause_data
        FROM ended
        UNION ALL
        SELECT id, position, due, last, attempt, event, data, cause, cause_data FROM moved
    ), records AS (
        INSERT INTO duly.journal (operation_id, position, at, due, sequence, attempt, event, data)
        SELECT id, position, clock, NULL, last - 1, attempt, cause, cause_data
        FROM done WHERE cause IS NOT NULL
        UNION ALL
        SELECT id, position, clock, due, last, attempt, event, data FROM done
    ), endings AS (
        INSERT INTO duly.endings (id, ended_at, attempt, state, error, outcome_view, outcome, purged, attention)
        SELECT id, clock, made, state, error, outcome_view, outcome, 8 * (state = 'dead_lettered')::int,
               CASE WHEN state IN ('failed', 'dead_lettered') THEN (
                   SELECT ended.state || ':' || o.type FROM duly.operations o
                   WHERE o.id = ended.id AND strpos(coalesce(o.options, ''), '"step":"run"') = 0
               ) END
        FROM ended
    ), nudges AS (
        INSERT INTO duly.nudges SELECT DISTINCT lane FROM ended WHERE lane IS NOT NULL
    ), fair_nudges AS (
        INSERT INTO duly.fair_nudges (type, lanes, ranks, dues)
        SELECT type, array_agg(fair_lane), array_agg(rank), array_agg(due)
        FROM moved WHERE fair_lane IS NOT NULL AND state <> 'running' GROUP BY type
        UNION ALL
        SELECT type, array_agg(fair_lane), NULL, NULL
        FROM (SELECT type, fair_lane FROM ended UNION ALL SELECT type, fair_lane FROM moved) freed
        WHERE fair_lane IS NOT NULL GROUP BY type
    )
    UPDATE duly.keys
    SET expires_at = clock + ttl,
        answer = CASE WHEN answers IS NOT NULL THEN (SELECT answer FROM ended WHERE key = digest) END
    WHERE digest = ANY(ARRAY(SELECT key FROM ended WHERE key IS NOT NULL));

    IF readers IS NOT NULL THEN
        DELETE FROM duly.inbox WHERE ctid = ANY(ARRAY(
            SELECT (SELECT ctid FROM duly.inbox i
                    WHERE (i.operation_id, i.name, i.at, i.id) = (ids[r.reader], r.name, r.at, r.id))
            FROM unnest(readers, read_names, read_ats, read_ids) r (reader, name, at, id)
            WHERE (r.reader IN (SELECT unnest(applied))) IS TRUE
        ));
    END IF;
    IF 'waiting' = ANY(states) THEN
        -- Their rows are locked, so this sees each entry whose writer found them still running.
        SELECT array_agg(a.id), array_agg(unread.count) INTO workflows, arrived
        FROM unnest(ids, places, states, name_lists) a (id, place, state, listens),
             LATERAL (SELECT count(*) FROM duly.inbox WHERE operation_id = a.id AND name = '') unread
        WHERE a.place IS NOT NULL AND a.state = 'waiting' AND (unread.count > 0 OR a.listens IS NOT NULL);
        IF workflows IS NOT NULL THEN
            PERFORM duly.wake(workflows, arrived, clock);
        END IF;
    END IF;
    IF parents IS NOT NULL THEN
        WITH posted AS (
            INSERT INTO duly.inbox (operation_id, name, at, id)
            SELECT a.parent, '', clock, a.id FROM unnest(ids, places, parents) a (id, place, parent)
            WHERE a.place IS NOT NULL AND EXISTS (SELECT FROM duly.pending WHERE id = a.parent OFFSET 0)
            RETURNING operation_id
        )
        SELECT array_agg(operation_id), array_agg(count) INTO workflows, arrived
        FROM (SELECT operation_id, count(*) FROM posted GROUP BY 1) counted;
        IF patience IS NULL THEN  -- the transaction is a user's
            INSERT INTO duly.wakes SELECT * FROM unnest(workflows, arrived);
        ELSE
            PERFORM duly.wake(workflows, arrived, clock);
        END IF;
    END IF;

    IF cardinality(applied) < cardinality(ids) THEN
        PERFORM duly.await_replicas();
        RETURN QUERY
        SELECT a.n - 1, 1 + (a.cause IS NOT NULL)::int = (
            SELECT count(*) FROM duly.journal j
            WHERE j.operation_id = a.id AND j.sequence IN (a.sequence + 1, a.sequence + 2)
              AND j.attempt IS NOT DISTINCT FROM a.attempt
              AND CASE j.sequence - (a.cause IS NOT NULL)::int - a.sequence
                      WHEN 0 THEN j.event = a.cause AND j.data IS NOT DISTINCT FROM a.cause_data
                      WHEN 1 THEN j.event = a.event AND j.data IS NOT DISTINCT FROM a.data
                  END
        )
        FROM unnest(ids, sequences, attempts, events, notes, causes, cause_notes) WITH ORDINALITY
             a (id, sequence, attempt, event, data, cause, cause_data, n)
        WHERE a.n <> ALL(applied);
    END IF;
END $$;

-- name: upcoming
-- The first row holds the clock alone.
CREATE OR REPLACE FUNCTION duly.upcoming(types text[], horizon bigint, most integer)
RETURNS TABLE (operation_id text, due_at bigint, its_type text) LANGUAGE plpgsql USING INDEXES AS $$
DECLARE
    clock bigint := duly.now();
BEGIN
    due_at := clock;
    RETURN NEXT;
    RETURN QUERY
    SELECT soon.id::text, soon.due, types[first.n]
    FROM duly.firsts(types) first,
         LATERAL (
             SELECT p.id, p.due FROM duly.pending p
             WHERE p.type = types[first.n] AND p.rank = first.rank AND p.due > clock AND p.due <= clock + horizon
               AND p.state <> 'running' AND NOT p.parked AND p.fair_lane IS NULL
             ORDER BY p.due LIMIT most
         ) soon
    ORDER BY soon.due, soon.id LIMIT most;
END $$;
