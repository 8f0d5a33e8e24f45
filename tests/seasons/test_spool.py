import random
from contextlib import closing

from duly.seasons.events.event import Row
from duly.seasons.files import spool


def test_rows_come_back_by_id_and_repeats_in_their_first_order(monkeypatch):
    monkeypatch.setattr(spool, "MAX_ROWS", 300)
    chance = random.Random(1)
    rows = [Row(f"e{chance.randrange(400)}", "ann", -n, n) for n in range(1000)]
    with closing(spool.Spool()) as spooled:
        for at in range(0, 1400, 350):
            spooled.add(rows[at : at + 350])
        batches = list(spooled.batches())
    assert [len(batch) for batch in batches] == [300, 300, 300, 100]
    assert [row for batch in batches for row in batch] == sorted(rows, key=lambda r: r.event_id)
