"""Every error leaves as an RFC 9457 problem document, with a stable `code`."""

from http import HTTPStatus
from typing import Annotated, Any, TypedDict

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, TypeAdapter
from starlette.exceptions import HTTPException

from broker.errors import Problem
from broker.keys.reasons import Refusal

MEDIA_TYPE = "application/problem+json"

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}


class ProblemDocument(TypedDict):
    type: Annotated[str, Field(examples=["about:blank"])]
    title: Annotated[str, Field(examples=["Not Found"])]
    status: Annotated[int, Field(examples=[404])]
    code: Annotated[str, Field(description="Stable.", examples=["unknown_instance"])]
    detail: Annotated[str, Field(description="What went wrong, and what to do.")]


def documented(meanings: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": TypeAdapter(ProblemDocument).json_schema()}}
    return {status: {"description": text, "content": content} for status, text in meanings.items()}


def respond(problem: Problem) -> Response:
    document = {
        "type": "about:blank",
        "title": HTTPStatus(problem.status).phrase,
        "status": problem.status,
        "code": problem.code,
        "detail": problem.detail.encode(errors="replace").decode(),
        **problem.extra,
    }
    return Response(
        orjson.dumps(document), problem.status, _HEADERS.get(problem.status), MEDIA_TYPE
    )


def install(app: FastAPI) -> None:
    @app.exception_handler(Problem)
    async def refused(_: Request, problem: Problem) -> Response:
        return respond(problem)

    @app.exception_handler(Refusal)
    async def against_the_rules(_: Request, refusal: Refusal) -> Response:
        status = 403 if refusal.code == "forbidden" else 409
        return respond(Problem(status, refusal.code, refusal.detail))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        detail = "; ".join(map(_describe, error.errors()[:5]))
        return respond(Problem(422, "invalid_request", f"{detail}. /docs describes every route."))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        response = respond(
            Problem(error.status_code, code, f"{error.detail}. /docs describes every route.")
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def broken(_: Request, __: Exception) -> Response:
        return respond(Problem(500, "internal_error", "The broker failed. Its log has the cause."))


def _describe(error: dict[str, Any]) -> str:
    part, *path = error["loc"]
    where = ".".join(map(str, path))[:100]
    if error["type"] == "extra_forbidden":
        return f"`{where}` is not a known {'field' if part == 'body' else 'parameter'}"
    if error["type"] == "json_invalid":
        return "The body is not valid JSON"
    message: str = error["msg"].removeprefix("Value error, ")
    return f"`{where}`: {message}" if where else f"In the {part}: {message}"
