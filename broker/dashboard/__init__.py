"""The dashboard: server-rendered pages that call the same functions as the API."""

from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from broker.api.routes import ssh
from broker.dashboard.routes import (
    fleet,
    host_keys,
    instance,
    review,
    sign_in,
    status,
    tokens,
    webhooks,
)


def install(app: FastAPI) -> None:
    app.include_router(ssh.router)
    for routes in (fleet, review, instance, host_keys, status, webhooks, tokens, sign_in):
        app.include_router(routes.router)
    app.mount("/static/swagger", _Assets(packages=[("fastapi_swagger", "resources")]))
    app.mount("/static", _Assets(packages=[(__name__, "static")]))


class _Assets(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # Browsers may keep a file, but ask whether it changed, so an upgrade shows at once.
        response.headers["Cache-Control"] = "no-cache"
        return response
