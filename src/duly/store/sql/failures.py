"""The failures that need attention, on every SQL store."""

from collections.abc import Sequence

from duly.store.audit_log import AuditEntry
from duly.store.failures import DISMISSED, MESSAGE_READ, Failure, FailureKind, kind_of
from duly.store.sql.reading import LAST_ID
from duly.store.sql.retention import auditing
from duly.store.sql.script import Database, Script, Statement, load

_SQL = load("duly.store.sql", "failures.sql")


class SqlFailures(Database):
    """The methods of `Failures`."""

    async def failure_counts(self) -> dict[FailureKind, int]:
        return {kind_of(name): count for name, count in await self.select(_SQL["counts"])}

    async def failures(self, kind: FailureKind, after: str | None, limit: int) -> list[Failure]:
        given = after or LAST_ID, limit, kind.name, MESSAGE_READ
        rows = await self.select_many(_SQL["failures"], len(Failure._fields), *given)
        return sorted(map(Failure._make, rows), reverse=True)

    async def dismiss(self, entries: Sequence[AuditEntry]) -> int:
        return await self.transact(_dismissing(entries))


def _dismissing(entries: Sequence[AuditEntry]) -> Script[int]:
    by_id = {entry.operation_id: entry for entry in entries}
    rows = yield Statement(_SQL["dismiss"], (list(by_id), DISMISSED))
    yield from auditing([by_id[row[0]] for row in rows])
    return len(rows)
