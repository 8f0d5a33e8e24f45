"""Walking and swapping what users have stored."""

from duly.model.ids import new_id
from duly.model.states import State
from duly.store.inbox import StoredSignal
from duly.store.parts import PAGE, RowKind, Swap
from duly.store.port import Document, Key, ScheduleChange, stamp
from duly.store.schedules import ScheduleRow
from tests.store.driver import admit, claim, read, settle, start

OLD = '"' + "é" * 30 + '"'


async def fill(store):
    """One row of each kind. Returns the key of each."""
    ended = await start(store, value=None, key=Key("digest", "print", None))
    await settle(store, ended, outcome=OLD, answer=OLD, data=OLD, error=OLD)
    retried = await start(store, value=None)
    await settle(store, retried, State.RETRY_SCHEDULED, error=OLD, delay=10**10)
    running = await start(store, value=OLD, value_view="view")
    await store.save(running.id, 1, OLD)
    await store.note_progress([(running.id, 1, OLD)])
    signal = StoredSignal(running.id, new_id(), "go", "key", "print", "me", None, OLD, None)
    await store.send([signal])
    await store.write_document(Document("registry.r", "näme", OLD))
    row = ScheduleRow("daily", "job", 1, "stamp", "{}", OLD)
    await store.change_schedules([ScheduleChange(row.id, None, row)])
    return {
        **dict.fromkeys((RowKind.VALUE, RowKind.SAVED, RowKind.PROGRESS), (running.id,)),
        **dict.fromkeys((RowKind.OUTCOME, RowKind.ANSWER, RowKind.ERROR), (ended.id,)),
        RowKind.LATEST_ERROR: (retried.id,),
        RowKind.SIGNAL: (running.id, signal.id),
        RowKind.RECORD: (ended.id, 3),
        RowKind.SCHEDULE: ("daily",),
        RowKind.DOCUMENT: ("registry.r", "näme"),
    }


async def walked(store, kind, *marks):
    return {each.key: each async for page in store.walk_parts(kind, marks) for each in page}


async def test_each_kind_of_row_is_found_and_swapped_only_from_what_it_holds(store):
    keys = await fill(store)
    assert keys.keys() == set(RowKind)
    (running, signal), (ended,) = keys[RowKind.SIGNAL], keys[RowKind.OUTCOME]
    before = await read(store, running)

    for kind, key in keys.items():
        [glimpse] = (await walked(store, kind, "other", "éé")).values()
        old = (await store.read_parts(kind, [key]))[key]
        assert (glimpse.key, old[0]) == (key, OLD)
        assert OLD.startswith(glimpse.beginnings[0])
        assert glimpse.size >= len(OLD)
        new = tuple(text and f"{kind} {at}" for at, text in enumerate(old))
        assert await store.swap_parts(kind, [Swap(key, old, new)]) == 1
        assert await store.swap_parts(kind, [Swap(key, old, old)]) == 0
        assert await store.swap_parts(kind, [Swap((new_id(), *key[1:]), new, old)]) == 0

    payloads = await store.payloads([running, ended])
    assert (payloads[running].value, payloads[running].value_view) == ("value 0", "value 1")
    assert (payloads[ended].outcome, payloads[ended].outcome_view) == ("outcome 0", None)
    assert payloads[ended].answer == "answer 0"
    assert (await read(store, ended)).error == "error 0"
    assert (await read(store, *keys[RowKind.LATEST_ERROR])).error == "latest_error 0"
    assert await store.saved(running) == "saved 0"
    after = await read(store, running)
    assert (after.progress, after.fence, after.due) == ("progress 0", before.fence, before.due)
    [sent] = await store.signals(running, [signal])
    assert (sent.name, sent.value, sent.value_view) == ("go", "signal 0", None)
    assert (await store.schedules(["daily"]))["daily"][3:] == ("stamp", "{}", "schedule 0")
    [document] = await store.documents("registry.r")
    assert (document.body, document.version) == ("document 0", 1)
    assert await store.document_stamps("registry.r") == {"näme": stamp(document)}


async def test_a_walk_crosses_pages(store):
    ids = await admit(store, PAGE * 2 + 1)
    assert sorted(await walked(store, RowKind.VALUE)) == [(each,) for each in sorted(ids)]


async def test_a_walk_finds_the_marked_records_of_a_long_journal(store):
    held = await start(store)
    for _ in range(15):
        assert await settle(store, held, State.RETRY_SCHEDULED, data='{"mark":1}')
        [held] = await claim(store)
    found = await walked(store, RowKind.RECORD, '"mark"')
    assert sorted(found) == [(held.id, sequence) for sequence in range(3, 33, 2)]
