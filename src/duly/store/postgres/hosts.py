"""Connects to whichever of a URL's hosts takes writes, and follows a failover."""

import asyncio
import contextlib
import contextvars
import logging
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import asyncpg

from duly.model.errors import DulyError, Misuse, StoreError, StoreUnavailable
from duly.store.postgres.address import UNREADABLE, Address
from duly.store.postgres.errors import cause_of, explain

log = logging.getLogger("duly.store")

T = TypeVar("T")
Connection: TypeAlias = "asyncpg.Connection[Any]"

CALL_SECONDS = 10
DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
)
# How long a host may be silent before the next is tried beside it.
_HEAD_START = 1.0
_PAUSE = 0.5
# Asked, since a pooler may go on reporting the settings of a standby that has been promoted.
_IF_WRITABLE = "SELECT WHERE current_setting('transaction_read_only') = 'off'"
# The host that last took writes, for every store of this process.
_primaries: dict[tuple[str, ...], str] = {}
# The arrays that Duly sends, as rows of asyncpg's look-up of types. That look-up would cost each
# connection more than all else that it does to begin, and is not safe behind a pooler.
_ARRAYS = [
    defaultdict(lambda: None, oid=oid, name=name, ns="pg_catalog", elemtype=item, elemdelim=",")
    for name, oid, item in [
        ("_bool", 1000, 16),
        ("_int4", 1007, 23),
        ("_int8", 1016, 20),
        ("_uuid", 2951, 2950),
    ]
]


