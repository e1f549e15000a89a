"""Turns a resource or a refusal into the Compute API's HTTP response."""

import gzip
import re
from collections.abc import Callable

import orjson
from pydantic import ValidationError
from starlette.responses import Response
from starlette.routing import Route

from broker.emulator import masks
from broker.emulator.errors import Refusal, explain
from broker.emulator.gate import Exchange, Gate
from broker.emulator.resources import Json, fingerprint

JSON = "application/json; charset=UTF-8"


def requested_mask(exchange: Exchange) -> masks.Mask:
    query, settings = exchange.request.query_params, exchange.cloud.settings
    text = query.get("fields")
    if not text and settings.dollar_fields == "honoured":
        text = query.get("$fields")
    if not text and settings.field_mask_header == "honoured":
        # The header also takes protobuf's spelling, such as next_page_token.
        header = exchange.request.headers.get("x-goog-fieldmask", "")
        text = re.sub(r"_([a-z])", lambda match: match[1].upper(), header)
    return masks.parse(text or "")


def refuse(refusal: Refusal) -> Response:
    body = orjson.dumps(refusal.body(), option=orjson.OPT_INDENT_2)
    return Response(body, refusal.status, media_type=JSON)


def route(
    gate: Gate, verb: str, path: str, method: str, handle: Callable[[Exchange], Json]
) -> Route:
    """A route below a project, whose calls are logged under `method`."""

    def reply(exchange: Exchange) -> Response:
        mask = requested_mask(exchange)
        try:
            resource = masks.apply(mask, handle(exchange))
        except ValidationError as error:
            raise Refusal(400, "invalid", f"Invalid request. {explain(error.errors())}") from None
        compact = exchange.request.query_params.get("prettyPrint") == "false"
        body = orjson.dumps(resource, option=0 if compact else orjson.OPT_INDENT_2)
        tagged = exchange.cloud.settings.etag_header == "sent"
        headers = {"ETag": f'"{fingerprint(resource)}"'} if tagged else {}
        exchange.call.size = len(body)
        # Google documents compression only for a request that names it in both of these.
        asked = exchange.request.headers
        if all("gzip" in asked.get(name, "") for name in ("accept-encoding", "user-agent")):
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        return Response(body, headers=headers, media_type=JSON)

    endpoint = gate.endpoint(method, reply, refuse)
    return Route(f"/compute/v1/projects/{{project}}{path}", endpoint, methods=[verb])
