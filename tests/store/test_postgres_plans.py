"""No call reads more of a large table than it needs, whatever the planner believes about it."""

import pytest

from duly.model.ids import new_id
from duly.model.states import State
from duly.store import open_store
from duly.store.audit_log import AuditEntry
from duly.store.failures import FailureKind
from duly.store.port import Key, Query, Served
from tests.store.driver import HOUR, admission, admit, claim, ids, settle, settlement
from tests.support.backends import PostgresBackend
from tests.support.postgres import PostgresServer
from tests.support.waiting import until

LARGE = 10_000

ROWS_READ = """
SELECT relname, seq_tup_read FROM pg_stat_user_tables WHERE schemaname = current_schema()
UNION ALL
SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes WHERE schemaname = current_schema()
"""


@pytest.fixture(scope="module")
def server(postgres_binaries):
    with PostgresServer(autovacuum="off") as server:
        yield server


async def fill(url):
    store = await open_store(url)
    for _ in range(LARGE // 1000):
        await admit(store, 1000)
        await store.settle([settlement(held) for held in await claim(store, 1000)])
    for _ in range(LARGE // 1000):
        await admit(store, 1000, owner='["ann","busy"]', tags="common")
        await admit(store, 200, delay=9 * HOUR)
        await admit(store, 200, type="unserved")
    await store.close()


async def use_everything(store, turn):
    await admit(store, 5, priority=1)
    await admit(store, key=Key(f"key-{turn}", "same", HOUR), reference=f"reference-{turn}")
    await admit(store, 2, type="serial", lane=f"lane-{turn}")
    held = await claim(store, 5)
    assert await store.renew([(each.id, each.fence) for each in held], HOUR) == [True] * 5
    assert await store.settle([settlement(each) for each in held[:3]]) == [True] * 3
    assert await settle(store, held[3], State.RETRY_SCHEDULED, delay=HOUR)
    assert await settle(store, held[4], State.DEAD_LETTERED)
    for each in await claim(store, 1, ["serial"]) + await claim(store, 1, [Served("job", 50)]):
        assert await settle(store, each)
    await store.upcoming(["job"], 10 * HOUR, 5)
    await store.read(ids(held))
    await store.payloads(ids(held))
    await store.journal(held[0].id)
    await store.referenced("reference-0")
    await store.refusals([admission(key=Key("key-0", "", None), reference="reference-0")])
    for query in [
        {},
        {"type": "serial"},
        {"after": held[0].id},
        {"correlation_id": held[0].id},
        *({"state": state} for state in (State.COMPLETED, State.DEAD_LETTERED)),
        *({"state": state} for state in (State.RUNNING, State.RETRY_SCHEDULED)),
    ]:
        await store.search(Query(**query, limit=5))
        await store.search(Query(**query, limit=5, among=ids(held)))
    for by in (None, "job", "serial", *State):
        await store.newest(by, None, 5)
    for by, *names in [
        ("tag", "common", "rare"),
        ("owner", '["ann","busy"]', '["bob","quiet"]'),
        ("tenant", ',"busy"]', ',"quiet"]'),
    ]:
        for name in names:
            await store.listed(by, name, None, 5)
    await store.search(Query(tags=["common"], limit=5, among=ids(held)))
    await store.failure_counts()
    await store.failures(FailureKind("job", State.DEAD_LETTERED), None, 5)
    await store.dismiss([AuditEntry("operation.dismissed", "me", new_id())])


async def rows_read(backend, remaining):
    """A connection reports its counts when it ends, so wait until only `remaining` are left."""
    others = (
        "SELECT pid FROM pg_stat_activity "
        "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    await until(lambda: len(backend.sql(others)) <= remaining, "connections to end")
    return dict(backend.sql(ROWS_READ))


async def heavily_read(backend, before):
    """What has had more than half of a large store's rows read since `before`."""
    after = await rows_read(backend, 0)
    read = {name: after[name] - before[name] for name in after}
    assert sum(read.values()) > 0
    return {name: rows for name, rows in read.items() if rows > LARGE / 2}


@pytest.mark.parametrize("belief", ["never analyzed", "vacuumed while empty", "analyzed"])
async def test_calls_on_a_large_store_read_few_rows(server, belief):
    backend = PostgresBackend(server.url)
    store = await open_store(backend.url)
    try:
        if belief == "vacuumed while empty":
            backend.sql("VACUUM ANALYZE")
        # From the sixth call on, a connection may keep a plan that it made for small tables.
        for turn in range(7):
            await use_everything(store, turn)
        mine = backend.sql("SELECT 1 FROM pg_stat_activity WHERE application_name LIKE 'duly%'")
        await fill(backend.url)
        if belief == "analyzed":
            backend.sql("VACUUM ANALYZE")
        # The first pass over an index steps over what `fill` deleted, and marks it.
        other = await open_store(backend.url)
        await use_everything(other, 7)
        await other.close()
        before = await rows_read(backend, len(mine))
        await use_everything(store, 8)
    finally:
        await store.close()

    assert await heavily_read(backend, before) == {}
