"""The front page: what needs attention, then the VMs."""

from contextlib import suppress

from fastapi import Response
from pydantic import TypeAdapter, ValidationError

from broker.auth import visibility
from broker.dashboard import pages
from broker.dashboard.queries import attention, held_keys, search, summary
from broker.errors import Problem
from broker.hooks import endpoints
from broker.instances import fixes, sources, why
from broker.minions import masters
from broker.model import Principal, Scope
from broker.ssh import hosts
from broker.store.transaction import Snapshot

DELETED_SHOWN = 5
_CHANGED_HOSTS = hosts.HostListing(changed=True, limit=attention.NAMES_SHOWN)
_VM_NAME = TypeAdapter(why.VmName)

router = pages.router()


@router.get("/")
async def show_fleet(page: pages.Reading) -> Response:
    wanted = page.filters(search.Search)
    return await page.show("fleet.html", **await page.runtime.read(_load, page.who, wanted))


def _load(db: Snapshot, who: Principal, wanted: search.Search) -> dict[str, object]:
    found = search.find(db, who, wanted)
    stages, groups = summary.progress(db, who)
    shows_summary = not wanted.filters and found.page == 1
    deleted = wanted.model_copy(update={"stage": "deleted", "page": 1})
    also_deleted = wanted.q and not wanted.stage and found.page == 1
    return {
        "wanted": wanted,
        "found": found,
        "deleted": search.find(db, who, deleted, DELETED_SHOWN) if also_deleted else None,
        "absence": None if found.total else _why_absent(db, who, wanted.q),
        "stages": stages,
        "groups": groups,
        "troubles": attention.troubles(db.now) if wanted.trouble else {},
        "troubled_vms": list(attention.find(db, who)),
        "first_held": held_keys.find(db, who, held_keys.Review(), attention.NAMES_SHOWN),
        "changed_hosts": hosts.page(db, who, _CHANGED_HOSTS)["host_keys"],
        "sources": sources.describe(db, who),
        "removed_projects": sources.describe_removed(db, who),
        "masters": masters.describe(db, who),
        "endpoints": endpoints.describe(db, who) if who.scope.includes(Scope.ADMIN) else [],
        "shows_summary": shows_summary,
        "approvals": summary.approval_times(db, who) if shows_summary else None,
        "first_steps": None if stages else _first_steps(db, who),
    }


def _why_absent(db: Snapshot, who: Principal, typed: str) -> why.Why | None:
    """Someone who searches for a name and finds nothing wants to know why that VM is missing."""
    # It is no name, or several VMs have it and a filter hides them all.
    with suppress(ValidationError, Problem):
        return why.explain_named(db, who, _VM_NAME.validate_python(typed))
    return None


def _first_steps(db: Snapshot, who: Principal) -> dict[str, object] | None:
    for source in visibility.sources(db.settings, who):
        files = [fixes.SAVE_SCRIPT]
        files += [fixes.save_salt_installer(db, source)] if source.key_attribute else []
        return {
            "source": source,
            "save": "\n".join(files),
            "create": fixes.create(db, source),
            "doctor": fixes.doctor(source),
        }
    return None