class Hosts:
    """Keeps the connections of one store on one host, the primary."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.several = len(address.hosts) > 1
        self.pooled: bool | None = None  # whether there is a pooler in between, once that is known
        # With several, what is left of a call's time goes to saying what each of them did.
        self.timeout = address.connect_timeout or CALL_SECONDS / (2 if self.several else 1)
        self._open: WeakKeyDictionary[Any, tuple[str, Callable[[Any], None]]] = WeakKeyDictionary()
        self._overdue = 0
        self._looking: asyncio.Task[None] | None = None

    @property
    def primary(self) -> str:
        """The host that last took writes, or else the first."""
        return _primaries.get(self.address.hosts, self.address.hosts[0])

    async def connect(self, name: str) -> Connection:
        """Open one connection. Named prepared statements do not survive a pooler."""
        connection = await self._connect(name, prepared=not self.pooled)
        if self.pooled is None:
            try:  # a pooler makes up the process ID that it reports
                same = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
                self.pooled = await connection.execute(same) != "SELECT 1"
            finally:
                if self.pooled is not False:
                    connection.terminate()
            if self.pooled:
                return await self._connect(name, prepared=False)
        return connection

    async def _connect(self, name: str, *, prepared: bool) -> Connection:
        if not self.several:
            return await self._dial(self.primary, name, prepared)
        host, connection = await self._race([self.primary, *self._others()], name, prepared)
        if host != self.primary and self.address.hosts in _primaries:
            log.warning("%s has a new primary, %s", self.address.label, unquote(host))
        _primaries[self.address.hosts] = host
        for other, (at, cut) in list(self._open.items()):
            if at != host:
                del self._open[other]
                cut(other)
        self.track(connection, host, lambda left: left.terminate())
        return connection

    def track(self, connection: T, host: str, cut: Callable[[T], None]) -> None:
        """Cut a connection once another host is the primary, so that no call goes on waiting."""
        self._open[connection] = host, cut

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """While the block is slow, look for a new primary. A frozen one closes no connection."""
        overdue = False

        def worry() -> None:
            nonlocal overdue
            overdue = True
            self._overdue += 1
            self._looking = self._looking or asyncio.create_task(self._look())

        loop = asyncio.get_running_loop()
        alarm = loop.call_later(_HEAD_START, worry, context=contextvars.Context())
        try:
            yield
        finally:
            alarm.cancel()
            self._overdue -= overdue
            if self._looking and not self._overdue:
                self._looking.cancel()
                self._looking = None

    def _others(self) -> list[str]:
        return [host for host in self.address.hosts if host != self.primary]

    async def _look(self) -> None:
        """A primary that is only busy is left alone, unless another host takes writes too."""
        while True:
            with contextlib.suppress(DulyError):
                if all(at == self.primary for at, _ in self._open.values()):
                    (await self._race(self._others(), "duly", False))[1].terminate()
                (await self._connect("duly", prepared=False)).terminate()
            await asyncio.sleep(_PAUSE)

    async def _race(
        self, hosts: Sequence[str], name: str, prepared: bool
    ) -> tuple[str, Connection]:
        """Return the first that takes writes. While one is silent, the rest are asked again."""
        won: asyncio.Future[tuple[str, Connection] | None] = asyncio.Future()
        failures: dict[str, Exception] = {}

        async def ask(host: str, failed: asyncio.Event) -> None:
            while not won.done():
                try:
                    connection = await self._dial_writable(host, name, prepared)
                except Exception as error:
                    failures[host] = error
                    failed.set()
                    if len(failures) == len(hosts) and not won.done():
                        won.set_result(None)
                    await asyncio.sleep(_PAUSE)
                else:
                    if won.done():
                        connection.terminate()
                    else:
                        won.set_result((host, connection))

        async def take_turns() -> None:
            async with asyncio.TaskGroup() as group:
                for host in hosts:
                    group.create_task(ask(host, failed := asyncio.Event()))
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_HEAD_START):
                            await failed.wait()

        asking = asyncio.create_task(take_turns())
        try:
            winner = await won
        except asyncio.CancelledError:
            if won.done() and not won.cancelled() and (winner := won.result()):
                winner[1].terminate()
            raise
        finally:
            asking.cancel()
        if winner is None:
            raise self._no_primary(failures)
        return winner

    def _no_primary(self, failures: dict[str, Exception]) -> Exception:
        for error in failures.values():
            known = (
                explain(error, self.address.label) if isinstance(error, DRIVER_ERRORS) else error
            )
            if not isinstance(known, StoreUnavailable):
                return known
        causes = "; ".join(f"{unquote(host)}: {cause_of(why)}" for host, why in failures.items())
        return StoreUnavailable(
            f"{self.address.label} is unavailable, as no host takes writes ({causes}): "
            "start the primary, or promote a standby"
        )

    async def _dial_writable(self, host: str, name: str, prepared: bool) -> Connection:
        async with asyncio.timeout(self.timeout):
            connection = await self._dial(host, name, prepared)
            try:
                if await connection.execute(_IF_WRITABLE) != "SELECT 1":
                    raise StoreUnavailable("it is read-only")
            except BaseException:
                connection.terminate()
                raise
        return connection

    async def _dial(self, host: str, name: str, prepared: bool) -> Connection:
        dsn, label = self.address.dsn_of(host), self.address.label
        try:
            connection = await asyncpg.connect(
                dsn,
                timeout=self.timeout,
                statement_cache_size=100 if prepared else 0,
                max_cached_statement_lifetime=0,
                server_settings={"application_name": name},
            )
        except (asyncio.CancelledError, TimeoutError):
            logging.getLogger("asyncio").addFilter(_worth_logging)  # only now is it needed
            raise
        except asyncpg.ClientConfigurationError as error:
            raise Misuse(f"the URL of {label} cannot be used: {error}") from None
        except ssl.SSLCertVerificationError as error:
            raise StoreError(
                f"the certificate of {label} is not trusted ({error.verify_message}); check the "
                "host in the URL, and give its authority's certificate as sslrootcert=FILE"
            ) from None
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
            raise  # the server went away
        except ssl.SSLError as error:
            raise StoreError(
                f"TLS with {label} failed ({cause_of(error)}); "
                "check sslrootcert, sslcert and sslkey in the URL, which must be PEM files"
            ) from None
        except ValueError:  # its text may quote a piece of the password
            raise Misuse(UNREADABLE) from None
        settings: Any = connection.get_settings()
        settings.register_data_types(_ARRAYS)
        return connection


def _worth_logging(record: logging.LogRecord) -> bool:
    """asyncpg leaves this error in a future of its own when it is cancelled while it connects."""
    error = record.exc_info[1] if record.exc_info else None
    return type(error) is not ConnectionError or str(error) != "unexpected connection_lost() call"
