"""A throwaway PostgreSQL server, for the tests, the drill and the benchmark."""

import contextlib
import functools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

from tests.support.programs import NotInstalled, fetch, fetched, installing, run

PATIENCE = 60


@functools.cache
def binaries():
    """The folder of `initdb`, `postgres` and `psql`, which are installed if they are missing."""
    with installing():
        output = "" if _find() else _install()
        if found := _find():
            return found
    raise NotInstalled(
        "no PostgreSQL server: install one (`apt-get install postgresql`, `brew install "
        f"postgresql`), or set DULY_TEST_POSTGRES to the URL of a scratch database\n{output}"
    )


def _find():
    folders = []
    if initdb := shutil.which("initdb"):
        folders.append(Path(initdb).resolve().parent)
    if shutil.which("pg_config"):
        folders.append(Path(run("pg_config", "--bindir").stdout.strip()))
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if postgres := fetched("postgresql", "postgres"):
        folders.append(postgres.parent)
    return next((folder for folder in folders if (folder / "postgres").exists()), None)


def _install():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        return fetch("postgresql")
    run("apt-get", "update")
    command = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "postgresql")
    return run(*command).stdout[-1000:]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Daemon(contextlib.AbstractContextManager):
    """A server in a private folder, on a free loopback port. Under root it runs as `nobody`."""

    process = None
    # A short path, since a socket's may not be longer than about 100 bytes.
    parent = "/tmp"
    variables = ()  # of its environment, beside this process's

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="duly-server-", dir=self.parent))
        self.log = self.folder / "log"
        self._as = []
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            # With `user=`, `subprocess` would first copy the whole of this process.
            ids = f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"
            self._as = ["setpriv", *ids]
        try:
            self.prepare()
            self._start_on_a_free_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.stop(immediate=True)
        finally:
            shutil.rmtree(self.folder)

    def _start_on_a_free_port(self):
        for last in (False, False, True):  # another process may take the port first
            self.port = free_port()
            try:
                return self.start()
            except ChildProcessError:
                if last:
                    raise
        return None

    @property
    def pid(self):
        return self.process.pid

    def prepare(self):
        """Fill the folder before the first start."""

    def run(self, *command, input=b""):
        """Run a program in the folder, as the server's user, and return what it printed."""
        command = [*self._as, *command]
        done = subprocess.run(command, cwd=self.folder, input=input, capture_output=True)
        if done.returncode:
            raise ChildProcessError(f"{command} failed:\n{(done.stdout + done.stderr).decode()}")
        return done.stdout

    def certify(self):
        """Put a self-signed `certificate.pem` for 127.0.0.1 in the folder, with its `key.pem`."""
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
            "-keyout key.pem -out certificate.pem -subj /O=Duly "
            "-addext subjectAltName=IP:127.0.0.1"
        )
        self.run(*request.split())

    def write(self, name, text):
        """Make a file in the folder that only the server may read."""
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o600)
        os.chown(path, self.folder.stat().st_uid, -1)
        return path

    def start(self):
        """Return once it takes connections."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._as, *self.command()],
                cwd=self.folder,
                env=os.environ | dict(self.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + PATIENCE
        while not self.ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(
                    f"the server did not start:\n{self.log.read_text()[-2000:]}"
                )
            time.sleep(0.02)

    def stop(self, immediate=False):
        """Return once it is gone. An immediate stop is as a crash: the next start recovers."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT if immediate else signal.SIGINT)
            self.process.wait()

    def kill(self):
        """As `kill -9`. Return once it is gone."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self, immediate=False):
        self.stop(immediate)
        self.start()


class PostgresServer(Daemon):
    """Trusts the superuser `postgres`, and asks every other role on TCP for its password.

    `settings` are those of postgresql.conf. `folder` is also the socket directory.
    """

    _first_files = None
    _frozen = ()

    def __init__(self, *, fsync=False, **settings):
        self.settings = {
            "fsync": "on" if fsync else "off",
            "max_connections": 200,
            "shared_preload_libraries": "plpgsql",  # or each connection would load it
        } | settings

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        """Only the first server of a process runs `initdb`, which takes a second."""
        if self._first_files:
            self.run("tar", "-x", input=self._first_files)
        else:
            self._initdb()
            PostgresServer._first_files = self.run("tar", "-c", "data")

    def _initdb(self):
        superuser = "-U", "postgres", "-A", "trust"
        self.tool("initdb", "data", *superuser, "--no-sync", "--encoding=UTF8", "--locale=C")
        self.write(
            "data/pg_hba.conf",
            "local all all trust\n"
            "local replication all trust\n"
            "host all postgres 127.0.0.1/32 trust\n"
            "host all all 127.0.0.1/32 scram-sha-256\n",
        )

    def command(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port} | self.settings
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [binaries() / "postgres", "-D", "data", "-k", self.folder, *options]

    def ready(self):
        where = f"host={self.folder} port={self.port} user=postgres connect_timeout=3"
        return psycopg.pq.PGconn.ping(where.encode()) == psycopg.pq.Ping.OK

    def sql(self, statement):
        """Run a statement as the superuser, and return any rows."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def tool(self, name, *arguments):
        """Run one of PostgreSQL's programs in this server's folder."""
        self.run(binaries() / name, *arguments)

    def spend_transaction_ids(self, count):
        self.sql(
            f"DO $$ BEGIN FOR n IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
        )

    def freeze(self):
        """Stop all of its processes. Its port still accepts, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children")
        listed = (
            children.read_text() if children.exists() else run("pgrep", "-P", str(self.pid)).stdout
        )
        self._frozen = [*map(int, listed.split()), self.pid]
        for pid in self._frozen:
            os.kill(pid, signal.SIGSTOP)

    def power_off(self):
        """Kill all of its processes at once, so that none says goodbye."""
        if not self._frozen:
            self.freeze()
        for pid in self._frozen:
            os.kill(pid, signal.SIGKILL)
        self._frozen = ()
        self.process.wait()

    def stop(self, immediate=False):
        if self._frozen:
            self.power_off()
        super().stop(immediate)

    def follow(self, primary):
        """Start again, on the same port, as a standby of another server."""
        self.stop(immediate=True)
        shutil.rmtree(self.folder / "data")
        self._copy(primary)
        self.start()

    def _copy(self, primary):
        source = ("-h", primary.folder, "-p", str(primary.port), "-U", "postgres")
        self.tool("pg_basebackup", *source, "-D", "data", "-R", "-c", "fast", "--no-sync")

    def wait_for_standbys(self, names):
        """Set `synchronous_standby_names`, which takes effect shortly."""
        self.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        self.sql("SELECT pg_reload_conf()")

    def promote(self):
        """Return once this standby takes writes, which wait for no standby of its own."""
        self.wait_for_standbys("")
        assert self.sql(f"SELECT pg_promote(true, {PATIENCE})") == [(True,)]


class PostgresStandby(PostgresServer):
    """A streaming replica."""

    def __init__(self, primary):
        self.settings = primary.settings
        self._primary = primary

    def prepare(self):
        self._copy(self._primary)


def url_of(*servers):
    """A URL that names each of the servers."""
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://postgres@{hosts}/postgres"


@contextlib.contextmanager
def restored(dump, **settings):
    """A fresh cluster, into which a dump was restored."""
    with PostgresServer(**settings) as server:
        command = [
            binaries() / "pg_restore",
            "--no-owner",
            "--single-transaction",
            "-d",
            server.url,
        ]
        subprocess.run(command, input=dump, check=True)
        yield server


def dump_of(server):
    return subprocess.check_output([binaries() / "pg_dump", "--format=custom", server.url])
