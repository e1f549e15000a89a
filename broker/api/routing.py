"""What all routes share."""

import asyncio
from collections.abc import Coroutine
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, Query, Request, Response

from broker.api import auth, problems
from broker.errors import Problem
from broker.instances.listing import Address
from broker.runtime import queries
from broker.runtime.runtime import Runtime


class Json(Response):
    """Routes declare types for OpenAPI, but what our own code built needs no second check."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return content if isinstance(content, bytes) else orjson.dumps(content)


def router(tag: str) -> APIRouter:
    refusals = {
        400: "The body can't be read",
        401: "No valid token",
        403: "The token's scope is too narrow",
        404: "No such thing, or none that the token sees",
        413: "The body is too large",
        422: "A malformed request",
        503: "The broker or its database can't answer now; heed `Retry-After`",
    }
    responses = problems.documented(refusals)
    return APIRouter(prefix="/v1", tags=[tag], responses=responses, route_class=auth.Route)


async def hold[T](request: Request, waiting: Coroutine[Any, Any, T]) -> T:
    """Wait no longer than the caller stays, and answer only if its token is still good."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answer, gone = asyncio.create_task(waiting), asyncio.create_task(hang_up())
    try:
        done, _ = await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        answer.cancel()
        gone.cancel()
    if answer not in done:
        raise Problem(408, "timeout", "The caller hung up.")
    answer.exception()  # seen, even if the check below raises another
    await auth.still_allowed(request)
    return answer.result()


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


async def _address(
    project: queries.Project, zone: queries.Name, instance: queries.Handle
) -> Address:
    return Address(project, zone, instance)


async def _note(body: queries.Noted | None = None) -> str | None:
    return body.note if body else None


TheRuntime = Annotated[Runtime, Depends(_runtime)]
AddressInPath = Annotated[Address, Depends(_address)]
# For an action that needs no body, and takes one with a `note`.
Note = Annotated[str | None, Depends(_note)]
# For a list that has no filters, so that one is refused and not ignored.
NoFilters = Annotated[queries.Request, Query()]
INSTANCE = "/instances/{project}/{zone}/{instance}"
