"""Puts the HTTP application together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from broker import dashboard
from broker.api import metrics, problems
from broker.api.auth import Authenticator
from broker.api.cache import InstanceCache, Shortcut
from broker.api.guard import Guard
from broker.api.routes import instances, keys, probes, status, tokens, waiting, webhooks
from broker.instances.refresh import Prompts
from broker.runtime.runtime import Fleet
from broker.waits.open_waits import WaitingRoom


@asynccontextmanager
async def serving(fleet: Fleet) -> AsyncIterator[ASGIApp]:
    app = FastAPI(
        title="Bootstrap broker",
        summary="Trusts new Compute Engine VMs for Salt, and waits for them for Terraform.",
        version=version("bootstrap-broker"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.fleet = fleet
    app.state.authenticator = authenticator = Authenticator(fleet)
    app.state.cache = cache = InstanceCache(fleet)
    app.state.room = room = WaitingRoom(fleet)
    app.state.prompts = Prompts(fleet)
    problems.install(app)
    for routes in (waiting, instances, keys, status, webhooks, tokens, probes):
        app.include_router(routes.router)
    metrics.install(app)
    dashboard.install(app)

    with (
        fleet.listening(authenticator.on_news),
        fleet.listening(cache.on_news),
        fleet.listening(room.on_news),
    ):
        yield Guard(Shortcut(app, cache, authenticator))
        cache.close()
        await room.drain()
