from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duly.model.errors import Misuse
from duly.model.time import due_time, rfc3339, to_datetime, to_micros

NOON = datetime(2026, 10, 1, 12, tzinfo=timezone(timedelta(hours=3)))


@given(st.datetimes(timezones=st.just(UTC)))
@example(datetime(999, 1, 1, tzinfo=UTC))
@example(NOON)
def test_an_instant_survives_microseconds_and_text(instant):
    assert to_datetime(to_micros(instant, "at")) == instant
    assert datetime.fromisoformat(rfc3339(instant)) == instant


def test_times_are_spelled_in_utc_and_delays_in_microseconds():
    assert rfc3339(NOON) == "2026-10-01T09:00:00.000000Z"
    assert due_time(1.5, None) == due_time(timedelta(seconds=1.5), None) == (1_500_000, None)


@pytest.mark.parametrize("delay", [-1, float("nan"), float("inf"), "5", True, timedelta.max])
def test_a_bad_delay_is_refused(delay):
    with pytest.raises(Misuse, match="delay must be"):
        due_time(delay, None)


@pytest.mark.parametrize(
    ("delay", "at", "words"),
    [
        (1, NOON, "not both"),
        (None, NOON.replace(tzinfo=None), "no time zone"),
        (None, NOON.date(), "must be a datetime"),
        (None, NOON.replace(year=9999), "100 years"),
    ],
)
def test_a_bad_instant_is_refused(delay, at, words):
    with pytest.raises(Misuse, match=words):
        due_time(delay, at)
