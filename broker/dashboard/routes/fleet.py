"""The front page: what needs attention, then the VMs."""

import re
from contextlib import suppress

from fastapi import Response

from broker.dashboard import pages
from broker.dashboard.queries import search
from broker.dashboard.queries.counts import APPROVAL_BANDS
from broker.dashboard.queries.summary import KEY_OVERDUE_AFTER, Overview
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
    found = search.find(page.census, page.who, wanted)
    return page.show(
        "fleet.html",
        wanted=wanted,
        found=found,
        overview=Overview(page.census, page.who, page.runtime.database.clock()),
        approval_bands=APPROVAL_BANDS,
        overdue_after=KEY_OVERDUE_AFTER,
        **await page.runtime.read(_details, page.who, wanted, found),
    )


def _details(
    db: Snapshot, who: Principal, wanted: search.Search, found: search.Found
) -> dict[str, object]:
    return {
        "vms": search.load(db, found.refs),
        "sources": sources.describe(db, who),
        "masters": masters.describe(db, who),
        "endpoints": endpoints.describe(db, who) if who.scope.includes(Scope.ADMIN) else [],
        "absence": None if found.total else _why_absent(db, who, wanted.q),
    }


def _why_absent(db: Snapshot, who: Principal, name: str) -> why.Link | None:
    """A search for a VM that is not here is most likely the question why it is not."""
    if re.fullmatch(MINION_ID_PATTERN, name):
        with suppress(Problem):  # several have the name, and a filter hides them
            answer = why.explain_named(db, who, name)
            return None if answer["instance"] else answer["links"][0]
    return None
