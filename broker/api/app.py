"""Puts the HTTP application together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from broker.api import metrics, problems
from broker.api.auth import Authenticator
from broker.api.guard import Guard
from broker.api.routes import instances, keys, probes, ssh, status, tokens, waiting, webhooks
from broker.instances.refresh import Refresher
from broker.runtime.runtime import Runtime
from broker.waits.open_waits import OpenWaits


@asynccontextmanager
async def serving(runtime: Runtime, add_pages: Callable[[FastAPI], None]) -> AsyncIterator[ASGIApp]:
    app = FastAPI(
        title="Bootstrap broker",
        summary="Trusts new Compute Engine VMs for Salt, and waits for them for Terraform.",
        version=version("bootstrap-broker"),
        docs_url=None,
        redoc_url=None,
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

    with runtime.listening(authenticator.on_changes), runtime.listening(waits.on_changes):
        yield Guard(app, runtime.turns, authenticator)
        await waits.drain()
