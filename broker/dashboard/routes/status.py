"""Sources, masters and events."""

from fastapi import Response

from broker.dashboard import pages
from broker.events import timeline
from broker.instances import sources
from broker.minions import masters
from broker.model import EventType
from broker.runtime import queries

router = pages.router()


@router.get("/sources")
async def show_sources(visit: pages.Reading) -> Response:
    return visit.show(
        "sources.html",
        sources=await visit.fleet.read(sources.describe, visit.who),
        masters=await visit.fleet.read(masters.describe, visit.who),
        speed=visit.fleet.settings.compute.speed,
    )


@router.post("/masters/{name}/forget")
async def forget_master(visit: pages.Administering, name: queries.MinionId) -> Response:
    await masters.forget(visit.fleet, visit.who, name)
    return pages.go_to("/sources", f"Forgot {name}.")


@router.get("/events")
async def show_events(visit: pages.Reading) -> Response:
    window = visit.filters(timeline.Window)
    return visit.show(
        "events.html",
        window=window,
        timeline=await visit.fleet.read(timeline.read, visit.who, window),
        types=list(EventType),
        sources=sources.visible(visit.fleet.settings, visit.who),
    )
