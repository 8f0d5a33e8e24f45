"""`duly doctor` against real stores, each with something wrong."""

import asyncio
import dataclasses
import json
import re
import secrets
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from pydantic import BaseModel

import duly
from duly.doctor.examination import CHECKS, _tls, examine
from duly.engine.app import runtime_of
from duly.engine.worker.purge.sweep import Purger
from duly.store import open_store
from duly.store.checkup import ServerPath
from duly.store.postgres import checkup as postgres_checkup
from duly.store.sqlite import checkup as sqlite_checkup
from tests.store import test_postgres_tls
from tests.support.commands import run_duly
from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer, replica_of

encrypted_url, folder = test_postgres_tls.url, test_postgres_tls.folder


class Note(BaseModel):
    text: str = ""


def noting(app):
    @app.operation("note")
    async def note(value: Note) -> None:
        pass

    return note


async def doctor(url, *words):
    done = await asyncio.to_thread(run_duly, "doctor", "--store", url, *words)
    assert "hunter2" not in done.stdout + done.stderr
    return done


async def findings(url):
    """Each check's status, finding and remedy, as one text."""
    done = await doctor(url, "--json")
    report = json.loads(done.stdout)
    well = all(each["status"] != "problem" for each in report["findings"])
    assert (report["ok"], done.returncode) == (well, 0 if well else 1)
    assert all((each["status"] == "ok") == (not each["remedy"]) for each in report["findings"])
    return {
        each["check"]: "{status}: {found}; {remedy}".format(**each) for each in report["findings"]
    }


async def made(url):
    await (await open_store(url)).close()
    return url


def contents(backend):
    if hasattr(backend, "contents"):
        return backend.contents()
    if hasattr(backend, "path"):
        with closing(sqlite3.connect(backend.path)) as connection:
            return list(connection.iterdump())
    tables = backend.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", backend.schema)
    return {name: backend.sql(f"SELECT * FROM {name}") for (name,) in tables}


async def test_a_sound_store_passes_and_is_left_as_it_was(app, backend):
    await noting(app).defer(Note())
    await app.close()
    before = contents(backend)
    # The tests' stores are not synced.
    done = await doctor(backend.url, "--ignore", "durability", "--ignore", "retention")
    assert done.returncode == 0, done.stdout
    assert {"store", "version", "writes", "rights", "clock"} <= {
        line.split()[1] for line in done.stdout.splitlines() if line.startswith("ok")
    }
    assert "remedy: start a worker" in done.stdout
    assert contents(backend) == before


