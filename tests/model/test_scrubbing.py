import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from duly import Fail, Reject
from duly.model.failure import describe, format_traceback
from duly.model.scrub import MAX_TEXT, printable, scrub

SECRET = "sk_live_9QZ7XW5VK3JH1"


def caught(call):
    with pytest.raises(BaseException) as raised:
        call()
    return raised.value


@pytest.mark.parametrize(
    "spell", [str, repr, json.dumps, quote, str.upper, lambda s: repr(s.encode())]
)
def test_a_secret_is_removed_however_it_is_spelled(spell):
    text = scrub(f"got {spell('pä ss/' + chr(10) + 'wörd')} back", ["pä ss/\nwörd"])
    assert text.replace("'", "").replace('"', "") in ("got [redacted] back", "got b[redacted] back")


@given(st.text("ABCDEF0123", min_size=8, max_size=60), st.integers(0, 52), st.integers(8, 60))
def test_any_eight_characters_of_a_secret_count_as_the_secret(secret, start, length):
    start %= len(secret) - 7
    assert scrub(f"<{secret[start : start + length]}>", [secret]) == "<[redacted]>"


def test_a_short_secret_is_removed_as_a_word_only():
    assert scrub("cvc 123, order 91234", ["123", ""]) == "cvc [redacted], order 91234"


@pytest.mark.parametrize("before", range(MAX_TEXT // 2 - 12, MAX_TEXT // 2))
def test_shortening_leaves_no_piece_of_a_secret(before):
    assert "Q" not in scrub("." * before + "QQQQQQ" + "." * 50_000, ["QQQQQQ"])


@pytest.mark.parametrize("unit", ["1 ", "\0", "\ud800"], ids=ascii)
def test_the_result_is_bounded_and_storable(unit):
    text = scrub(unit * 4000, ["1"])
    assert 0 < len(text.encode()) <= MAX_TEXT and "\0" not in text


@given(st.text(st.characters()))
def test_printable_text_cannot_forge_a_line(text):
    assert printable(text).isprintable()


def test_a_traceback_shows_causes_notes_and_groups_without_the_secret():
    def charge():
        try:
            {}[SECRET]
        except KeyError as cause:
            inner = OSError(SECRET[5:])
            inner.add_note(SECRET)
            raise ExceptionGroup(SECRET, [inner]) from cause

    text = format_traceback(caught(charge), [SECRET])
    assert all(word in text for word in ("KeyError", "OSError", "ExceptionGroup", "in charge"))
    assert "9QZ7" not in text


def test_a_pydantic_error_loses_its_input_even_when_nothing_marks_it():
    error = caught(lambda: TypeAdapter(dict[str, int]).validate_python({"amount": SECRET}))
    for text in (describe(error, []).message, format_traceback(error, [])):
        assert "amount" in text and "9QZ7" not in text


@pytest.mark.parametrize("signal", [Reject, Fail])
def test_a_handlers_own_code_and_message_are_scrubbed(signal):
    error = describe(signal(f"bad.{SECRET}", message=f"no {SECRET}"), [SECRET])
    assert (error.code, error.message) == ("bad.[redacted]", "no [redacted]")


def test_an_unprintable_exception_that_causes_itself_is_described():
    class Broken(Exception):
        def __str__(self):
            raise RuntimeError

    error = Broken()
    error.__cause__ = error
    assert "Broken" in describe(error, []).message
    assert "Broken" in format_traceback(error, [])
