"""Puts the HTTP application together."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version

import orjson
from fastapi import FastAPI, Response
from starlette.types import ASGIApp

from broker.api import metrics, problems
from broker.api.auth import Authenticator
from broker.api.guard import Guard
from broker.api.routes import instances, keys, probes, ssh, status, tokens, waiting, webhooks
from broker.api.routing import Json
from broker.instances.refresh import Refresher
from broker.runtime.runtime import Runtime
from broker.waits.open_waits import OpenWaits


@asynccontextmanager
async def serving(runtime: Runtime, add_pages: Callable[[FastAPI], None]) -> AsyncIterator[ASGIApp]:
    app = FastAPI(
        title="Bootstrap broker",
        summary="Trusts new Compute Engine VMs for Salt, and waits for them for Terraform.",
        version=version("bootstrap-broker"),
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.runtime = runtime
    app.state.authenticator = authenticator = Authenticator(runtime)
    app.state.waits = waits = OpenWaits(runtime)
    app.state.refresher = Refresher(runtime)
    problems.install(app)
    for routes in (waiting, instances, keys, ssh, status, webhooks, tokens, probes):
        app.include_router(routes.router)
    metrics.install(app)
    add_pages(app)
    _serve_openapi(app)

    with runtime.listening(authenticator.on_changes), runtime.listening(waits.on_changes):
        yield Guard(app, runtime.turns, authenticator)
        await waits.drain()


def _serve_openapi(app: FastAPI) -> None:
    """Anybody may ask for it, and FastAPI would render it on the event loop each time."""

    @cache
    def rendered() -> asyncio.Task[bytes]:
        return asyncio.create_task(asyncio.to_thread(lambda: orjson.dumps(app.openapi())))

    @app.get("/openapi.json", include_in_schema=False)
    async def describe_api() -> Response:
        return Json(await asyncio.shield(rendered()))
