-- A record's position is its transaction's ID plus an offset. A restore or a failover can rewind
-- those IDs, so each run of a server over each copy of the schema is an era, with an offset of its
-- own: the clock in nanoseconds when it began. That is above every earlier position, also those of
-- records that were lost, of which only a reader's cursor still knows.
--
-- Those that write run with their owner's rights, so that the app's role needs no further grant.

-- name: grant
GRANT SELECT ON SEQUENCE duly.era_mark, duly.era_offset TO PUBLIC;

-- name: mark
-- Tells this era from every other.
CREATE OR REPLACE FUNCTION duly.mark() RETURNS bigint LANGUAGE sql STABLE AS $$
SELECT (date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint
       + 'duly.era_mark'::regclass::oid::bigint
$$;

-- name: begin_era
-- The first writer may be inside a user's transaction, which may stay open or roll back. So the
-- offset and its mark are sequences, which everyone sees at once, and the lock ends with its block.
CREATE OR REPLACE FUNCTION duly.begin_era() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('duly.era_mark'::regclass::oid::int, 0);
    IF pg_sequence_last_value('duly.era_mark') IS DISTINCT FROM duly.mark() THEN
        -- The second term counts where this server's clock is behind the last one's.
        PERFORM setval('duly.era_offset', greatest(
            (extract(epoch FROM clock_timestamp()) * 1000000000)::bigint,
            100000000 + greatest(
                pg_sequence_last_value('duly.era_offset'),
                (SELECT position FROM duly.journal ORDER BY position DESC LIMIT 1)
            )
        ));
        PERFORM setval('duly.era_mark', duly.mark());
    END IF;
    RAISE SQLSTATE 'DU100';
EXCEPTION WHEN SQLSTATE 'DU100' THEN
END $$;

-- name: era
-- Returns the offset, and begins a new era if one is due. A standby has its primary's.
CREATE OR REPLACE FUNCTION duly.era() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF pg_sequence_last_value('duly.era_mark') IS DISTINCT FROM duly.mark() AND NOT pg_is_in_recovery() THEN
        IF current_setting('transaction_read_only')::boolean THEN
            RETURN NULL;
        END IF;
        PERFORM duly.begin_era();
    END IF;
    RETURN pg_sequence_last_value('duly.era_offset');
END $$;

-- name: here
-- The position of what this transaction records. Calling `era` each time would cost a lone `defer` 5%.
CREATE OR REPLACE FUNCTION duly.here() RETURNS bigint LANGUAGE sql
AS $$
SELECT pg_current_xact_id()::text::bigint + CASE pg_sequence_last_value('duly.era_mark')
    WHEN duly.mark() THEN pg_sequence_last_value('duly.era_offset') ELSE duly.era() END
$$;

-- name: survey
-- Finds out, once for each era, whether more than a restart began it. No position depends on this.
CREATE OR REPLACE FUNCTION duly.survey() RETURNS TABLE (
    era bigint, cause text, resumed bigint, kept bigint, kept_at bigint, age double precision
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    present bigint := duly.era();
    known duly.server;
    its_cluster bigint;
    its_timeline text;
    its_copy bigint;
    found_cause text;
BEGIN
    SELECT * INTO known FROM duly.server;
    IF known.era <> present AND NOT current_setting('transaction_read_only')::boolean THEN
        -- It can be found out again, so a reader need not wait for a replica that is away.
        PERFORM set_config('synchronous_commit', 'local', true);
        BEGIN
            its_cluster := (pg_control_system()).system_identifier;
        EXCEPTION WHEN OTHERS THEN  -- a host may withhold either
        END;
        BEGIN
            its_timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
        EXCEPTION WHEN OTHERS THEN
        END;
        -- Clusters made from one image share an identifier. But a restore writes this row anew, in
        -- another transaction, and most often in a table with another OID.
        SELECT s.tableoid::bigint + s.xmin::text::bigint INTO its_copy FROM duly.server s;
        found_cause := CASE WHEN known.cluster <> its_cluster OR known.copy <> its_copy THEN 'restore'
                            WHEN known.timeline <> its_timeline THEN 'failover' END;
        UPDATE duly.server s
        SET era = present, cluster = its_cluster, timeline = its_timeline,
            copy = s.tableoid::bigint + pg_current_xact_id()::xid::text::bigint
        WHERE s.era <> present;
        IF FOUND AND found_cause IS NOT NULL THEN
            UPDATE duly.server s
            SET cause = found_cause, resumed = present, noticed_at = clock_timestamp(),
                (kept, kept_at) = (
                    SELECT coalesce(max(position), 0), max(at) FROM (
                        SELECT position, at FROM duly.journal WHERE position < present
                        ORDER BY position DESC LIMIT 1000
                    ) latest
                )
            WHERE s.era = present;
        END IF;
    END IF;
    RETURN QUERY
    SELECT s.era, s.cause, s.resumed, s.kept, s.kept_at,
           extract(epoch FROM clock_timestamp() - s.noticed_at)::double precision
    FROM duly.server s;
END $$;

-- name: await_replicas
-- A commit whose wait for a synchronous replica was cut short is visible, though the replica may
-- lack it. So a call that answers "stored already" has to wait in turn, which takes a write.
CREATE OR REPLACE FUNCTION duly.await_replicas() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('synchronous_standby_names') <> '' THEN
        PERFORM setval('duly.era_offset', duly.era());
    END IF;
END $$;
