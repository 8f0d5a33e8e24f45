"""No fast path drops a field that the port has, or gains."""

import hashlib
import random
import re
from importlib.resources import files

import pytest

from duly.model.ids import new_id
from duly.model.states import Event, State
from duly.store import open_store
from duly.store.port import Admission, Key, Served, Settlement
from duly.store.postgres import calls, shortcuts
from duly.store.redis import runner, scripts
from duly.store.redis.heads import Head
from tests.store.driver import HOUR, admission, claim, settlement
from tests.support.backends import PostgresBackend

TABLES = ("operations", "pending", "endings", "journal", "keys", "nudges", "inbox")
NOW = 1_000 * HOUR
# For each field that has a default, values that differ from it.
ADMISSION = {
    "value_view": ["[1]", ""],
    "delay": [1, HOUR],
    "at": [0, NOW + HOUR],
    "correlation_id": [new_id()],
    "causation_id": [new_id()],
    "inline": [True],
    "lane": ["a", "b"],
    "reference": ["a", "b"],
    "key": [Key(f"k{n}", mark, ttl) for n in range(9) for mark in "ab" for ttl in (None, HOUR)],
    "trace": ["00-a"],
    "origin_id": [new_id()],
    "options": ["{}"],
    "fair_lane": ["a", "b"],
    "cost": [1],
    "tags": ["a b"],
    "expires_in": [0, HOUR // 2],
    "expires_at": [NOW + HOUR // 2],
}
SETTLEMENT = {
    "outcome": ["[1]", "[2]"],
    "outcome_view": ["[3]"],
    "data": ["{}", ""],
    "error": ["{}"],
    "cause": [Event.ATTEMPT_LOST],
    "cause_data": ["{}"],
    "delay": [HOUR],
    "at": [NOW + HOUR],
    "rank": [2],
    "failures": [1],
    "losses": [1],
    "answer": ["[4]"],
    "parent": [new_id()],
    "ends": [1],
    "listens": ["a b"],
    "read": [[("", 1, new_id())]],
}


def test_the_random_batches_set_every_optional_field():
    assert ADMISSION.keys() == Admission._field_defaults.keys()
    assert {*SETTLEMENT, "admissions"} == Settlement._field_defaults.keys()


def varied(chance, choices):
    """Return what draws the fields of a batch's items. Each batch varies only a few."""
    names = chance.sample(sorted(choices), chance.randint(0, 3))
    return lambda: {name: chance.choice(choices[name]) for name in names if chance.random() < 0.7}


@pytest.fixture
async def twins(postgres_dsn):
    """Two PostgreSQL stores whose clocks stand still."""
    backends = [PostgresBackend(postgres_dsn) for _ in range(2)]
    stores = [await open_store(backend.url) for backend in backends]
    for backend in backends:
        backend.sql(f"CREATE OR REPLACE FUNCTION micros() RETURNS bigint RETURN {NOW}")
    yield stores
    for store, backend in zip(stores, backends, strict=True):
        await store.close()
        backend.drop()


async def contents(store):
    """Every row, without the positions and eras, which the two stores cannot share."""
    sql = " UNION ALL ".join(
        f"SELECT '{name}', (to_jsonb(t) - 'position')::text FROM duly.{name} t"
        for name in TABLES
        if name != "server"
    )
    return set(map(tuple, await store.select(sql)))


@pytest.mark.parametrize(("seed", "few"), [(1, 0), (2, calls._FEW)])
async def test_postgres_shortcuts_write_what_its_functions_do(twins, seed, few, monkeypatch):
    monkeypatch.setattr(calls, "_FEW", few)  # with 0, columns go as those of a large batch do
    quick, full = twins
    chance, taken, run = random.Random(seed), [], shortcuts._run

    def counted(shortcut, *rest):
        taken.append(shortcut.name)
        return run(shortcut, *rest)

    monkeypatch.setattr(shortcuts, "_run", counted)
    settled = []
    for _ in range(60):
        fields = varied(chance, ADMISSION)
        batch = [
            admission(priority=chance.randrange(4), roles=chance.choice([None, "[]"]), **fields())
            for _ in range(chance.randint(1, 4))
        ]
        assert await quick.admit(batch) == await full.transact(calls.admitting(batch, None))

        held = sorted(await claim(quick))
        assert held == sorted(await claim(full))
        fields = varied(chance, SETTLEMENT)
        state = chance.choice([State.COMPLETED] * 4 + [State.DEAD_LETTERED])
        batch = [settlement(each, state, **fields()) for each in held]
        batch += chance.sample(settled, min(len(settled), chance.randint(0, 1)))  # a repeat
        assert await quick.settle(batch) == await full.transact(calls.settling(batch, None))
        settled += batch

        assert await contents(quick) == await contents(full)
    assert 10 < taken.count("admit") < 60 and 5 < taken.count("complete") < 60


async def test_a_lone_admission_on_redis_writes_what_a_batch_would(redis_backend, monkeypatch):
    def with_still_clock(name):
        text = scripts.load_script(name).text.replace("call('TIME')", f"{{ 0, {NOW} }}")
        ran.append(name)
        return scripts.LuaScript(text, hashlib.sha1(text.encode()).hexdigest(), True)

    async def written_by(admit):
        before = redis_backend.client.hgetall(meta)
        answers = [await admit([each]) for each in admissions]
        found = redis_backend.contents()
        for key, kept in found.items():
            if isinstance(kept, list) and b":journal:" not in key:
                found[key] = redis_backend.client.zrange(key, 0, -1, withscores=True)
        redis_backend.client.delete(*found)
        redis_backend.client.hset(meta, mapping=before)
        return answers, found

    chance, ran, meta = random.Random(1), [], f"{redis_backend.prefix}:meta"
    owners = ['["local",null]', '["ada",null]', '["ada","acme"]']
    singly = [{name: value} for name, values in ADMISSION.items() for value in values[:2]]
    mixed = [varied(chance, ADMISSION)() for _ in range(40)]
    step = {"causation_id": new_id(), "options": '{"step":"run"}'}
    admissions = [
        admission(priority=chance.randrange(4), owner=chance.choice(owners), **fields)
        for fields in [*singly, *mixed, step]
    ]
    admissions += admissions[:5]  # repeats
    store = await open_store(redis_backend.url)
    try:
        monkeypatch.setattr(runner, "load_script", with_still_clock)
        quick = await written_by(store.admit)
        assert 30 < ran.count("admit_one") < len(admissions)
        monkeypatch.setattr("duly.store.redis.store._admitting", lambda _: "admit")
        assert quick == await written_by(store.admit)
    finally:
        await store.close()


def test_a_script_has_only_the_definitions_that_it_uses():
    prelude = (
        "local a, b = 1, 2\n-- d\nlocal function c()\n  return b\nend\nlocal d = c()\ncheck()\n"
    )
    assert scripts._with_what_it_uses("return c()", prelude) == (
        "local a, b = 1, 2\nlocal function c()\n  return b\nend\ncheck()\nreturn c()"
    )


def test_a_new_field_keeps_a_batch_that_sets_it_from_a_shortcut():
    usual = {"old": None, "new": 0}
    shortcut = shortcuts.Shortcut("admit", ("id", "type", *usual), usual, carried="id type")
    assert shortcut.fits([("a", "b"), ("t", "t"), (None, None), (0, 0)])
    assert not shortcut.fits([("a", "b"), ("t", "t"), (None, None), (0, 1)])


@pytest.mark.parametrize("kind", [Admission, Key, Served, Settlement])
def test_lua_reads_every_field(kind):
    folder = files("duly.store.redis") / "lua"
    text = "".join(path.read_text() for path in folder.rglob("*.lua"))
    assert set(re.findall(rf"\b{kind.__name__}\.(\w+)", text)) == set(kind._fields)


def test_python_knows_each_layout_that_lua_names():
    """Or a class that was renamed would break a script only as it runs."""
    for path in (files("duly.store.redis") / "lua").glob("*.lua"):
        code = re.sub(r"--.*|'.*?'", "", scripts.load_script(path.stem).text)
        assert re.findall(r"\b[A-Z][a-z]\w*[.{]", code) == [], path.name


def test_lua_cannot_make_a_head_that_lacks_a_field(monkeypatch):
    monkeypatch.setitem(scripts._FIELDS, "Head", (*Head.__match_args__, "new"))
    with pytest.raises(ValueError, match="new"):
        scripts.load_script.__wrapped__("admit")


def test_the_stored_fields_of_a_head_keep_their_order():
    stored = (
        "type state rank due fence sequence attempt failures losses parked error ended_at purged "
        "held lane reference key correlation_id bytes value_size outcome_size queue priority owner "
        "roles causation_id inline created_at trace origin_id"
    )
    assert " ".join(Head.__match_args__).startswith(stored)
