"""What a PostgreSQL URL asks of TLS is done, or more, by both drivers."""

import subprocess

import psycopg
import pytest

import duly
from duly.store import open_store
from tests.support.postgres import PostgresServer

VERIFIED = [
    "sslrootcert=system",
    "sslmode=require&sslrootcert=system",
    "sslmode=verify-full",
    "sslmode=verify-ca",
    "sslmode=require&channel_binding=require",
    "sslaccept=strict",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("server", "other"):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command = f"{request} {names} -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def url(postgres_binaries, folder):
    class Encrypted(PostgresServer):
        def prepare(self):
            super().prepare()
            for name in ("server.crt", "server.key"):
                self.write(f"data/{name}", (folder / name).read_text())
            self.write(
                "data/pg_hba.conf", "local all all trust\nhostssl all all 127.0.0.1/32 trust"
            )

    with Encrypted(ssl="on") as server:
        yield server.url


@pytest.fixture(autouse=True)
def _no_roots_of_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


async def connects(url):
    """Through the store's driver, and the one that `def` handlers get."""
    store = await open_store(url)
    await store.close()
    with psycopg.connect(store.address.dsn) as connection:
        return connection.pgconn.ssl_in_use


@pytest.mark.parametrize("options", VERIFIED)
async def test_certificate_and_name_are_checked_against_the_systems_roots(
    url, folder, monkeypatch, options
):
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "other.crt"))
    with pytest.raises(
        duly.StoreError, match=r"not trusted \(self.signed certificate\)"
    ) as refused:
        await open_store(f"{url}?{options}")
    assert not isinstance(refused.value, duly.StoreUnavailable)

    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "server.crt"))
    assert await connects(f"{url}?{options}")
    with pytest.raises(duly.StoreError, match="Hostname mismatch"):
        await open_store(f"{url.replace('127.0.0.1', 'localhost')}?{options}")


async def test_the_systems_roots_are_found_and_asked_for_in_the_environment(url, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    with pytest.raises(duly.StoreError, match="not trusted"):
        await open_store(url)


@pytest.mark.parametrize(
    "options", ["", "&sslmode=require", "&sslmode=verify-full", "&channel_binding=require"]
)
async def test_a_named_authority_is_the_only_one(url, folder, monkeypatch, options):
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "server.crt"))
    assert await connects(f"{url}?sslrootcert={folder}/server.crt{options}")
    with pytest.raises(duly.StoreError, match="not trusted"):
        await open_store(f"{url}?sslrootcert={folder}/other.crt{options}")


@pytest.mark.parametrize("options", ["sslmode=require", "sslmode=no-verify", "ssl=true"])
async def test_require_encrypts_and_checks_nothing(url, options):
    assert await connects(f"{url}?{options}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sslmode=disable&sslrootcert=system", "needs TLS"),
        ("sslmode=disable&channel_binding=require", "needs TLS"),
        ("channel_binding=required", "must be disable, prefer or require"),
        ("sslrootcert={folder}/absent.crt", "absent.crt cannot be read"),
        ("sslrootcert={folder}/server.key", "PEM"),
    ],
)
async def test_what_cannot_be_done_is_refused_for_good(url, folder, options, cause):
    with pytest.raises(duly.DulyError, match=cause) as refused:
        await open_store(f"{url}?{options.format(folder=folder)}")
    assert not isinstance(refused.value, duly.StoreUnavailable)


async def test_a_server_without_tls_is_refused_for_good(postgres_server):
    with pytest.raises(duly.StoreError, match="turn on TLS") as refused:
        await open_store(f"{postgres_server.url}?sslmode=require")
    assert not isinstance(refused.value, duly.StoreUnavailable)
