import pytest

from duly import DeclarationError
from duly.model.route import Route


def test_a_route_gives_its_fields_and_clashes_whatever_they_are_called():
    route = Route.parse("post /healthy/{a}/x/{b}")
    assert (str(route), route.parameters) == ("POST /healthy/{a}/x/{b}", ["a", "b"])
    assert route.pattern == Route.parse("POST /healthy/{c}/x/{d}").pattern
    assert route.pattern != Route.parse("PUT /healthy/{a}/x/{b}").pattern


@pytest.mark.parametrize(
    "text",
    [
        None,
        "/a",
        "FETCH /a",
        "GET a",
        "GET /a?b",
        "GET /{1}",
        "GET //",
        "GET /{a}/{a}",
        "GET /health/x",
    ],
)
def test_a_bad_or_reserved_route_is_refused(text):
    with pytest.raises(DeclarationError, match="route"):
        Route.parse(text)
