"""The front page: what needs attention, then the VMs."""

import re
from contextlib import suppress

from fastapi import Response

from broker.dashboard import pages
from broker.dashboard.queries import attention, search, summary
from broker.errors import Problem
from broker.hooks import endpoints
from broker.instances import sources, why
from broker.minions import masters
from broker.model import MINION_ID_PATTERN, Principal, Scope
from broker.store.transaction import Snapshot

router = pages.router()


@router.get("/")
async def show_fleet(page: pages.Reading) -> Response:
    wanted = page.filters(search.Search)
    return await page.show("fleet.html", **await page.runtime.read(_load, page.who, wanted))


def _load(db: Snapshot, who: Principal, wanted: search.Search) -> dict[str, object]:
    found = search.find(db, who, wanted)
    shows_summary = not wanted.filters and found.page == 1
    return {
        "wanted": wanted,
        "found": found,
        "absence": None if found.total else _why_absent(db, who, wanted.q),
        "stages": summary.stages(db, who),
        "troubled_vms": list(attention.find(db, who)),
        "sources": sources.describe(db, who),
        "removed_projects": sources.describe_removed(db, who),
        "masters": masters.describe(db, who),
        "endpoints": endpoints.describe(db, who) if who.scope.includes(Scope.ADMIN) else [],
        "shows_summary": shows_summary,
        "groups": summary.groups(db, who) if shows_summary else None,
        "approvals": summary.approval_times(db, who) if shows_summary else None,
    }


def _why_absent(db: Snapshot, who: Principal, name: str) -> why.Link | None:
    """Someone who searches for a name and finds nothing wants to know why that VM is missing."""
    if re.fullmatch(MINION_ID_PATTERN, name):
        with suppress(Problem):  # several have the name, and a filter hides them
            answer = why.explain_named(db, who, name)
            return None if answer["instance"] else answer["links"][0]
    return None
