"""Runs Lua scripts on one store, and notices when Redis has lost that store or some of its past."""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import msgpack
from redis import exceptions

from duly.model.errors import StoreError
from duly.store.formats import FORMAT, check_format, migrating
from duly.store.redis.address import Address
from duly.store.redis.errors import DRIVER_ERRORS, explain
from duly.store.redis.pool import Pool
from duly.store.redis.scripts import load_script
from duly.store.redis.server import Confirm

log = logging.getLogger("duly.store")

# Redis does nothing else while a script runs, so a larger call is split.
MOST_ITEMS = 1000
_MOST_BYTES = 8 * 2**20
_SCANNED = 5000  # keys, in one step of a migration
# A second run of these would not answer for the first, so a broken connection is left to the caller.
_ONCE = frozenset(
    {
        "admit_with",
        "change_schedules",
        "claim",
        "spend",
        "write_document",
        "delete_document",
        "hold",
        "purge",
        "purge_keys",
    }
)
# Every other script that writes waits until a replica has all that it wrote or found.
_CONFIRM = {
    "claim": Confirm.OWN_WRITES,  # so one that finds nothing does not wait
    # Losing a renewal only ends a lease early. Running attempts outlast a replica's absence.
    "renew": Confirm.NOTHING,
}


class ScriptRunner:
    """A script's arguments and its answer each travel as one MessagePack text."""

    def __init__(self, address: Address, *, create: bool) -> None:
        self.address = address
        self.pool = Pool(address)
        self.hash_key = ""
        self._create = create
        self._meta = address.meta
        self._stamp = ""

    async def open(self) -> None:
        """Check the server, and find the store or make it."""
        try:
            await self._open()
        except DRIVER_ERRORS as error:
            raise explain(error, self.address.label) from None

    async def run(
        self, script: str, *arguments: object, decode: Callable[[bytes], Any] = msgpack.decode
    ) -> Any:
        """Run a script, and return its answer."""
        return decode(await self._run(script, msgpack.encode(arguments)))

    async def run_each(self, script: str, items: Sequence[object], *arguments: object) -> list[Any]:
        """Run a script that answers for each of its items, or for the first few, until all are done."""
        answers: list[Any] = []
        while some := items[len(answers) : len(answers) + MOST_ITEMS]:
            packed = msgpack.encode((some, *arguments))
            while len(packed) > _MOST_BYTES and len(some) > 1:
                some = some[: max(1, len(some) * _MOST_BYTES // len(packed))]
                packed = msgpack.encode((some, *arguments))
            answers += msgpack.decode(await self._run(script, packed))
        return answers

    def run_here(self, script: str, *arguments: object) -> Any:
        """Run a script that is safe to repeat, on this thread. `None` leaves it to `run`."""
        history, sha = self.pool.history, load_script(script).sha
        seen, packed = history.commits, msgpack.encode(arguments)
        reply = self.pool.blocking.send("EVALSHA", sha, 1, self._meta, self._stamp, packed)
        if reply is None:
            return None
        history.count(reply[0], seen)
        return msgpack.decode(_joined(*reply[1:]))

    async def _run(self, script: str, packed: bytes) -> bytes:
        history = self.pool.history
        seen = history.commits
        try:
            try:
                commits, *answer = await self._evaluate(script, self._stamp, packed)
            except exceptions.ResponseError as error:
                if not str(error).startswith("OTHERSTORE"):
                    raise
                await self._open()
                seen = history.commits = 0
                commits, *answer = await self._evaluate(script, self._stamp, packed)
        except DRIVER_ERRORS as error:
            raise explain(error, self.address.label) from None
        history.count(commits, seen)
        return _joined(*answer)

    async def _evaluate(self, script: str, *arguments: str | bytes | int) -> Any:
        text, sha, writes = load_script(script)
        confirm = _CONFIRM.get(script, Confirm.ALL_WRITES) if writes else Confirm.NOTHING
        send = partial(self.pool.send, repeat=script not in _ONCE, confirm=confirm)
        try:
            return await send("EVALSHA", sha, 1, self._meta, *arguments)
        except exceptions.NoScriptError:
            return await send("EVAL", text, 1, self._meta, *arguments)

    async def _open(self) -> None:
        """A store that has vanished is made again with its hash key, so keys still match."""
        label = self.address.label
        version, oldest, key = await self._read_meta()
        if not version and self._create:
            if self.hash_key:
                log.error(
                    "%s has come back EMPTY, so all its operations are lost; Duly goes on with an "
                    "empty store; check appendonly, and that nothing runs FLUSHALL",
                    label,
                )
            fresh = self.hash_key or secrets.token_hex(32)
            await self._evaluate("open", FORMAT, fresh)
            await self.pool.check()  # a store has to exist before it can note a replica
            version, oldest, key = await self._read_meta()
        if 0 < version < FORMAT and self._create:
            await self._upgrade()
            version, oldest, key = await self._read_meta()
        check_format(version, oldest, label, create=self._create)
        if self.hash_key not in ("", key):
            raise StoreError(
                f"{label} was emptied and made anew since this process opened it, so idempotency "
                "keys would no longer match; restart this process"
            )
        self.hash_key = key
        self._stamp = key[:8]

    async def _upgrade(self) -> None:
        """Take the store from format 1 to 2, in steps that are each safe to repeat."""
        async with migrating(self.address.label) as progress:
            cursor, steps, keys = b"0", 0, await self.pool.send("DBSIZE")
            while (cursor := await self._evaluate("upgrade", cursor, _SCANNED)) != b"0":
                steps += 1
                progress.doing = f"about {min(steps * _SCANNED, keys):,} of {keys:,} keys scanned"

    async def _read_meta(self) -> tuple[int, int, str]:
        """Return the store's format, which is 0 without one, the oldest allowed, and its hash key."""
        kind = await self.pool.send("TYPE", self._meta)
        if kind == b"none":
            return 0, 0, ""
        if kind == b"hash":
            fields = "version", "oldest", "hash_key"
            version, oldest, key = await self.pool.send("HMGET", self._meta, *fields)
            if version and version.isdigit() and key:
                # Until its migration has ended, a store of format 1 has no `oldest`.
                return (int(version), int(oldest), key.decode()) if oldest else (1, 1, key.decode())
        raise StoreError(
            f"{self.address.label} cannot be used, since the key {self._meta} is not Duly's; "
            "give the URL another prefix or database"
        )


def _joined(start: bytes, pieces: Sequence[bytes] = ()) -> bytes:
    return b"".join([start, *pieces]) if pieces else start
