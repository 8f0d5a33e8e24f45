"""Holds Duly's aiokafka connections to the address guard, and keeps them out of the logs.

aiokafka has no hook for dialling, so its connection class is replaced. The replacement and the
log filter act only where `DIALLER` is set, which a producer's tasks inherit, so a program's own
use of aiokafka is unchanged.
"""

import asyncio
import logging
import ssl
from contextvars import ContextVar
from typing import Any

import aiokafka.conn  # type: ignore[import-untyped]

from duly.delivery import addresses


class Dialler:
    """Stands in for the event loop of a connection, and dials only checked addresses."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Why a connection last failed, which aiokafka logs and does not raise.
        self.fault: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    async def create_connection(
        self, protocol: Any, host: str, port: int, *, ssl: ssl.SSLContext | None
    ) -> Any:
        """Connect to the first address that answers; a certificate must still match `host`."""
        failure = OSError("the name has no address")
        for address in await addresses.resolve(host, port):
            try:
                return await self._loop.create_connection(
                    protocol, address, port, ssl=ssl, server_hostname=host if ssl else None
                )
            except OSError as error:
                failure = error
        raise failure


DIALLER: ContextVar[Dialler | None] = ContextVar("duly.kafka.dialler", default=None)


class _Connection(aiokafka.conn.AIOKafkaConnection):  # type: ignore[misc]
    async def connect(self) -> Any:
        dialler = DIALLER.get()
        if dialler is None:
            return await super().connect()
        self._loop = dialler
        try:
            return await super().connect()
        except Exception as error:
            dialler.fault = error
            # Any other kind of error would end the producer's background tasks.
            raise OSError("no connection") from None


def _is_not_ours(_: logging.LogRecord) -> bool:
    """The records of aiokafka quote keys, payloads and whole requests, passwords included."""
    return DIALLER.get() is None


aiokafka.conn.AIOKafkaConnection = _Connection
for _name in ("", ".conn", ".cluster", ".producer.producer", ".producer.sender"):
    logging.getLogger(f"aiokafka{_name}").addFilter(_is_not_ours)
