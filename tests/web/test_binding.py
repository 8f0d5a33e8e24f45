import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, Field


async def test_path_query_and_body_make_one_value(mounted):
    query = "pageSize=5&tags=1&tags=true&sizes=3&level=2&fresh=true"
    answer = await mounted.put(f"/shelves/7?{query}", json={"note": "hi", "shelf": 7})
    assert answer.json() == {
        "shelf": 7,
        "pageSize": 5,
        "tags": ["1", "true"],
        "sizes": [3],
        "level": 2,
        "fresh": True,
        "note": "hi",
    }


@settings(max_examples=30)
@given(note=st.text(), tags=st.lists(st.text()), shelf=st.integers())
async def test_a_value_survives_the_url(mounted, note, tags, shelf):
    got = (await mounted.get(f"/shelves/{shelf}", params={"note": note, "tags": tags})).json()
    assert (got["note"], got["tags"], got["shelf"]) == (note, tags, shelf)


@pytest.mark.parametrize(
    ("url", "body", "field"),
    [
        ("/shelves/1", {"shelf": 2}, "shelf"),
        ("/shelves/1?shelf=2", {}, "shelf"),
        ("/shelves/1?pageSize=2", {"pageSize": 3}, "pageSize"),
        ("/shelves/1?note=a&note=b", {}, "note"),
    ],
)
async def test_a_field_with_two_values_is_refused(app, mounted, url, body, field):
    answer = await mounted.put(url, json=body)
    assert answer.status_code == 422
    assert [(v["field"], v["code"]) for v in answer.json()["violations"]] == [
        (field, "conflicting")
    ]
    assert await app.search() == []


async def test_no_alias_lets_the_body_override_the_path(app, mounted):
    class Account(BaseModel, populate_by_name=True):
        name: str = Field(validation_alias=AliasChoices(AliasPath("who", "is"), "login", "user"))

    @app.operation("account", route="POST /accounts/{name}")
    async def account(value: Account) -> Account:
        return value

    assert (await mounted.post("/accounts/ann")).json() == {"name": "ann"}
    for body in ({"who": {"is": "bob"}}, {"login": "bob"}, {"user": "bob"}, {"name": "bob"}):
        assert (await mounted.post("/accounts/ann", json=body)).status_code == 422


async def test_every_violation_is_listed_without_the_input(mounted):
    answer = await mounted.put("/shelves/hunter2?fresh=hunter2", json={"tags": "hunter2"})
    assert {v["field"] for v in answer.json()["violations"]} == {"shelf", "fresh", "tags"}
    assert "hunter2" not in answer.text


@pytest.mark.parametrize("url", ["/now", "/now?customer=acme"])
@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b"{", 400, "value.malformed"),
        (b'{"card": "\xff"}', 400, "value.malformed"),
        (b'{"card": "\\ud800"}', 400, "value.malformed"),
        (b"[]", 422, "value.invalid"),
        (b"[" * 100_000, 422, "value.invalid"),
    ],
    ids=["cut", "bytes", "surrogate", "array", "deep"],
)
async def test_a_bad_body_is_refused(mounted, url, body, status, code):
    answer = await mounted.post(url, content=body)
    assert (answer.status_code, answer.json()["code"]) == (status, code)


async def test_a_mebibyte_fits(local):
    answer = await local.post("/now", json={"customer": "x" * 2**20})
    assert len(answer.json()["customer"]) == 2**20


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 9000000000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n120000\r\n" + b" " * 0x120000 + b"\r\n",
    ],
    ids=["declared", "chunked"],
)
async def test_a_large_body_is_refused_before_it_ends(served, rest):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    writer.write(b"POST /now HTTP/1.1\r\nHost: localhost\r\n" + rest)
    assert (await asyncio.wait_for(reader.readline(), 20)).startswith(b"HTTP/1.1 413")
    writer.close()


async def test_a_literal_path_wins_though_declared_later(app, mounted):
    class Nothing(BaseModel): ...

    assert (await mounted.get("/shelves/top")).status_code == 422

    @app.operation("shelf.top", route="GET /shelves/top")
    async def top(value: Nothing) -> None: ...

    assert (await mounted.get("/shelves/top")).status_code == 204
