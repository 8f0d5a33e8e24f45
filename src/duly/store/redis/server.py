"""Sends commands to a server that is checked twice a second, and has replicas confirm writes."""

import math
import time
from enum import Enum, auto
from typing import Any, TypeAlias

import hiredis
from msgspec import msgpack
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from duly.store.redis import replicas
from duly.store.redis.address import Address
from duly.store.redis.history import Era, History
from duly.store.redis.safety import Evictions, Facts, check_server, read_info
from duly.store.redis.scripts import load_script

Command: TypeAlias = tuple[str | bytes | int, ...]

CHECK_SECONDS = 0.5


class Confirm(Enum):
    """What a replica must have before a command's reply is returned."""

    NOTHING = auto()
    OWN_WRITES = auto()
    # Also what the command found. "This key is stored already" acknowledges an earlier write,
    # which may never have been confirmed.
    ALL_WRITES = auto()


class Server:
    """What is known of the server behind a pool. A check rides on the next command that is sent."""

    def __init__(self, address: Address, history: History) -> None:
        self._address = address
        self._history = history
        self._evictions = Evictions(address.label)
        self._replicas = replicas.Replicas(address.label)
        self._checked_at = -math.inf
        self._allows_config = True

    def distrust(self) -> None:
        """Check before the next command."""
        self._checked_at = -math.inf

    def takes_plain_writes(self, since: float) -> bool:
        """Whether it has passed a check of late and `since` then, and no replica confirms writes."""
        fresh = self._checked_at > max(since, time.monotonic() - CHECK_SECONDS)
        return fresh and not (self._replicas.online or self._replicas.refusal)

    async def send(self, connection: AbstractConnection, command: Command, confirm: Confirm) -> Any:
        """Return a command's reply. `ResponseError` and `StoreError` leave no reply unread."""
        writing = confirm is not Confirm.NOTHING
        stale = time.monotonic() - self._checked_at >= CHECK_SECONDS
        # A new connection may lead to a server that has come back with other settings.
        if stale or not connection.is_connected or (writing and self._replicas.refusal):
            await self._check(connection)
            if writing and (refusal := self._replicas.refusal):
                raise refusal
        if not (writing and self._replicas.online):
            await connection.send_packed_command(packed(command))
            return await connection.read_response()
        commands = [command]
        if confirm is Confirm.ALL_WRITES:
            # WAIT covers the stream up to this connection's last write. A message counts as one,
            # and costs neither memory nor a sync of the append-only file.
            commands.append(("PUBLISH", f"{self._address.prefix}:confirm", ""))
        commands.append(("WAIT", 1, round(replicas.WAIT_SECONDS * 1000)))
        reply, *_, confirmed = map(_unless_error, await _pipeline(connection, commands))
        if not confirmed:
            raise self._replicas.unconfirmed()
        return reply

    async def _check(self, connection: AbstractConnection) -> None:
        address, asked_at = self._address, time.monotonic()
        commands: list[Command] = [("INFO",), ("HMGET", address.meta, "replica", "server", "eras")]
        if self._allows_config and not address.volatile:
            commands.append(("CONFIG", "GET", "appendfsync"))
        info, notes, *config = await _pipeline(connection, commands)
        self.distrust()  # until the server has passed
        facts = read_info(_unless_error(info))
        match config:
            case [[_, bytes(appendfsync)]]:
                facts["appendfsync"] = appendfsync.decode()
            case [_]:
                self._allows_config = False
        self._evictions.observe(facts)
        check_server(facts, address)
        if address.sentinels and facts.get("role") != "master":
            raise exceptions.ConnectionError("the server that the Sentinels name is now a replica")
        # If the key is not Duly's, opening the store says so.
        note, server, eras = notes if isinstance(notes, list) else (None, None, None)
        noted = await self._note_era(connection, facts, server, eras)
        if not address.volatile:
            note = (note or b"").decode(errors="replace")
            if (following := self._replicas.observe(facts, note)) != note:
                # A server that refuses this refuses every write, and reads should go on.
                text = load_script("note_replica").text
                await _pipeline(connection, [("EVAL", text, 1, address.meta, following)])
        if noted:  # or else it may begin to take writes at any moment
            self._checked_at = asked_at

    async def _note_era(
        self, connection: AbstractConnection, facts: Facts, server: bytes | None, eras: Any
    ) -> bool:
        """Begin an era if another server wrote last. Return `False` if this one refuses to."""
        if (run := facts.get("run_id", "").encode()) != server:
            text = load_script("note_server").text
            [eras] = await _pipeline(connection, [("EVAL", text, 1, self._address.meta, run)])
            if isinstance(eras, exceptions.ResponseError):
                return False
        if eras:
            self._history.enter(msgpack.decode(eras, type=list[Era]))
        return True


def packed(*commands: Command) -> list[bytes]:
    """Encode commands. redis-py would first copy and check each argument in Python."""
    return [hiredis.pack_command(command) for command in commands]  # type: ignore[arg-type]


async def _pipeline(connection: AbstractConnection, commands: list[Command]) -> list[Any]:
    """Send commands in one round trip, and return the reply or the error of each."""
    await connection.send_packed_command(packed(*commands))
    replies = []
    for _ in commands:
        try:
            replies.append(await connection.read_response())
        except exceptions.ResponseError as error:
            replies.append(error)
    return replies


def _unless_error(reply: Any) -> Any:
    if isinstance(reply, exceptions.ResponseError):
        raise reply
    return reply
