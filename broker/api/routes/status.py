"""How the sources and the masters are doing."""

from typing import Annotated, TypedDict

from fastapi import Response
from pydantic import Field

from broker.api import problems, routing
from broker.api.auth import Admin, Reader, SaltMaster
from broker.api.routing import Json, NoFilters, TheRuntime
from broker.instances import sources
from broker.minions import masters, reports
from broker.model import Scope
from broker.runtime import queries

router = routing.router("Sources and masters")


class Sources(TypedDict):
    sources: list[sources.SourceView]
    removed_projects: Annotated[
        list[sources.SourceView],
        Field(description="Projects that no source names, watched while they have approved keys."),
    ]


class Masters(TypedDict):
    masters: list[masters.MasterView]


class Caller(TypedDict):
    name: str
    scope: Scope


@router.get("/whoami", response_model=Caller)
async def describe_caller(who: Reader, _: NoFilters) -> Response:
    """The name and the scope of the token that asks."""
    return Json({"name": who.name, "scope": who.scope})


@router.get("/sources", response_model=Sources)
async def list_sources(runtime: TheRuntime, who: Reader, _: NoFilters) -> Response:
    """Each source's health, freshness and calls spent."""
    removed = await runtime.read(sources.describe_removed, who)
    return Json({"sources": await runtime.read(sources.describe, who), "removed_projects": removed})


@router.get("/masters", response_model=Masters)
async def list_masters(runtime: TheRuntime, who: Reader, _: NoFilters) -> Response:
    """Each salt-master that has reported: whether it is alive, its lag and its conflicts."""
    return Json({"masters": await runtime.read(masters.describe, who)})


@router.put(
    "/masters/{name}",
    status_code=204,
    responses=problems.documented({409: "The name is taken, or too many masters report"}),
)
async def report_master(
    runtime: TheRuntime, who: SaltMaster, name: queries.MinionId, said: masters.Report
) -> None:
    """The engine's report. Scope `salt`."""
    await masters.report(runtime, who, name, said)


@router.post("/masters/{name}/minions", status_code=204)
async def report_minions(
    runtime: TheRuntime, who: SaltMaster, name: queries.MinionId, said: reports.Report
) -> None:
    """The joins and highstates that a master has seen. Repeating one is harmless. Scope `salt`."""
    await reports.record(runtime, who, name, said)


@router.delete("/masters/{name}", status_code=204)
async def forget_master(runtime: TheRuntime, who: Admin, name: queries.MinionId) -> None:
    """Forget a master that was retired. Scope `admin`."""
    await masters.forget(runtime, who, name)
