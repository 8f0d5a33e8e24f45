"""Checks the plain arguments of requests to `Seasons`."""

from duly.model.errors import InvalidValue, Violation
from duly.seasons.events.event import MAX_NAME, check_name

MAX_REASON = 1000


def invalid(name: str, message: str, code: str = "invalid") -> InvalidValue:
    """Return the refusal of the argument `name`."""
    return InvalidValue("the request", [Violation(name, code, message)])


def one_line(text: str, name: str, most: int = MAX_NAME) -> str:
    """Return the argument `name` if it is one line of text, and refuse it otherwise."""
    if not (isinstance(text, str) and text.strip() and text.isprintable() and len(text) <= most):
        raise invalid(name, f"must be one line of 1 to {most:,} characters", "text")
    return text


def whole(number: int, name: str, least: int, most: int) -> int:
    """Return the argument `name` if it is a whole number within the limits."""
    if type(number) is not int or not least <= number <= most:
        raise invalid(name, f"must be a whole number from {least} to {most:,}", "range")
    return number


def named(text: str, name: str, code: str = "invalid") -> str:
    """Return the argument `name` if it can name an event, an account or a reward."""
    try:
        return check_name(text if isinstance(text, str) else "")
    except ValueError as error:
        raise invalid(name, str(error), code) from None
