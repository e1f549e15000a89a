"""Open routes for load balancers and supervisors."""

from fastapi import APIRouter

from broker.api import auth, problems
from broker.api.routing import TheRuntime
from broker.errors import Unavailable

router = APIRouter(tags=["Probes"])


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """The process runs."""
    return {"status": "ok"}


@router.get("/readyz", responses=problems.documented({503: "It can't answer from its database"}))
async def is_ready(runtime: TheRuntime) -> dict[str, str]:
    """It can answer from its database."""
    if runtime.stopping:
        raise Unavailable("stopping", "The broker is stopping.")
    if not runtime.is_fresh:
        with auth.without_cause():
            await runtime.catch_up()
    return {"status": "ok"}
