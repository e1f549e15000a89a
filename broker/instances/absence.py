"""Explains why the broker has no VM that answers to a name, and how to have it watch one."""

import ipaddress
import re
from contextlib import suppress

from sqlalchemy import ColumnElement, select

from broker.auth import visibility
from broker.config import Source
from broker.instances import fixes, minion_ids
from broker.instances.advice import Finding
from broker.model import NAME_PATTERN, Principal
from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot


def explain(db: Snapshot, who: Principal, typed: str, answers: ColumnElement[bool]) -> Finding:
    """`answers` selects the VMs that `typed` can mean."""
    gone = select(Instance).where(answers, queries.seen_by(who, Instance.project))
    if vm := db.session.scalar(gone.order_by(Instance.gone_at.desc()).limit(1)):
        return Finding(
            f"{vm.project}/{vm.zone}/{vm.name} was deleted on {vm.gone_at:%Y-%m-%d at %H:%M} UTC, "
            "and no source has selected a VM of that name since."
        )
    with suppress(ValueError):
        return Finding(
            f"No VM that a source selects has the address {ipaddress.ip_address(typed)}."
        )

    sources = visibility.sources(db.settings, who)
    wanted = "; ".join(f"{fixes.labels(each)} in {each.project}" for each in sources) or "nothing"
    detail = (
        f"No source selects a VM called {typed}, as of the last listing. They select: {wanted}."
    )
    places = [(source, *place) for source in sources if (place := _place(source, typed))]
    if not places:
        return Finding(detail)
    source, zone, name = places[0]
    projects = list(dict.fromkeys(source.project for source, _, _ in places))
    if len(projects) > 1:
        shown = 'value[separator="/"](selfLink.segment(-5),zone.basename(),name)'
        search = "; ".join(fixes.locate(project, name, shown) for project in projects)
        return Finding(f"{detail} Find it, and ask again by PROJECT/ZONE/NAME.", search)
    zone = zone or f'"$({fixes.locate(source.project, name, "value(zone.basename())")})"'
    detail += f" If it belongs in {source.name}, label it."
    return Finding(detail, fixes.add_labels(source, zone, name))


def _place(source: Source, typed: str) -> tuple[str | None, str] | None:
    """The zone and the name of the VM that `typed` would be in this source, if any."""
    if re.fullmatch(NAME_PATTERN, typed):
        return None, typed
    found = minion_ids.fill_in(f"{source.project}/<zone>/<name>", typed)
    found = found or minion_ids.parts(source, typed)
    return (found.get("zone"), found["name"]) if "name" in found else None
