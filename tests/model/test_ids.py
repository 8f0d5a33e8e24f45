import time
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest

from duly import NotFound
from duly.model.ids import attempt_id, new_id, new_ids, parse_id


def test_ids_are_ascending_canonical_uuid7s_that_carry_the_time():
    before = time.time_ns() // 10**6
    made = [new_id(), *new_ids(10_000), new_id()]
    assert made == sorted(set(made))
    assert all(UUID(text).version == 7 and str(UUID(text)) == text for text in made)
    assert before <= UUID(made[0]).int >> 80 < before + 600_000


def test_threads_never_share_a_stamp():
    with ThreadPoolExecutor(4) as pool:
        assert len({text[:18] for batch in pool.map(new_ids, [50] * 40) for text in batch}) == 2000


def test_an_attempt_id_is_stable_and_its_own():
    assert len({attempt_id(name, n) for name in new_ids(2) for n in (1, 1, 2)}) == 4


def test_an_id_is_read_in_any_spelling_but_only_whole():
    name = new_id()
    assert {parse_id(each) for each in (UUID(name), f" {name.upper()}\n", UUID(name).hex)} == {name}
    with pytest.raises(NotFound, match="whole UUID"):
        parse_id(name[:8])
