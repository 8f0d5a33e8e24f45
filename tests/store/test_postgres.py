"""Opening a PostgreSQL store: URLs, refusals, and its schema."""

import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

import duly
from duly.store import open_store
from duly.store.postgres.address import Address
from duly.store.sql.script import Statement
from tests.failures import troubled
from tests.store.driver import admit, events, settle, start
from tests.support.backends import PostgresBackend
from tests.support.postgres import free_port
from tests.support.processes import Processes
from tests.support.waiting import until

PASSWORD = "hunter2@/x"
QUOTED = "hunter2%40%2Fx"


@pytest.fixture
def backend(local_postgres_backend):
    return local_postgres_backend


@pytest.fixture
def role(backend):
    """A role that may log in, and nothing else."""
    name = f"role_{secrets.token_hex(4)}"
    backend.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
    return name


def duly_command(*words, prelude=""):
    program = f"{prelude}\nfrom duly.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)


async def works(url):
    store = await open_store(url)
    try:
        held = await start(store)
        assert await settle(store, held)
        assert len(await events(store, held.id)) == 3
    finally:
        await store.close()


@pytest.mark.parametrize(
    "form",
    [
        "postgres://postgres@127.0.0.1:{port}/postgres",
        "postgresql+asyncpg://postgres@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://postgres@127.0.0.1:{port}/postgres",
        "postgresql://postgres@127.0.0.1:{port}/postgres?sslmode=disable",
        "postgresql://postgres@127.0.0.1:{port}/postgres?connect_timeout=5&application_name=shop",
        "postgresql://postgres@127.0.0.1:{port}/postgres?ssl=disable&keepalives=1&keepalives_idle=9",
        "postgresql://postgres@127.0.0.1:{port}/postgres?channel_binding=prefer&gssencmode=disable",
        "postgresql://postgres@127.0.0.1:{port}/postgres?pgbouncer=1&prepared_statement_cache_size=0",
        "postgresql:///postgres?host={folder}&port={port}&user=postgres",
        "postgresql://postgres@{quoted}:{port}/postgres",
        "postgresql://postgres@127.0.0.1:{port}/postgres?supa=base-pooler.x&connection_limit=1",
        "postgresql://postgres@/postgres?host=127.0.0.1:{port}&host=127.0.0.1:{closed}",
        "postgresql://postgres@/postgres?host=127.0.0.1,127.0.0.1&port={closed},{port}",
    ],
)
async def test_ordinary_urls_reach_the_store(backend, postgres_server, form):
    folder = str(postgres_server.folder)
    ports = {"port": postgres_server.port, "closed": free_port()}
    dsn = form.format(folder=folder, quoted=folder.replace("/", "%2F"), **ports)
    await works(backend.url_through(dsn))
    assert backend.sql("SELECT count(*) FROM endings") == [(1,)]


@pytest.mark.parametrize("space", ["+", "%20"])
async def test_options_reach_the_server(backend, space):
    options = f"-c{space}work_mem%3D7MB{space}-c{space}timezone%3DEtc/GMT+3"
    store = await open_store(f"{backend.url}&options={options}")
    try:
        [row] = await store.select(
            "SELECT current_setting('work_mem'), current_setting('timezone')"
        )
        assert tuple(row) == ("7MB", "Etc/GMT+3")
    finally:
        await store.close()


@pytest.mark.parametrize(
    ("location", "hosts"),
    [
        ("a:1,b/db", ("a:1", "b")),
        ("a,b/db?port=7", ("a:7", "b:7")),
        ("[::1]:1,[::2]/db", ("[::1]:1", "[::2]")),
        ("/db?host=::1&host=b&port=1&port=2", ("[::1]:1", "b:2")),
        ("localhost:7/db?host=/cloudsql/a:b:c", ("%2Fcloudsql%2Fa%3Ab%3Ac:7",)),
        ("a,b/db?target_session_attrs=standby", ("a,b",)),
        ("/db", ("",)),
    ],
)
def test_hosts_are_read_as_libpq_reads_them(location, hosts):
    assert Address.parse(location).hosts == hosts


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("{role}:hunter2-wrong@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("{role}@127.0.0.1:{port}/postgres?password=hunter2-wrong", "authentication failed"),
        ("{role}:{password}@127.0.0.1:{port}/absent", 'database "absent" does not exist'),
        ("{role}:{password}@127.0.0.1:{port}/postgres", "duly migrate"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?sslmode=maybe", "sslmode"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?schema=a;b", "schema"),
        ("{role}:{password}@127.0.0.1:{closed}/postgres", "127.0.0.1"),
        ("{role}:{password}@127.0.0.1:port/postgres", "URL"),
        ("{role}@127.0.0.1:{port}/postgres&password=hunter2", "before its first option"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?channel_binding=require", "SSL"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?gssencmode=require", "verify-full"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?ssl=true&sslmode=disable", "remove one"),
        ("{role}@127.0.0.1:{port}/postgres?sslmode=verify-full&sslmode=disable", "two values"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?require_auth=md5", "lacks require_auth"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?port=1,2", "one for each host"),
        ("{role}:hunter2-wrong@127.0.0.1:{closed},127.0.0.1:{port}/postgres", "authentication"),
        ("{role}:{password}@127.0.0.1:{port}/postgres?ssl=true", "SSL"),
        ("{role}:[hunter2]@127.0.0.1:{port}/postgres", "URL"),
        ("127.0.0.1:hunter2/x@127.0.0.1:{port}/postgres", "URL"),
    ],
)
def test_refusal_names_the_cause_and_never_the_password(postgres_server, role, form, cause):
    rest = form.format(role=role, password=QUOTED, port=postgres_server.port, closed=free_port())
    done = duly_command("migrate", "--store", f"postgresql://{rest}")

    assert done.returncode != 0
    assert cause in done.stderr
    assert "hunter2" not in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


