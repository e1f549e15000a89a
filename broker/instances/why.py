"""Explains how far a VM has got, as a chain of links from "selected by a source" to "ready".

The first broken link is the VM's stage, and comes with a command that fixes it.
"""

import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field
from sqlalchemy import or_, select
from typing_extensions import TypedDict

from broker.config import Source
from broker.errors import Problem
from broker.instances import listing, sources, views
from broker.keys.reasons import KEY_FLAGS, Reason, explain_reasons, fix_for
from broker.minions import diagnosis
from broker.model import MINION_ID_ATTRIBUTE, KeyState, Principal, Stage, has_failed, is_ready
from broker.store.tables import Attribute, Instance, Key, Master
from broker.store.transaction import Snapshot, Transaction

LinkName = Literal[
    "selected", "attributes_enabled", "key_published", "approved", "installed", "joined", "ready"
]

_STAGES: dict[LinkName, Stage] = {
    "selected": Stage.NOT_SELECTED,
    "attributes_enabled": Stage.ATTRIBUTES_DISABLED,
    "key_published": Stage.NO_KEY,
    "approved": Stage.NOT_APPROVED,
    "installed": Stage.NOT_INSTALLED,
    "joined": Stage.NOT_JOINED,
    "ready": Stage.NOT_READY,
}


class Link(TypedDict):
    name: LinkName
    ok: bool
    detail: Annotated[str, Field(examples=["The key is held. The VM published another key first."])]
    cure: Annotated[str | None, Field(description="A command that fixes it, or shows more.")]


class Why(TypedDict):
    instance: Annotated[views.Identity | None, Field(description="Null if no source selects it.")]
    stage: Stage
    links: list[Link]
    warnings: list[str]


def restage(tx: Transaction, vm: Instance) -> None:
    """Work out the columns that follow from a VM's facts, its keys and the masters' reports."""
    approved = _approved_key(vm)
    vm.stage = _stage(vm, _links(tx, vm, on_masters=None))
    vm.joined_at = approved.joined_at if approved else None
    vm.ready = is_ready(vm.guest_status) and (
        not _needs_salt(tx, vm) or (approved is not None and not _must_still_join(tx, approved))
    )
    approvals = [key.approved_at for key in vm.keys.values() if key.approved_at]
    vm.seconds_to_approval = (min(approvals) - vm.created_at).total_seconds() if approvals else None


def explain(db: Snapshot, who: Principal, vm: Instance) -> Why:
    approved = _approved_key(vm)
    on_masters = diagnosis.OnMasters(db, who, approved) if approved else None
    links = list(_links(db, vm, on_masters))
    warnings = list(_warnings(db, vm, on_masters))
    return {"instance": views.identity(vm), "stage": vm.stage, "links": links, "warnings": warnings}


def explain_at(db: Snapshot, who: Principal, address: listing.Address) -> Why:
    return explain(db, who, listing.find(db, who, address))


def explain_named(db: Snapshot, who: Principal, name: str) -> Why:
    """By VM name or minion id."""
    query = listing.InstanceFilter().narrow(select(Instance), who)
    found = db.session.scalars(
        query.where(or_(Instance.name == name, Instance.minion_id == name))
    ).all()
    if len(found) > 1:
        candidates = sorted(f"{vm.project}/{vm.zone}/{vm.name}" for vm in found)
        detail = f"Several VMs answer to {name}. Name one of: {', '.join(candidates)}."
        raise Problem(409, "ambiguous", detail, candidates=candidates)
    if found:
        return explain(db, who, found[0])
    described = sources.describe(db, who)
    wanted = "; ".join(f"{_labels(s['labels'])} in {s['project']}" for s in described)
    link = _broken(
        "selected",
        f"No source selects a VM called {name}, as of the last listing. They select: {wanted}.",
        f"gcloud compute instances add-labels {shlex.quote(name.partition('.')[0])} "
        f"--labels {_labels(described[0]['labels'])} --project {described[0]['project']}"
        if described
        else None,
    )
    warnings = [f"{s['name']}: {fault['detail']}" for s in described for fault in s["faults"]]
    return {"instance": None, "stage": Stage.NOT_SELECTED, "links": [link], "warnings": warnings}


