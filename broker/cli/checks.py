"""What `broker doctor` checks. It calls Compute through the pollers' own adapter."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from broker.api import server
from broker.cli import db, effects, terminal
from broker.cli.effects import Effect
from broker.config import Settings, Source
from broker.errors import CannotStart, Problem
from broker.instances import fixes
from broker.instances.facts import Facts
from broker.model import RUNNING, STATUS_ATTRIBUTE
from broker.pollers.compute import Compute, ComputeError, NoSuchInstance, Oversized
from broker.store.database import Database

# The broker's quota is spent here too, so a huge fleet is sampled.
MAX_PAGES = 20
MAX_NAMED = 10


class Finding(NamedTuple):
    state: Literal["ok", "warning", "fault"]
    subject: str
    detail: str


async def examine(settings: Settings) -> list[Finding]:
    stored = _database(settings)
    findings = [*_settings(settings), stored]
    listed: list[Facts] = []
    try:
        compute = Compute(settings.compute)
    except CannotStart as error:
        return [*findings, Finding("fault", "credentials", str(error))]
    found = "None are needed for an emulator." if settings.compute.emulated else "Found."
    findings.append(Finding("ok", "credentials", found))

    async def of(source: Source) -> list[Finding]:
        return [finding async for finding in _source(compute, settings, source, listed)]

    for some in await asyncio.gather(*map(of, settings.sources)):
        findings += some
    if stored.state == "ok" and not db.missing_file(settings):
        findings += _effects(settings, listed)
    return findings


def _settings(settings: Settings) -> Iterator[Finding]:
    if settings.sources:
        yield Finding("ok", "settings", f"{terminal.count(len(settings.sources), 'source')}.")
    else:
        fix = "Add [[sources]] to broker.toml, or pass --project and --label."
        yield Finding("fault", "settings", f"There is nothing to watch. {fix}")
    try:
        server.tls_context(settings)
    except CannotStart as error:
        yield Finding("fault", "settings", str(error))
    for source in settings.sources:
        if source.key_attribute and not source.service_accounts:
            detail = "Every key will be held. To have keys approved, set its service_accounts."
            yield Finding("warning", source.name, detail)


def _database(settings: Settings) -> Finding:
    # Created now, the file could belong to the wrong user.
    if file := db.missing_file(settings):
        if os.access(file.parent, os.W_OK):
            return Finding("ok", "database", f"{file} will be created.")
        fix = "Make that folder writable, or change the setting `database`."
        return Finding("fault", "database", f"{file} can't be created. {fix}")
    try:
        with Database(settings) as database:
            database.verify()
            with database.write() as tx:
                return Finding(
                    "ok", "database", f"{database.backend.name}, revision {tx.revision}."
                )
    except (CannotStart, Problem) as error:
        return Finding("fault", "database", str(error))


def _effects(settings: Settings, listed: list[Facts]) -> Iterator[Finding]:
    with Database(settings) as database:
        found = effects.preview(database, listed)
    for effect, names in found.items():
        vms = f"{terminal.count(len(names), 'VM')} ({_some(names)})"
        yield Finding(
            "ok" if effect is Effect.SELECTED else "warning", "changes", effect.format(vms)
        )
    if not found:
        yield Finding("ok", "changes", "These settings would change no stored VM or key.")


async def _source(
    compute: Compute, settings: Settings, source: Source, listed: list[Facts]
) -> AsyncIterator[Finding]:
    """Adds the VMs that it finds to `listed`."""
    try:
        vms, unreachable, whole = await _list(compute, source)
        # The permissions are the project's, so any VM will do to try them.
        samples = vms or (await compute.list_page(source.project, {}, "", detailed=True)).facts
    except ComputeError as error:
        yield Finding("fault", source.name, error.fault.detail)
        return
    listed += vms
    yield Finding("ok", source.name, "compute.instances.list works.")
    if unreachable:
        zones = ", ".join(sorted(unreachable))
        yield Finding("warning", source.name, f"Compute can't reach {zones} now. Try again later.")
    if sample := max(samples, key=lambda vm: vm.status == RUNNING, default=None):
        for method in ("get", "getGuestAttributes"):
            yield await _permission(compute, source, sample, method)
        if sample.status == RUNNING:
            yield await _serial_port(compute, source, sample, vms)
    else:
        detail = "There is no VM to try .get and .getGuestAttributes on. Create one, and try again."
        yield Finding("warning", source.name, detail)
    own = [vm for vm in vms if settings.source_for(vm.project, vm.labels) is source]
    for finding in _vms(source, own, whole):
        yield finding


async def _list(compute: Compute, source: Source) -> tuple[list[Facts], set[str], bool]:
    listed: list[Facts] = []
    unreachable: set[str] = set()
    token = ""
    for _ in range(MAX_PAGES):
        page = await compute.list_page(source.project, source.labels, token, detailed=True)
        listed += page.facts
        unreachable |= page.unreachable
        if not (token := page.next_token):
            break
    return listed, unreachable, not token


async def _permission(compute: Compute, source: Source, vm: Facts, method: str) -> Finding:
    try:
        if method == "get":
            await compute.get(source.project, vm.zone, vm.name)
        else:
            with suppress(NoSuchInstance, Oversized):  # neither is a refusal
                await compute.read(source.project, vm.zone, vm.name, STATUS_ATTRIBUTE)
    except ComputeError as error:
        return Finding("fault", source.name, error.fault.detail)
    return Finding("ok", source.name, f"compute.instances.{method} works.")


async def _serial_port(compute: Compute, source: Source, vm: Facts, vms: list[Facts]) -> Finding:
    try:
        with suppress(NoSuchInstance):
            await compute.read_port(source.project, vm.zone, vm.name)
    except ComputeError as error:
        needed = source.require_proof or any(each.metadata_demands_proof for each in vms)
        detail = f"The keys of VMs that demand proof will be held. {error.fault.detail}"
        return Finding("fault" if needed else "warning", source.name, detail)
    return Finding("ok", source.name, "compute.instances.getSerialPortOutput works.")


def _vms(source: Source, vms: list[Facts], whole: bool) -> Iterator[Finding]:
    if not vms:
        labels = ",".join(f"{key}={value}" for key, value in source.labels.items())
        detail = f"It selects no VM. Label one {labels}, and see that no earlier source takes it."
        yield Finding("warning", source.name, detail)
        return
    sampled = "" if whole else f" in the first {MAX_PAGES} pages; the rest were not checked"
    yield Finding("ok", source.name, f"It selects {terminal.count(len(vms), 'VM')}{sampled}.")

    off = [vm for vm in vms if vm.attributes_enabled is False]
    for vm in off[:MAX_NAMED]:
        fix = fixes.enable_attributes(vm)
        yield Finding("fault", source.name, f"{vm.name} has guest attributes off. Run: {fix}")
    if more := len(off[MAX_NAMED:]):
        detail = f"So have {more:,} more: `broker instances --stage attributes_disabled` lists all."
        yield Finding("fault", source.name, detail)
    if off:
        detail = (
            "If Compute refuses that metadata, exempt the project from the organisation policy "
            "compute.managed.disableGuestAttributesAccess."
        )
        yield Finding("warning", source.name, detail)
    if unset := [vm.name for vm in vms if vm.attributes_enabled is None]:
        yield Finding(
            "warning",
            source.name,
            f"Compute doesn't say that guest attributes are on for {_some(unset)}. Unless they "
            f"are, run: gcloud compute project-info add-metadata --project {source.project} "
            "--metadata enable-guest-attributes=TRUE",
        )
    accounts = source.service_accounts
    others = [vm.name for vm in vms if vm.service_account not in accounts]
    if others and source.key_attribute and accounts and "*" not in accounts:
        yield Finding(
            "warning",
            source.name,
            f"The keys of {_some(others)} will be held, for a service account that is not in "
            "service_accounts. Add it there, or change the VMs.",
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
