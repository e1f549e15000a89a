"""Explains how far a VM has got: each link of its chain, and a command that fixes a broken one."""

from typing import Annotated, TypedDict

from pydantic import Field
from sqlalchemy import ColumnElement, select

from broker.errors import Problem
from broker.instances import absence, listing, sources, stages, views
from broker.instances.advice import Advice, Finding
from broker.instances.stages import LinkName
from broker.model import KeyState, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot

VmName = Annotated[
    str,
    queries.shaped(
        "[A-Za-z0-9][A-Za-z0-9._:/-]{0,255}",
        "a VM's name, minion id or address, or PROJECT/ZONE/NAME",
        "web-1",
    ),
]


class Link(TypedDict):
    name: LinkName
    ok: bool
    confirmed: Annotated[
        bool, Field(description="False if it is only `ok` because nothing shows it to be broken.")
    ]
    detail: Annotated[str, Field(examples=["The key is held. The VM published another key first."])]
    cure: Annotated[str | None, Field(description="A command that fixes it, or shows more.")]


class Why(TypedDict):
    instance: Annotated[views.Identity | None, Field(description="Null if no source selects it.")]
    stage: Stage
    links: list[Link]
    warnings: list[str]


def explain(db: Snapshot, who: Principal, vm: Instance) -> Why:
    advice = Advice(db, who, vm)
    links = [_link(name, holds, advice.on(name, holds)) for name, holds in stages.links(db, vm)]
    causes = tuple(link["detail"] for link in links if not link["ok"])
    warnings = [warning for warning in advice.warnings() if not warning.startswith(causes)]
    return {"instance": views.identity(vm), "stage": vm.stage, "links": links, "warnings": warnings}


def explain_at(db: Snapshot, who: Principal, address: listing.Address) -> Why:
    return explain(db, who, listing.find(db, who, address))


def explain_named(db: Snapshot, who: Principal, name: str) -> Why:
    query = listing.InstanceFilter().narrow(select(Instance), who)
    found = db.session.scalars(query.where(_answers_to(name)).order_by(Instance.created_at)).all()
    candidates = sorted({f"{vm.project}/{vm.zone}/{vm.name}" for vm in found})
    if len(candidates) > 1:
        detail = f"Several VMs answer to {name}. Name one of: {', '.join(candidates)}."
        for vm in found:
            if any((k.state, k.minion_id) == (KeyState.APPROVED, name) for k in vm.keys.values()):
                why = explain(db, who, vm)
                why["warnings"].append(f"This VM has the approved key. {detail}")
                return why
        raise Problem(409, "ambiguous", detail, candidates=candidates)
    if found:  # until its deletion is confirmed, a VM can share its name with its successor
        return explain(db, who, found[-1])
    link = _link("selected", False, absence.explain(db, who, name, _answers_to(name)))
    warnings = [
        f"{source['name']}: {fault['detail']}"
        for source in sources.describe(db, who)
        for fault in source["faults"]
    ]
    return {"instance": None, "stage": Stage.NOT_SELECTED, "links": [link], "warnings": warnings}


def _answers_to(name: str) -> ColumnElement[bool]:
    if name.count("/") == 2:
        project, zone, handle = name.split("/")
        in_zone = (Instance.project == project) & (Instance.zone == zone)
        return (Instance.ref == name) | (in_zone & (Instance.name == handle))
    named = (Instance.name == name) | (Instance.minion_id == name)
    return named | (Instance.internal_ip == name) if name[:1].isdigit() else named


def _link(name: LinkName, ok: bool, finding: Finding) -> Link:
    detail, cure, confirmed = finding
    return {"name": name, "ok": ok, "confirmed": confirmed, "detail": detail, "cure": cure}
