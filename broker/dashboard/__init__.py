"""The dashboard: server-rendered pages that call the same functions as the API."""

from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import Scope

from broker.dashboard import pages
from broker.dashboard.routes import (
    fleet,
    host_keys,
    incident,
    instance,
    review,
    sign_in,
    status,
    tokens,
    webhooks,
)
from broker.errors import Problem


def install(app: FastAPI) -> None:
    for routes in (fleet, review, incident, instance, host_keys, status, webhooks, tokens, sign_in):
        app.include_router(routes.router)
    app.mount("/static/swagger", _Assets(packages=[("fastapi_swagger", "resources")]))
    app.mount("/static", _Assets(packages=[(__name__, "static")]))
    for kind in (HTTPException, Exception):
        _show_people_a_page(app, kind)


def _show_people_a_page(app: FastAPI, kind: type[Exception]) -> None:
    """For errors that no route handles, such as an unknown address. Programs still get JSON."""
    as_json: Any = app.exception_handlers[kind]

    @app.exception_handler(kind)
    async def answer(request: Request, error: Exception) -> Response:
        document: Response = await as_json(request, error)
        if "text/html" not in request.headers.get("accept", "") or request.url.path[:4] == "/v1/":
            return document
        problem = Problem(document.status_code, "", orjson.loads(bytes(document.body))["detail"])
        if problem.status in (404, 405):
            problem = Problem(404, "not_found", "There is no page at this address.")
        return pages.explain(request, problem)


class _Assets(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # Browsers may keep a file, but ask whether it changed, so an upgrade shows at once.
        response.headers["Cache-Control"] = "no-cache"
        return response
