import secrets

import psycopg
import pytest


@pytest.fixture
def new_database(request):
    """Makes an empty database, which goes with its server, and returns its URL."""

    def new():
        server = request.getfixturevalue("postgres_server").url
        name = f"page_{secrets.token_hex(6)}"
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server.rpartition('/')[0]}/{name}"

    return new
