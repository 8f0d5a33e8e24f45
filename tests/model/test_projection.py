import json
from dataclasses import dataclass
from typing import Annotated, Any, Generic, NamedTuple, NewType, NotRequired, TypeVar

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    Field,
    Json,
    JsonValue,
    RootModel,
    SecretStr,
    create_model,
    model_serializer,
)
from typing_extensions import ReadOnly, TypeAliasType, TypedDict

from duly import DeclarationError, Sensitive
from duly.model.codec import Codec
from duly.model.projection import Projection

pytestmark = pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")

SECRET = "4111222233334444"
CARD = {"number": SECRET}
Hidden = Annotated[str, Sensitive()]
T = TypeVar("T")


class Card(BaseModel):
    number: Hidden


class Box(BaseModel, Generic[T]):
    item: T


@dataclass
class Crate(Generic[T]):
    item: T


@dataclass
class CardCrate(Crate[Card]):
    pass


@dataclass
class Plain:
    number: Hidden


class Typed(TypedDict):
    number: NotRequired[ReadOnly[Hidden]]


class Pair(NamedTuple):
    password: str


class Chain(BaseModel):
    number: Hidden = ""
    next: "Chain | None" = None


class Tree(RootModel):
    root: "list[Tree] | Card"


class Aliased(BaseModel):
    word: str = Field(alias="password")


class Renaming(BaseModel, populate_by_name=True):
    number: Hidden = Field(alias="n")

    @model_serializer
    def write(self):
        return {"number": self.number, "copy": self.number}


class Shown(BaseModel):
    token: Annotated[int, Sensitive("show")]


Nest = TypeAliasType("Nest", list["Nest"] | Card)


def view(annotation, data, key=b"key"):
    text = Projection(annotation).view(json.dumps(data), key)
    return data if text is None else json.loads(text)


PLACES = [
    (Hidden, SECRET),
    (Hidden | None, SECRET),
    (NewType("Number", Hidden), SECRET),
    (SecretStr, SECRET),
    (Card, CARD),
    (int | Card | None, CARD),
    (Box[Card], {"item": CARD}),
    (Box[Hidden], {"item": SECRET}),
    (Crate[Card], {"item": CARD}),
    (CardCrate, {"item": CARD}),
    (TypeVar("Bound", bound=Card), CARD),
    (Plain, CARD),
    (Typed, CARD),
    (Pair, [SECRET]),
    (Chain, {"next": {"next": CARD}}),
    (Tree, [[[CARD]]]),
    (Nest, [[[CARD]]]),
    (dict[Hidden, int], {SECRET: 1}),
    (Json[Card], json.dumps(CARD)),
    (Aliased, {"password": SECRET}),
    (Renaming, CARD),
    (Shown | create_model("Unmarked", token=str), {"token": f"x{SECRET}"}),
    (create_model("Open", __config__={"extra": "allow"}), {"api_key": SECRET}),
    (Any, [{"headers": {"Authorization": SECRET}}]),
    (JsonValue, [{"a": {"password": SECRET}}]),
]
WRAPPERS = [
    lambda kind, data: (list[kind], [data]),
    lambda kind, data: (tuple[int, kind], [1, data]),
    lambda kind, data: (dict[str, kind], {"k": data}),
    lambda kind, data: (create_model("Inner", inner=(kind | None, None)), {"inner": data}),
]


def assert_hidden(annotation, data):
    codec = Codec(create_model("Value", item=(annotation, ...), name=str), "value")
    text = codec.encode(codec.parse(json.dumps({"item": data, "name": "Ada"})))
    shown = codec.projection.view(text, b"key")
    assert SECRET in text and SECRET not in shown and "Ada" in shown
    secrets = codec.secrets(text, None)
    assert any(SECRET in secret for secret in secrets) and "Ada" not in secrets


@pytest.mark.parametrize(("annotation", "data"), PLACES, ids=lambda given: str(given)[-24:])
def test_sensitive_data_is_stored_but_never_shown(annotation, data):
    assert_hidden(annotation, data)


@given(st.sampled_from(PLACES), st.lists(st.sampled_from(WRAPPERS), max_size=3))
def test_no_nesting_uncovers_sensitive_data(place, wrappers):
    for wrap in wrappers:
        place = wrap(*place)
    assert_hidden(*place)


@pytest.mark.parametrize(
    ("data", "shown"), [(SECRET, "****4444"), ("4242", "****"), (CARD, "****"), (None, None)]
)
def test_a_mask_keeps_the_end_of_long_text_only(data, shown):
    assert view(Annotated[Any, Sensitive("mask")], data) == shown


def test_a_hash_is_equal_for_equal_data_under_one_key_only():
    kind = Annotated[dict, Sensitive("hash")]
    first = view(kind, {"a": 1, "b": 2})
    assert first == view(kind, {"b": 2, "a": 1})
    assert first not in (view(kind, {"a": 1}), view(kind, {"a": 1, "b": 2}, b"other"))


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "db_pwd",
        "X-API-Key",
        "accessToken",
        "secret_array",
        "token_secret",
        "Set-Cookie",
    ],
)
@pytest.mark.parametrize("data", ["text", 123456, ["text"]])
def test_secret_like_names_are_omitted_as_fields_and_as_keys(name, data):
    assert view(dict, {name: data}) == view(create_model("M", **{name: Any}), {name: data}) == {}


def test_counts_flags_and_lookalikes_raise_no_alarm():
    data = {"max_tokens": 5, "tokenCount": 2, "has_password": True, "min_tokens": None}
    data |= {"secretary": "Ada", "tokenizer": "bpe", "key": "k"}
    model = create_model("M", **{name: type(item) for name, item in data.items()})
    assert view(dict, data) == view(model, data) == view(JsonValue, data) == data
    assert view(dict, {"tokens": ["text"]}) == {}


def test_a_mark_overrides_a_name_or_a_secret_type():
    assert view(Shown, {"token": 7}) == {"token": 7}
    assert view(Annotated[SecretStr, Sensitive("mask")], SECRET) == "****4444"


def test_what_was_hidden_when_it_was_stored_stays_a_secret():
    assert Codec(dict, "value").secrets(json.dumps(CARD), "{}") == [SECRET]


def test_an_unknown_mode_is_refused():
    with pytest.raises(DeclarationError, match="omit, hash, mask"):
        Sensitive("hide")