def enable_attributes_command(project: str, zone: str, name: str) -> str:
    return _gcloud("add-metadata", project, zone, name, "--metadata enable-guest-attributes=TRUE")


def relevance(key: Key) -> tuple[bool, bool, bool, datetime]:
    """Of a VM's keys, the greatest is the one that explains why none is approved."""
    return key.state is KeyState.HELD, not key.superseded, key.pinned, key.first_seen_at


def _stage(vm: Instance, links: Iterator[Link]) -> Stage:
    stage = next((_STAGES[link["name"]] for link in links if not link["ok"]), Stage.READY)
    failed = has_failed(vm.guest_status) and stage is not Stage.NOT_SELECTED
    return Stage.FAILED if failed else stage


def _approved_key(vm: Instance) -> Key | None:
    return next((key for key in vm.keys.values() if key.state is KeyState.APPROVED), None)


def _needs_salt(db: Snapshot, vm: Instance) -> bool:
    """A VM that is no minion may still publish a key, until its script has finished."""
    source = db.settings.source(vm.source)
    takes_keys = source is None or bool(source.key_attribute)
    return takes_keys and (vm.is_minion or not is_ready(vm.guest_status))


def _must_still_join(db: Snapshot, key: Key) -> bool:
    if key.joined_at or key.join_excused:
        return False
    return key.installed or any(key.source in s for s in db.session.scalars(select(Master.sources)))


def _links(db: Snapshot, vm: Instance, on_masters: diagnosis.OnMasters | None) -> Iterator[Link]:
    """Without `on_masters`, the links are as right but their words say less."""
    source = db.settings.source(vm.source)
    yield _selected(vm, source)
    if vm.attributes_enabled is False:
        fix = enable_attributes_command(vm.project, vm.zone, vm.name)
        yield _broken("attributes_enabled", "Guest attributes are turned off.", fix)
    elif vm.attributes_enabled or vm.published_at:
        yield _passed("attributes_enabled", "Guest attributes are on.")
    else:
        yield _passed("attributes_enabled", "Compute doesn't say whether guest attributes are on.")
    if _needs_salt(db, vm):
        approved = _approved_key(vm)
        yield (
            _passed("key_published", "It published a key.")
            if vm.keys
            else _silent("key_published", vm)
        )
        yield _approved(vm, approved)
        yield _installed(approved, on_masters)
        yield _joined(vm, approved, on_masters)
    yield (
        _passed("ready", "It reports ready.") if is_ready(vm.guest_status) else _silent("ready", vm)
    )


def _selected(vm: Instance, source: Source | None) -> Link:
    if source is None:
        detail = f"Its source, {vm.source}, is no longer in the settings, and no other selects it."
        return _broken("selected", detail, None)
    if vm.selected:
        return _passed("selected", f"It belongs to the source {source.name}.")
    fix = _gcloud("add-labels", vm.project, vm.zone, vm.name, f"--labels {_labels(source.labels)}")
    return _broken("selected", f"It lost the labels of {source.name}, so it is not read.", fix)


def _silent(name: LinkName, vm: Instance) -> Link:
    """A link that the guest has to make, and hasn't."""
    console = _gcloud("get-serial-port-output", vm.project, vm.zone, vm.name)
    if has_failed(vm.guest_status):
        return _broken(name, f"The VM reports: {vm.guest_status}", console)
    if vm.read_fault:
        return _broken(name, f"It can't be read. {vm.read_fault}", "broker doctor")
    if vm.read_at is None:
        return _broken(name, f"It is {vm.status}, and has not been read yet.", None)
    what = "bootstrap/status as ready" if name == "ready" else "a key"
    detail = f"It is {vm.status}, and has not published {what}. Does it run the guest script?"
    return _broken(name, detail, console)


