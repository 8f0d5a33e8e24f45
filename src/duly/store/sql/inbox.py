"""Signals on a SQL store."""

from abc import abstractmethod
from collections.abc import Sequence

from duly.store.inbox import MAX_WAITING, SignalFate, StoredSignal
from duly.store.sql.script import Database, Script, Statement, load

SQL = load("duly.store.sql", "inbox.sql")


class SqlInboxes(Database):
    """The methods of `Inboxes` that the dialects share."""

    @abstractmethod
    def waking(self, operation_id: str) -> Script[None]:
        """See to it that a workflow is due once a signal commits, if it waits for that."""

    def sending(self, signals: Sequence[StoredSignal]) -> Script[list[SignalFate]]:
        """`send`, as a script that can join a larger transaction."""
        answers = []
        for signal in signals:
            answers.append((yield from self._sending(signal)))
        return answers

    async def send(self, signals: Sequence[StoredSignal]) -> list[SignalFate]:
        return await self.transact(self.sending(signals))

    async def signals(
        self, operation_id: str, ids: Sequence[str] | None = None
    ) -> list[StoredSignal]:
        if ids is None:
            return list(
                map(StoredSignal._make, await self.select(SQL["all signals"], operation_id))
            )
        return list(
            map(StoredSignal._make, await self.select(SQL["signals"], operation_id, list(ids)))
        )

    def _sending(self, signal: StoredSignal) -> Script[SignalFate]:
        to = signal.operation_id
        waiting = yield Statement(SQL["signals waiting"], [to])
        if waiting and (waiting[0][0] < MAX_WAITING or signal.at or not signal.name):
            for (at,) in (yield Statement(SQL["insert signal"], signal)):
                if signal.name:
                    yield Statement(SQL["post"], [to, signal.name, at, signal.id])
                    yield from self.waking(to)
                return SignalFate.STORED
        for (fingerprint,) in (yield Statement(SQL["signal with key"], [to, signal.key])):
            return SignalFate.REPLAYED if fingerprint == signal.fingerprint else SignalFate.CONFLICT
        return SignalFate.FULL if waiting else SignalFate.ENDED
