"""The reference's example bodies, built as its page builds them, and the words of refusals."""

from collections import defaultdict

from tests.hooks.endpoints import Hook
from tests.support.broker import PROJECT
from tests.support.receiver import LOOPBACK


def example(schema, document):
    if "$ref" in schema:
        return example(document["components"]["schemas"][schema["$ref"].split("/")[-1]], document)
    if given := schema.get("examples") or schema.get("enum"):
        return given[0]
    if "default" in schema and schema["default"] not in (None, []):
        return schema["default"]
    if "anyOf" in schema:
        return example(schema["anyOf"][0], document)
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {})
            return {name: example(field, document) for name, field in fields.items()}
        case "array":
            return [example(schema["items"], document)]
        case "integer" | "number":
            return schema.get("minimum", 0)
        case "boolean":
            return True
    return "2027-01-02T10:00:00Z" if schema.get("format") == "date-time" else "string"


def test_every_example_body_is_accepted(start_broker, receiver):
    broker = start_broker(webhooks=LOOPBACK)
    document = broker.get("/openapi.json")
    places = {"endpoint": Hook(broker, receiver.url).id, "action": "approve", "project": PROJECT}
    refused = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                body = example(schema, document)
                if "url" in body:
                    body["url"] = receiver.url
                target = path.format_map(defaultdict(lambda: PROJECT, places))
                answer = broker.http.request(method, target, json=body)
                refused[f"{method} {path}"] = answer.status_code in (400, 422) and answer.text
    assert len(refused) > 10
    assert {route: why for route, why in refused.items() if why} == {}


def test_a_malformed_name_is_refused_in_words(broker):
    for refusal, words in [
        (broker.http.post("/v1/tokens", json={"name": "my ci", "scope": "read"}), "64 letters"),
        (broker.http.delete("/v1/tokens/my ci"), "64 letters"),
        (broker.http.get("/v1/instances?name=Web"), "lower-case letters"),
        (broker.http.get("/v1/instances?label=role"), "KEY=VALUE"),
    ]:
        assert refusal.status_code == 422
        assert words in refusal.json()["detail"]
        assert "^" not in refusal.text
