import itertools
import random
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from duly.seasons.events.event import EventRow
from duly.seasons.files import spool


def test_rows_come_back_by_id_and_repeats_in_their_first_order(monkeypatch):
    monkeypatch.setattr(spool, "MAX_ROWS", 300)
    chance = random.Random(1)
    rows = [EventRow(f"e{chance.randrange(400)}", "ann", -n, n) for n in range(1000)]
    with closing(spool.Spool()) as spooled:
        for at in range(0, 1400, 350):
            spooled.add(rows[at : at + 350])
        batches = list(spooled.batches())
    assert [len(batch) for batch in batches] == [300, 300, 300, 100]
    assert [row for batch in batches for row in batch] == sorted(rows, key=lambda r: r.event_id)


@given(st.lists(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 30)), max_size=12)))
def test_any_runs_merge_as_one_stable_sort_would(monkeypatch, runs):
    monkeypatch.setattr(spool, "_CHUNK_ROWS", 3)
    monkeypatch.setattr(spool, "_CHUNK_EVIDENCE", 20)
    serial = itertools.count()
    runs = [
        [EventRow(name, "ann", next(serial), 0, evidence="1" * size or None) for name, size in run]
        for run in runs
    ]
    with closing(spool.Spool()) as spooled:
        for run in runs:
            spooled.add(run)
        merged = list(itertools.chain(*spooled.batches()))
    assert merged == sorted(itertools.chain(*runs), key=lambda row: row.event_id)
