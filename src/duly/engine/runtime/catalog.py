"""The types that workers have published, beside those that this app declares."""

import msgspec

from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.runtime import Runtime
from duly.model.declared import Bounds, DeclaredType
from duly.model.limit import TENANT
from duly.model.options import Options
from duly.model.time import SECOND
from duly.store.port import Document, Store

_KIND = "type"
_REFRESH = 3600 * SECOND
FORGOTTEN_AFTER = 7 * 86_400 * SECOND


class _Published(msgspec.Struct):
    declared: DeclaredType
    seen: int


def describe(spec: OperationSpec) -> DeclaredType:
    """Return what is published about a type."""
    gates, breaker = spec.gates, spec.gates.breaker
    return DeclaredType(
        spec.queue,
        None if gates.key_of is None else "tenant" if gates.key_of == TENANT else "value",
        callable(gates.key_of) and spec.values.projection.needed,
        Bounds.of(gates.whole),
        Bounds.of(gates.per_key),
        {limit.name: Bounds.of(limit) for limit in gates.named if limit.name},
        None if breaker is None else "key" if breaker.by else "type",
        None if breaker is None else breaker.failures,
        spec.route is not None and spec.deferred,
        spec.ephemeral,
        Options(spec.options.on_end, workflow=spec.options.workflow),
        "isolated" if spec.isolate else "async" if spec.handler.is_async else "thread",
    )


async def catalog(runtime: Runtime, only: str | None = None) -> dict[str, DeclaredType]:
    """Return every known type, or the one. What workers run counts before what this app says."""
    own = {name: describe(it) for name, it in runtime.specs.items() if only in (None, name)}
    documents = await (await runtime.store()).documents(_KIND, only)
    return own | {each.name: _read(each).declared for each in documents}


async def publish(runtime: Runtime, store: Store, now: int) -> None:
    """Write what has changed, and forget the types that no worker has declared for a week."""
    stored = {each.name: each for each in await store.documents(_KIND)}
    for name, spec in list(runtime.specs.items()):
        document, declared = stored.pop(name, None), describe(spec)
        found = _read(document) if document else None
        if found is None or found.declared != declared or now - found.seen >= _REFRESH:
            body = msgspec.json.encode(_Published(declared, now)).decode()
            version = document.version if document else 0
            await store.write_document(Document(_KIND, name, body, version))
    for document in stored.values():
        if now - _read(document).seen > FORGOTTEN_AFTER:
            await store.delete_document(document)


def _read(document: Document) -> _Published:
    return msgspec.json.decode(document.body, type=_Published)