def _approved(vm: Instance, approved: Key | None) -> Link:
    if approved:
        return _passed("approved", f"Approved by {approved.decided_by or 'the broker'}.")
    if not vm.keys:
        return _broken("approved", "There is no key to approve.", None)
    key = max(vm.keys.values(), key=relevance)
    reasons = [Reason(reason) for reason in key.reasons]
    if key.state is KeyState.HELD:
        detail = f"The key is held. {explain_reasons(reasons)}"
    else:
        detail = f"The key was {key.state} by {key.decided_by or 'the broker'}."
    address = f"{vm.project}/{vm.zone}/{vm.name}"
    return _broken("approved", detail, fix_for(reasons, address, vm.minion_id, key.fingerprint))


def _installed(approved: Key | None, on_masters: diagnosis.OnMasters | None) -> Link:
    if approved is None:
        return _broken("installed", "There is no approved key to install.", None)
    if approved.installed:
        return _passed("installed", "A master has installed it.")
    if not (on_masters and on_masters.masters):
        detail = "No master has reported for this source. Is the engine loaded?"
        return _broken("installed", detail, "broker salt engine > bootstrap_broker.py")
    return _broken("installed", " ".join(on_masters.obstacles()), "broker salt masters")


def _joined(vm: Instance, approved: Key | None, on_masters: diagnosis.OnMasters | None) -> Link:
    if approved and approved.joined_at:
        names = ", ".join(on_masters.joined) if on_masters else "a master"
        return _passed("joined", f"It has joined {names}.")
    if approved and approved.join_excused:
        return _passed("joined", "Not checked: an engine that reports no joins installed its key.")
    if not (approved and approved.installed):
        return _broken("joined", "It can't join until a master has its key.", None)
    detail = (
        "No master has heard from its minion. Check that salt-minion runs, and that it can reach "
        f"{vm.salt_master or 'the master'} on ports 4505 and 4506."
    )
    where = f"--project {vm.project} --zone {vm.zone}"
    log = f"gcloud compute ssh {vm.name} {where} --command 'sudo journalctl -u salt-minion -n 50'"
    return _broken("joined", detail, log)


def _warnings(db: Snapshot, vm: Instance, on_masters: diagnosis.OnMasters | None) -> Iterator[str]:
    claim = db.session.get(Attribute, (vm.ref, MINION_ID_ATTRIBUTE))
    if claim and claim.value.strip() != vm.minion_id:
        yield (
            f"The VM says that its minion id is {claim.value.strip()[:300]}, but its key counts "
            f"for {vm.minion_id}. Give the guest script the source's minion_id."
        )
    if vm.host_keys and vm.host_keys.changed_at:
        yield (
            "It has published other SSH host keys. The pinned ones are still served. To compare "
            f"them: `broker host-keys accept {vm.project}/{vm.zone}/{vm.name}`."
        )
    if vm.highstate and vm.highstate_failed:
        yield diagnosis.highstate_failure(vm.highstate)
    if on_masters and (approved := _approved_key(vm)):
        if vm.key_flag:
            address = f"{vm.project}/{vm.zone}/{vm.name}"
            fix = fix_for((), address, vm.minion_id, approved.fingerprint)
            yield f"{KEY_FLAGS[vm.key_flag]} Revoke the key, or run `{fix}`."
        if any(key.state is KeyState.HELD for key in vm.keys.values()):
            yield "It has published another key, which is held. The approved one stays in force."
        if approved.installed:
            yield from on_masters.obstacles()
        yield from on_masters.not_joined()
        yield from on_masters.hints()
        if approved.join_excused and not approved.joined_at:
            yield (
                "No master has confirmed that its minion works. With an up-to-date engine, "
                f"`salt {approved.minion_id} test.ping` does."
            )


def _passed(name: LinkName, detail: str) -> Link:
    return {"name": name, "ok": True, "detail": detail, "cure": None}


def _broken(name: LinkName, detail: str, fix: str | None) -> Link:
    return {"name": name, "ok": False, "detail": detail, "cure": fix}


def _gcloud(verb: str, project: str, zone: str, name: str, options: str = "") -> str:
    where = f"--project {project} --zone {zone}"
    return f"gcloud compute instances {verb} {name} {where} {options}".strip()


def _labels(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={'true' if value == '*' else value}" for key, value in labels.items())
