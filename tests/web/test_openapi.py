from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from pydantic import BaseModel

from duly.delivery import Published
from duly.web.core.openapi import describe_models


class Problem(BaseModel):
    name: str
    causes: list["Problem"] = []
    labels: dict[str, int] = {}


async def test_the_document_is_valid_and_lists_what_is_reachable(app, local, mounted):
    @app.operation("status", route="DELETE /shelves/{name}")
    async def clear(value: Problem) -> Problem:
        return value

    whole, shut = [(await client.get("/openapi.json")).json() for client in (local, mounted)]
    validate(whole)
    validate(shut)
    assert "/api/v1/operations" in whole["paths"].keys() - shut["paths"].keys()
    assert shut["servers"] == [{"url": "/shop"}]
    shelf = whole["paths"]["/shelves/{shelf}"]
    assert shelf.keys() == {"get", "put", "delete"}
    assert "pageSize" in [parameter["name"] for parameter in shelf["get"]["parameters"]]
    body = shelf["put"]["requestBody"]["content"]["application/json"]["schema"]
    assert "shelf" not in body["properties"]
    cleared = await local.delete("/shelves/7", params={"labels": '{"a": 1}'})
    assert cleared.json() == {"name": "7", "causes": [], "labels": {"a": 1}}


async def test_answers_fit_the_document(app, shop, local):
    document = (await local.get("/openapi.json")).json()
    done, letter = await shop.later.defer_many([{}, {"ending": "crash"}])
    async with app.worker():
        await done.status(30)
        await letter.status(30)
    for method, path, query in [
        ("post", "/now", ""),
        ("post", "/now", "?ending=crash"),
        ("post", "/now", "?ending=a&ending=b"),
        ("post", "/later", ""),
        ("get", "/operations/{id}", ""),
        ("delete", "/operations/{id}", ""),
        ("get", "/api/v1/operations", ""),
        ("get", "/api/v1/operations/{id}", ""),
        ("post", "/api/v1/operations/{id}/replay", ""),
        ("get", "/api/v1/operations/{id}/journal", ""),
        ("get", "/api/v1/audit", ""),
        ("get", "/ready", ""),
    ]:
        for handle in (done, letter):
            answer = await local.request(method, path.format(id=handle.id) + query)
            promised = document["paths"][path][method]["responses"][str(answer.status_code)]
            schema = promised["content"][answer.headers["Content-Type"]]["schema"]
            Draft202012Validator(document | schema).validate(answer.json())


def test_changing_one_description_of_a_model_leaves_the_next_alone():
    describe_models(Published)[1].clear()
    assert "duly.delivery.Published" in describe_models(Published)[1]
