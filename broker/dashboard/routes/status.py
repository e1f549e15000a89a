"""Sources, masters and events."""

from urllib.parse import urlencode

from fastapi import Response

from broker.auth import visibility
from broker.dashboard import pages
from broker.events import timeline
from broker.events.types import EventType
from broker.instances import fixes, sources
from broker.minions import masters
from broker.runtime import queries

router = pages.router()


@router.get("/sources")
async def show_sources(page: pages.Reading) -> Response:
    return await page.show(
        "sources.html",
        sources=await page.runtime.read(sources.describe, page.who),
        removed_projects=await page.runtime.read(sources.describe_removed, page.who),
        masters=await page.runtime.read(masters.describe, page.who),
        doctor={source.name: fixes.doctor(source) for source in page.runtime.settings.sources},
        speed=page.runtime.settings.compute.speed,
    )


@router.post("/masters/{name}/forget")
async def forget_master(page: pages.Administering, name: queries.MinionId) -> Response:
    await masters.forget(page.runtime, page.who, name)
    return pages.go_to("/sources", f"Forgot {name}.")


@router.get("/events")
async def show_events(page: pages.Reading) -> Response:
    window = page.filters(timeline.Window)
    return await page.show(
        "events.html",
        window=window,
        timeline=await page.runtime.read(timeline.read, page.who, window),
        export=f"/v1/events/export?{urlencode(window.filters(), doseq=True)}",
        types=list(EventType),
        sources=visibility.sources(page.runtime.settings, page.who),
    )