async def test_worker_logs_no_password(backend, postgres_server, role, tmp_path):
    backend.sql(f"ALTER ROLE {role} SUPERUSER")
    url = backend.url_through(postgres_server.url.replace("postgres@", f"{role}:{QUOTED}@"))
    connections = "FROM pg_stat_activity WHERE usename = %s"
    with Processes(tmp_path) as processes:
        worker = processes.python(
            "-m", "duly", "worker", f"{troubled.__file__}:app", "--store", url
        )
        listening = f"SELECT 1 {connections} AND application_name = 'duly-listen'"
        await until(lambda: backend.sql(listening, role), "the worker to start")
        backend.sql(f"ALTER ROLE {role} NOLOGIN")

        def shut_out():
            backend.sql(f"SELECT pg_terminate_backend(pid) {connections}", role)
            return "the PostgreSQL store" in worker.output

        await until(shut_out, "the worker to complain")
        assert "hunter2" not in worker.output


def test_missing_driver_is_named_with_its_extra(backend):
    prelude = "import sys; sys.modules['asyncpg'] = None"
    done = duly_command("migrate", "--store", backend.url, prelude=prelude)
    assert "pip install 'asyncpg" in done.stderr
    assert "Traceback" not in done.stderr


async def test_looking_creates_nothing(backend):
    with pytest.raises(duly.StoreError, match="holds no Duly store"):
        await open_store(backend.url, create=False)
    assert backend.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", backend.schema) == []


async def test_schemas_of_one_database_are_separate_stores(backend, store):
    await admit(store, 3)
    other = PostgresBackend(backend.dsn)
    await works(other.url)
    assert other.sql("SELECT count(*) FROM operations") == [(1,)]


async def test_eight_processes_migrate_at_once(backend, tmp_path):
    program = """
import asyncio, pathlib, sys, time
import asyncpg
from duly.store import open_store
async def main():
    store = await open_store(sys.argv[1])
    print("key", store.hash_key.hex())
    await store.close()
print("ready")
while not pathlib.Path("go").exists():
    time.sleep(0.002)
asyncio.run(main())
"""
    with Processes(tmp_path) as processes:
        started = [processes.python("-c", program, backend.url) for _ in range(8)]
        for process in started:
            await process.says("ready")
        (tmp_path / "go").touch()
        assert [await process.exit_code() for process in started] == [0] * 8
        assert len({process.output for process in started}) == 1


async def test_printed_sql_makes_a_store_for_a_role_without_ddl_rights(
    backend, postgres_server, postgres_binaries, role
):
    unreachable = backend.url_through(f"postgresql://127.0.0.1:{free_port()}/postgres")
    printed = duly_command("migrate", "--sql", "--store", unreachable)
    assert printed.returncode == 0, printed.stderr
    manual = (Path(__file__).parents[2] / "docs/reference/postgres.md").read_text()
    [grants] = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)
    grants = grants.replace("duly", backend.schema).replace("shop", role)
    psql = [postgres_binaries / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", backend.dsn]
    subprocess.run(psql, input=printed.stdout + grants, text=True, check=True)

    await works(backend.url_through(postgres_server.url.replace("postgres@", f"{role}:{QUOTED}@")))


async def test_a_read_only_server_fails_the_check_for_writes(backend):
    await (await open_store(backend.url)).close()
    store = await open_store(f"{backend.url}&options=-cdefault_transaction_read_only%3Don")
    try:
        with pytest.raises(duly.StoreUnavailable, match="read-only"):
            await store.check_writable()
    finally:
        await store.close()


async def test_a_script_that_refuses_is_rolled_back_and_keeps_its_connection(store):
    def refusing():
        yield Statement("UPDATE duly.meta SET oldest = oldest - 1")
        raise LookupError("refused")

    asking = "SELECT pg_backend_pid(), oldest FROM duly.meta"
    before = await store.select(asking)
    with pytest.raises(LookupError, match="refused"):
        await store.transact(refusing())
    assert await store.select(asking) == before