async def test_a_missing_store_is_a_problem_and_is_not_made(store_url):
    for _ in range(2):
        [(check, text)] = (await findings(store_url)).items()
        assert (check, text[:7]) == ("store", "problem") and "; check --store" in text


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
async def test_a_server_that_is_down_is_a_problem_without_the_password(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        found = await findings(f"{scheme}://u:hunter2@127.0.0.1:{closed.getsockname()[1]}/0")
    assert found["store"].startswith("problem") and "is running" in found["store"]


async def test_an_unknown_check_is_refused(sqlite_backend):
    done = await doctor(sqlite_backend.url, "--ignore", "clocks")
    assert done.returncode == 2 and "clock, " in done.stderr


async def test_work_that_no_worker_takes_and_a_wrong_clock_are_problems(app, backend):
    await noting(app).defer(Note())
    assert (await findings(backend.url))["workers"].startswith(
        "warning: no worker has declared: note"
    )
    await Purger(runtime_of(app))(await runtime_of(app).session())
    assert (await findings(backend.url))["workers"].startswith("ok")
    await backend.advance(200)
    found = await findings(backend.url)
    assert (
        found["workers"].startswith("problem")
        and "note (1 in the queue default)" in found["workers"]
    )
    assert found["clock"].startswith("problem") and "s ahead of" in found["clock"]


async def test_what_is_kept_for_ever_is_named_with_its_growth(store_url):
    async def retention(**periods):
        every = {field.name: 60 for field in dataclasses.fields(duly.Retention)}
        app = duly.App(store_url, retention=duly.Retention(**every | periods))
        await noting(app).defer_many([Note(text="x" * 99_000)] * 5)
        found = {each.check: each for each in await examine(app)}
        await app.close()
        return found["retention"]

    assert (await retention()).status == "ok"
    kept = (await retention(payloads=None)).found
    assert kept.startswith("kept for ever: payloads; at 10 operations a day, about 99")


@pytest.mark.parametrize(
    ("hosts", "encrypted", "verified", "status"),
    [
        (("localhost", "/run/postgresql"), False, False, "ok"),
        (("127.0.0.1", "db"), False, False, "warning"),
        (("db",), True, False, "warning"),
        (("db",), True, True, "ok"),
    ],
)
def test_a_link_beyond_this_machine_should_be_verified(hosts, encrypted, verified, status):
    assert _tls(ServerPath(hosts, encrypted, verified, "remedy")).status == status


async def test_postgres_tells_how_it_is_reached(encrypted_url, folder):
    for options, verified in (("", False), (f"?sslrootcert={folder / 'server.crt'}", True)):
        store = await open_store(encrypted_url + options)
        link = (await postgres_checkup.checkup(store)).link
        await store.close()
        assert link[:3] == (("127.0.0.1",), True, verified)


async def test_an_etcd_that_is_down_is_a_problem(sqlite_backend, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DULY_ETCD", f"http://u:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        found = await findings(await made(sqlite_backend.url))
    assert found["cluster"].startswith("problem: etcd cannot be used")


async def test_sqlite_s_file_system_mode_and_journal(sqlite_backend, tmp_path, monkeypatch):
    url, mounts = await made(sqlite_backend.url), tmp_path / "mounts"
    monkeypatch.setattr(sqlite_checkup, "_MOUNTS", mounts)
    for kind, said in (("nfs4", "problem"), ("tmpfs", "problem"), ("ext4", "ok")):
        mounts.write_text(f"a / xfs rw 0 0\nb {tmp_path.resolve()} {kind} rw 0 0\n")
        assert (await findings(url))["durability"].startswith(said)
    sqlite_backend.path.chmod(0o644)
    with closing(sqlite3.connect(sqlite_backend.path)) as connection:
        connection.execute("PRAGMA journal_mode = DELETE")
    found = await findings(url)
    assert "chmod" in found["rights"] and "journal_mode is delete" in found["durability"]
    await made(url)
    assert (await findings(url))["durability"].startswith("ok")


async def test_postgres_names_the_grants_that_mend_a_role(postgres_backend):
    backend, role = postgres_backend, f"role_{secrets.token_hex(4)}"
    await made(backend.url)
    backend.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2' CONNECTION LIMIT 4; "
        f"GRANT USAGE ON SCHEMA {backend.schema} TO {role}; "
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {backend.schema} TO {role}"
    )
    url = re.sub(r"//([^@]*@)?", f"//{role}:hunter2@", backend.url, count=1)
    try:
        found = await findings(url)
        assert found["connections"].startswith("problem") and "role's" in found["connections"]
        assert found["rights"].startswith("problem") and found["writes"].startswith("problem")
        backend.sql(found["rights"].split("`")[1])
        with psycopg.connect(backend.dsn) as other:
            other.execute("SELECT pg_current_xact_id()")
            found = await findings(url)
        assert found["rights"].startswith("ok") and found["writes"].startswith("ok")
        assert "pg_read_all_stats" in found["transactions"]
    finally:
        backend.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


async def test_postgres_names_an_old_transaction_and_never_its_query(postgres_backend):
    await postgres_backend.advance(600)
    with psycopg.connect(postgres_backend.dsn) as other:
        other.execute("SELECT pg_current_xact_id(), 'hunter2'")
        found = (await findings(postgres_backend.url))["transactions"]
    assert found.startswith("problem") and "pg_terminate_backend(" in found


async def test_postgres_settings_that_lose_or_stop_commits(postgres_binaries):
    with PostgresServer(autovacuum="off") as server:
        await made(server.url)
        assert "no standby is connected" in (await findings(server.url))["replication"]
        server.settings["synchronous_standby_names"] = "gone"
        server.restart()
        found = await findings(server.url)
    assert found["durability"].startswith("problem: fsync is off")
    assert found["replication"].startswith("problem: commits wait for a standby")
    assert found["transactions"].startswith("problem: autovacuum is off")


async def test_redis_settings_replicas_rights_and_memory(redis_program):
    with RedisServer(appendfsync="always") as server, server.client() as client:
        url = await made(server.url)
        found = await findings(url)
        assert found["durability"].startswith("ok") and "no replica" in found["replication"]
        client.execute_command("ACL SETUSER shop on >hunter2 ~duly:* +@all -@dangerous +info")
        found = await findings(url.replace("//", "//shop:hunter2@"))
        assert "hides appendfsync" in found["durability"]
        assert found["rights"].startswith("problem") and "&duly:*" in found["rights"]

        async with duly.App(url) as app:
            await noting(app).defer_many([Note(text="x" * 100_000)] * 10)
        client.config_set("maxmemory", client.info()["used_memory"] + 10**7)
        assert "that are free in" in (await findings(url))["retention"]

        with replica_of(server) as replica:
            assert (await findings(url))["replication"].startswith("ok")
            assert "this server is a replica" in (await findings(replica.url))["replication"]
        client.config_set("appendonly", "no", "maxclients", 6)
        assert "appendonly yes" in (await findings(url))["store"]
        found = await findings(f"{url}?volatile=true")
        assert found["durability"].startswith("problem")
        assert found["connections"].startswith("problem")


def test_the_manual_has_every_check():
    manual = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()
    section = manual.partition("## Check a store")[2].partition("\n## ")[0]
    assert tuple(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == CHECKS
