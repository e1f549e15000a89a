"""Cutting many minions off at once, and keeping their replacements out."""

from fastapi import Response

from broker.dashboard import pages
from broker.dashboard.queries import incident
from broker.dashboard.templating import counted
from broker.errors import Problem
from broker.instances import sources
from broker.keys import pauses
from broker.runtime import queries

router = pages.router()


@router.get("/incident")
async def show_selection(page: pages.Reading) -> Response:
    keys, chosen, refusal = [], incident.Selection(), None
    try:
        chosen = page.filters(incident.Selection)
        keys = await page.runtime.read(incident.approved_keys, page.who, chosen)
    except Problem as problem:  # shown in place, since the page follows what is being typed
        if problem.status != 422:
            raise
        refusal = problem
    return await page.show(
        "incident.html",
        chosen=chosen.given,
        keys=keys,
        refusal=refusal,
        sources=await page.runtime.read(sources.describe, page.who),
    )


@router.post("/sources/{name}/pause")
async def pause(page: pages.Approving, name: queries.Text, note: pages.Note = None) -> Response:
    await pauses.set_paused(page.runtime, page.who, name, True, note)
    return page.go_back(f"Paused {name}. Its new keys are held.")


@router.post("/sources/{name}/resume")
async def resume(page: pages.Approving, name: queries.Text, note: pages.Note = None) -> Response:
    changes = (await pauses.set_paused(page.runtime, page.who, name, False, note))["changes"]
    approved = sum(bool(c["after"] and c["after"]["state"] == "approved") for c in changes)
    return page.go_back(f"Resumed {name}, which approved {counted(approved, 'key')}.")
