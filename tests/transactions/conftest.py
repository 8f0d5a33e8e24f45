import pytest

import duly
from tests.transactions.drivers import POSTGRES, SQLITE, Notes, User

PAIRS = [("sqlite", name) for name in SQLITE] + [("postgres", name) for name in POSTGRES]


def pytest_generate_tests(metafunc):
    """A test that takes `driver` runs with each kind of connection, on the store that it fits."""
    if "driver" in metafunc.fixturenames:
        metafunc.parametrize(("store", "driver"), PAIRS)
    elif "store" in metafunc.fixturenames:
        metafunc.parametrize("store", getattr(metafunc.function, "stores", ["sqlite", "postgres"]))


@pytest.fixture
def backend(request, store):
    return request.getfixturevalue(f"{store}_backend")


@pytest.fixture
async def notes(backend):
    async with duly.App(backend.url):
        notes = Notes(backend)
        notes.sql("CREATE TABLE notes (n integer PRIMARY KEY)")
        return notes


@pytest.fixture
async def user(driver, notes):
    async with User(driver, notes) as user:
        yield user
