"""Fixtures for every test. A test that takes `store_url` or `app` runs on each store."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import duly
from tests.support import packages
from tests.support.backends import BACKENDS
from tests.support.etcd import EtcdServer
from tests.support.postgres import PostgresServer, binaries
from tests.support.programs import NotInstalled, program
from tests.support.redis import RedisServer
from tests.support.release import Release
from tests.support.schemas import Schemas
from tests.support.sizes import size
from tests.support.warm_connections import would_notice
from tests.support.warm_start import fork_other_copy

settings.register_profile(
    "seeded",
    max_examples=size(30, drill=100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A shell starts a background job deaf to Ctrl-C, which the processes of tests would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
_ABOUT_THE_FILE = ("test_app.", "test_file_modes.", "test_sqlite")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path_factory):
    for name in (
        "STORE",
        "APP",
        "LEASE",
        "CONNECTIONS",
        "ETCD",
        "GOSSIP",
        "NO_AUTH",
        "ENCRYPTION_KEYS",
    ):
        monkeypatch.delenv(f"DULY_{name}", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    # For a pytest that a test starts, which would spend most of its time loading this plugin.
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:schemathesis")


@pytest.fixture(autouse=True)
def _no_store_in_the_checkout(pytestconfig):
    store = pytestconfig.rootpath / "duly.db"
    existed = store.exists()
    yield
    assert existed or not store.exists(), (
        f"this test, or one beside it, made {store}, the default store of an app whose module is "
        "in the checkout; give the app a store, or copy its module to tmp_path"
    )


@pytest.fixture
def no_auth(monkeypatch):
    """For a test that starts `duly serve`, and is not about who may call."""
    monkeypatch.setenv("DULY_NO_AUTH", "1")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture
def sqlite_backend(request, tmp_path):
    """Its store exists already for a quick test that only needs something to work on."""
    backend = BACKENDS["sqlite"](tmp_path)
    if (
        request.node.get_closest_marker("quick")
        and {"app", "store"} & set(request.fixturenames)
        and not _needs_no_store(request)
        and not request.path.name.startswith(_ABOUT_THE_FILE)
    ):
        backend.copy_empty_store(seasons="seasons" in request.fixturenames)
    return backend


def _installed(find, *arguments):
    try:
        return find(*arguments)
    except NotInstalled as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def grpcurl():
    return str(_installed(program, "grpcurl"))


@pytest.fixture(scope="session")
def node_modules():
    return _installed(packages.node_modules)


@pytest.fixture(scope="session")
def python_generator():
    return _installed(packages.python_generator)


@pytest.fixture(scope="session")
def postgres_binaries():
    return _installed(binaries)


@pytest.fixture(scope="session")
def postgres_server(postgres_binaries):
    """Shared by many tests. One that restarts a server makes its own."""
    with PostgresServer(shared_buffers="32MB") as server:
        yield server


@pytest.fixture(scope="session")
def postgres_dsn(request):
    return os.environ.get("DULY_TEST_POSTGRES") or request.getfixturevalue("postgres_server").url


@pytest.fixture(scope="session")
def postgres_schemas(postgres_dsn):
    with Schemas(postgres_dsn) as schemas:
        yield schemas


@pytest.fixture
def postgres_backend(request, postgres_dsn, postgres_schemas, monkeypatch):
    """An empty store, or one that does not exist yet for a test that may be about making it."""
    if _needs_no_store(request) or os.environ.get("DULY_TEST_POSTGRES"):
        backend = BACKENDS["postgres"](postgres_dsn)
        yield backend
        backend.drop()
    else:
        # This server has no TLS, and each connection would prepare for it and ask.
        monkeypatch.setenv("PGSSLMODE", "disable")
        if not (request.config.option.cold_start or would_notice(request.path)):
            postgres_schemas.warm.serve(monkeypatch)
        with postgres_schemas.lend(seasons="seasons" in request.fixturenames) as backend:
            yield backend


@pytest.fixture
def local_postgres_backend(postgres_server):
    """A schema that does not exist yet, on `postgres_server` whatever the environment names."""
    backend = BACKENDS["postgres"](postgres_server.url)
    yield backend
    backend.drop()


def _needs_no_store(request):
    return (
        request.node.get_closest_marker("no_store")
        or "release" in request.fixturenames
        or request.path.parent.name in ("cli", "deploy", "docs", "doctor")
    )


@pytest.fixture(scope="session")
def redis_program():
    return _installed(program, "redis-server")


@pytest.fixture(scope="session")
def redis_server(redis_program):
    """Shared by many tests. One that restarts or configures a server makes its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_url(request):
    return os.environ.get("DULY_TEST_REDIS") or request.getfixturevalue("redis_server").url


@pytest.fixture
def redis_backend(redis_url):
    backend = BACKENDS["redis"](redis_url)
    yield backend
    backend.drop()


@pytest.fixture(scope="session")
def etcd_program():
    return _installed(program, "etcd")


@pytest.fixture(scope="module")
def etcd_server(etcd_program):
    """Shared by a file's tests only, since it is never idle. One that stops it makes its own."""
    with EtcdServer() as server:
        yield server


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    release = Release(tmp_path_factory.mktemp("release"))
    fork_other_copy(release.variables)
    return release


@pytest.fixture
def store_url(backend):
    return backend.url


@pytest.fixture
async def app(store_url):
    app = duly.App(store_url)
    yield app
    await app.close()


# These only translate, and are slow. Their other files run on every store.
_SQLITE_ONLY = (
    "cli/test_loading.py",
    "cli/test_requesting.py",
    "cli/test_serving.py",
    "web/test_binding.py",
    "web/test_connections.py",
    "web/test_keys.py",
    "web/test_openapi.py",
    "web/test_server.py",
)
# These translate too, and one remote store is enough for them.
_NOT_ON_REDIS = (
    "cli/test_reporting.py",
    "cli/test_access.py",
    "cli/test_manual.py",
    "web/test_access.py",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "no_store: needs a store that has not been made yet")


def pytest_collection_modifyitems(items):
    def needless(item):
        store = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        left_out = {"postgres": _SQLITE_ONLY, "redis": _SQLITE_ONLY + _NOT_ON_REDIS}
        return item.path.as_posix().endswith(left_out.get(store, ()))

    items[:] = [item for item in items if not needless(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"in CI a skipped test is a failure: {report.longrepr}"
    return report
