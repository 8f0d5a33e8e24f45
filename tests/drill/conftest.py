import pytest

from tests.support.postgres import PostgresServer


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """A store's URL, and a server of this test's own to restart."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'bank.db'}", None
        return
    request.getfixturevalue("postgres_binaries")
    with PostgresServer(fsync=True) as server:
        yield server.url, server
