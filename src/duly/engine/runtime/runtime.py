"""`Runtime`: the state of an `App`, which the engine's layers and Duly's features work with.

A chore is background work that every worker runs, and that is safe to run twice at once.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from duly.engine.declare.discovery import discover, importing
from duly.engine.declare.gates import check_shared
from duly.engine.runtime.encryption import KeySource, require_encryption
from duly.engine.runtime.hooks import Lifespan
from duly.engine.runtime.session import Framework, Session, Sessions
from duly.engine.runtime.settings import LEASE, StoreChoice
from duly.engine.runtime.writers import attend
from duly.engine.support.meters import Meters
from duly.model.errors import DeclarationError, DulyError, misnamed
from duly.model.isolation import Isolation
from duly.model.retention import Retention
from duly.store import open_store
from duly.store.encrypted import encrypted
from duly.store.port import Store

if TYPE_CHECKING:  # a process that declares nothing need not load what checks a declaration
    from duly.engine.declare.spec import OperationSpec

log = logging.getLogger("duly.worker")


# One step, which returns the seconds until the next.
Chore: TypeAlias = Callable[[Session], Awaitable[float]]


_FIRST_PAUSE = 0.5


_LONGEST_PAUSE = 10


async def keep_doing(chore: Chore, session: Session) -> None:
    """Run a chore until cancelled. An error is logged, and the step is tried again."""
    failures = 0
    while True:
        try:
            pause, failures = await chore(session), 0
        except Exception as error:
            # Only Duly's own messages are known to hold no data.
            cause = error if isinstance(error, DulyError) else type(error).__name__
            name = getattr(chore, "__qualname__", type(chore).__name__)
            log.log(
                logging.DEBUG if failures else logging.ERROR, "chore %s failed: %s", name, cause
            )
            pause, failures = min(_FIRST_PAUSE * (1 + failures), _LONGEST_PAUSE), failures + 1
        await asyncio.sleep(pause)


class Runtime:
    """An app's declared types and settings, and its open store on each event loop."""

    def __init__(self, choice: StoreChoice) -> None:
        self.url = choice.declared  # the command line's `--store` replaces it
        self.create_store = True  # a command that only reports turns this off
        self.lease: float = LEASE
        self.connections: int | None = None
        self.keys = KeySource()
        self.retention = Retention()
        self.around_attempt: Callable[[Any], Any] | None = None
        self.lifespan: Lifespan | None = None
        self.include: list[str] = []  # the modules that are yet to be imported
        self.isolation = Isolation()
        self.meters = Meters()
        self.chores: list[Chore] = []
        self.features: dict[type, Any] = {}  # what was added to the app, by its class
        self.modules: set[str] = set()  # those whose import declared something
        self.framework: Framework | None = None
        self._followed: str | None = None  # the framework's URL, as last seen
        self._choice = choice
        self._discovering = threading.RLock()
        self._specs: dict[str, OperationSpec] = {}
        self._sessions = Sessions(self._open)

    @property
    def specs(self) -> Mapping[str, "OperationSpec"]:
        """The declared types by name, with those of the modules that the app includes."""
        if self.include:
            with self._discovering:
                for name in list(self.include):
                    discover(name)
                self.include = []
        return self._specs

    def declare(self, new: "OperationSpec") -> None:
        """Add a type, unless its name or its route is taken."""
        for old in self._specs.values():
            taken = f"{old.module}.{old.qualname} has it already"
            if old.name == new.name:
                raise DeclarationError(
                    f'the name "{new.name}" is used twice: {taken}; give {new.qualname} another'
                )
            if old.route and new.route and old.route.pattern == new.route.pattern:
                raise DeclarationError(
                    f'the route "{new.route}" is used twice: {taken}; give "{new.name}" another'
                )
        check_shared(new.name, new.gates, ((old.name, old.gates) for old in self._specs.values()))
        self._specs[new.name] = new
        self.modules.add(importing())

    def named(self, name: str) -> "OperationSpec":
        """Return a declared type, or refuse the name with the nearest one."""
        if name not in self.specs:
            raise misnamed("operation", name, self.specs, "this app declares")
        return self.specs[name]

    def session(self) -> Awaitable[Session]:
        """Return the running loop's session, which opens on first use."""
        if self.framework and self.url is None and (url := self.framework.url()) != self._followed:
            self._followed = url
            self.close_everywhere()
        return self._sessions.get()

    def session_on(self, loop: asyncio.AbstractEventLoop | None) -> Session | None:
        """Return a loop's session to any thread, if it is open and no framework may replace it."""
        return None if self.framework or loop is None else self._sessions.on(loop)

    async def store(self) -> Store:
        """Return the running loop's open store."""
        return (await self.session()).store

    async def resources(self, session: Session) -> Any:
        """Return what the app's `lifespan` yields."""
        return None if self.lifespan is None else await self.lifespan.resources(session)

    @property
    def has_lifespan(self) -> bool:
        """Whether there are resources to enter."""
        return self.lifespan is not None

    @contextmanager
    def using(self, url: str) -> Iterator[Sessions]:
        """Use another store for a while, whatever is open already, and yield its sessions."""
        before = self.url, self._sessions
        self.url, self._sessions = url, Sessions(self._open)
        try:
            yield self._sessions
        finally:
            self.url, self._sessions = before

    def count_user(self, change: int) -> int:
        """Count a block that keeps the running loop's store open, or its end, and return the sum."""
        return self._sessions.count_user(change)

    async def close(self) -> None:
        """Close the running loop's session."""
        await self._sessions.close()

    @property
    def is_open(self) -> bool:
        """Whether the store has been opened since `close_everywhere`."""
        return self._sessions.used

    def close_everywhere(self) -> list[Future[None]]:
        """Begin to close the session of every running loop. The next call opens a new one."""
        return self._sessions.close_all()

    async def _open(self) -> Session:
        _ = self.specs
        url = self._choice.url(self.url or self._followed)
        keyring = await self.keys.keyring()
        bare = await open_store(url, create=self.create_store)
        if keyring and self.create_store:  # so a command that only reports changes nothing
            await require_encryption(bare)
        store = await encrypted(bare, keyring, create=self.create_store)
        session = Session(store, self.lease, self.connections, self.meters)
        session.framework = self.framework
        if keyring:
            session.spawn(attend(session, keyring.ids[0]))
        return session
