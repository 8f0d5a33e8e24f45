import json
import sys

import pytest

from duly.crdt import GCounter, LWWRegister, MalformedState, ORMap, ORSet, PNCounter, dumps, loads
from duly.model.errors import Misuse
from tests.support.sizes import size


def merge_all(*copies):
    for a in copies * 2:
        for b in copies:
            a.merge(b)


def test_an_element_removed_by_both_its_adders_is_not_revived_by_a_third():
    a, b, c = map(ORSet, "abc")
    a.add("z"), c.merge(a), a.remove("z"), b.add("z"), a.merge(b), b.remove("z")
    merge_all(a, c, b)
    assert [*a, *b, *c] == []


def test_crossed_adds_are_held_until_both_removals_are_known():
    a, b, c = map(ORSet, "abc")
    a.add("z"), b.add("z"), c.merge(a), a.remove("z"), a.merge(b), b.remove("z"), b.merge(c)
    assert [*a, *b, *c] == ["z"] * 3
    merge_all(a, b, c)
    assert [*a, *b, *c] == []


@pytest.mark.parametrize("take", [lambda s: s.remove("z"), ORSet.clear])
def test_an_add_outlives_a_removal_that_had_not_seen_it(take):
    a, b = map(ORSet, "ab")
    a.add("z"), b.merge(a), take(b), a.add("z")
    a.merge(b.take_delta()), b.merge(a)
    assert list(a) == list(b) == ["z"]


def test_elements_are_the_same_when_their_json_is():
    s = ORSet("a")
    for element in (1, 1.0, True, "1", {"a": 1, "b": 2}, {"b": 2, "a": 1}):
        s.add(element)
    s.remove(1)
    assert repr(list(s)) == "['1', 1.0, True, {'a': 1, 'b': 2}]"


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize("bad", [float("nan"), {1: 2}, (1,), b"x", CYCLE, ["x" * 2**18]])
def test_what_is_not_bounded_json_is_refused_and_changes_nothing(bad):
    m = ORMap("a")
    m["k"] = 1
    for write in (ORSet("a").add, lambda value: m.set("k", value)):
        with pytest.raises(Misuse):
            write(bad)
    assert m["k"] == 1


def test_a_full_value_refuses_growth_until_something_is_removed():
    m, big = ORMap("a"), "x" * 250_000
    with pytest.raises(Misuse, match="16 MiB"):
        for i in range(100):
            m[str(i)] = big
    m.remove("0")
    m["new"] = big
    assert "new" in m


def test_removed_elements_leave_no_tombstones():
    s = ORSet("a")
    for i in range(2000):
        s.add(i), s.remove(i)
    assert len(dumps(s)) < 150


def test_a_change_to_a_large_set_is_small_to_send_and_to_merge():
    big, small = ORSet("a"), ORSet("b")
    for i in range(size(20_000, drill=100_000)):
        big.add(i)
    big.take_delta(), big.add("x"), big.remove(5)
    assert len(dumps(big.take_delta())) < 256
    big.add("y")
    small.merge(big.take_delta()), small.remove("y"), small.add("z")
    events, previous = [], sys.getprofile()
    sys.setprofile(lambda *event: events.append(None))
    try:
        big.merge(small.take_delta()), big.digest()
    finally:
        sys.setprofile(previous)
    assert len(events) < 500
    assert ("y" in big, "z" in big) == (False, True)


def test_a_later_write_wins_under_a_slow_clock_even_against_what_arrives_late():
    fast, middle, slow = (LWWRegister("n", clock=lambda t=t: t) for t in (900, 500, 1))
    fast.set("fast"), middle.set("middle"), slow.merge(fast), slow.set("slow")
    merge_all(fast, middle, slow)
    assert {fast.value, middle.value, slow.value} == {"slow"}


def test_counters_add_up_even_when_copies_share_a_name():
    a = PNCounter("a", clock=lambda: 1)
    a.increment(5)
    b, c = a.copy(), loads(dumps(a), "a")
    a.increment(), b.decrement(2), c.increment(10)
    merge_all(a, b, c)
    assert a.value == b.value == 14


@pytest.mark.parametrize("amount", [-1, 1.0, True, 2**64])
def test_a_counter_refuses_other_than_whole_amounts(amount):
    with pytest.raises(Misuse):
        GCounter("a").increment(amount)


def test_removing_a_key_spares_only_what_was_added_concurrently():
    a, b = map(ORMap, "ab")
    a.update("k", ORSet, lambda s: s.add("old")), b.merge(a)
    a.remove("k"), b.update("k", ORSet, lambda s: s.add("new"))
    merge_all(a, b)
    assert list(a["k"]) == list(b["k"]) == ["new"]


def test_an_update_that_raises_is_taken_back():
    m = ORMap("a")
    m.update("k", ORSet, lambda s: s.add("kept")), m.take_delta()
    with pytest.raises(ZeroDivisionError):
        m.update("k", ORSet, lambda s: (s.clear(), s.add("x"), 1 / 0))
    assert (list(m["k"]), m.take_delta()) == (["kept"], None)


@pytest.mark.parametrize("earlier", [0, 1])
def test_deltas_alone_keep_a_copy_equal_after_updates_that_raised(earlier):
    a, b = ORMap("a"), ORMap("b")
    for _ in range(earlier):
        a["k"] = "before"
        b.merge(a.take_delta())
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            a.update("s", ORSet, lambda s: (s.add("x"), 1 / 0))
    a["k"] = "after"
    b.merge(a.take_delta())
    assert dumps(a) == dumps(b)


def test_types_do_not_mix():
    m = ORMap("a")
    m.update("k", ORSet, len)
    with pytest.raises(Misuse, match="ORSet, not GCounter"):
        m.update("k", GCounter, GCounter.increment)
    with pytest.raises(Misuse, match="merges only"):
        m.merge(ORSet("a"))


W = "00000000000001.a.0"
GOOD = {
    "v": 1,
    "type": "ORSet",
    "floor": "",
    "seen": {W: [[1, 2]]},
    "writes": {W: [[1, ["7"], ""]]},
}


def test_version_one_is_read():
    assert list(loads(json.dumps(GOOD).encode(), "x")) == [7]


@pytest.mark.parametrize(
    "flaw",
    [
        {"v": 2},
        {"extra": 1},
        {"floor": "z"},
        *({"type": kind} for kind in ("Bag", "ORMap", "GCounter", "LWWRegister")),
        *(
            {"seen": {W: runs}}
            for runs in ([], [[2, 2]], [[1, 2], [2, 3]], [[1, 2**60]], [[True, 2]])
        ),
        *({"writes": {W: [[1, [text], ""]]}} for text in ("{", " 7", "NaN", "[" * 9000)),
        {"writes": {W: [[1, ["7"], ""], [1, ["8"], ""]]}},
    ],
)
def test_a_malformed_state_is_refused(flaw):
    with pytest.raises(MalformedState):
        loads(json.dumps(GOOD | flaw).encode(), "x")


def test_truncated_and_oversized_bytes_are_refused():
    good = json.dumps(GOOD).encode()
    for data in [
        good + b" " * 2**26,
        good.replace(b"7", b"\xff"),
        *(good[:n] for n in range(len(good))),
    ]:
        with pytest.raises(MalformedState):
            loads(data, "x")
