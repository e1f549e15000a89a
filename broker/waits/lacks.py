"""Explains why a VM lacks what a wait is for, and whether waiting longer could help."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from broker.instances import advice, fixes
from broker.keys.reasons import Reason, explain_reasons, is_temporary
from broker.minions.diagnosis import highstate_failure
from broker.model import RUNNING, STATUS_ATTRIBUTE, STOPPED, Flag, KeyState, has_failed, is_ready
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot
from broker.waits.members import Member
from broker.waits.request import WaitRequest

_KEYS = select(
    Key.ref, Key.state, Key.reasons, Key.pinned, Key.superseded, Key.first_seen_at, Key.installed
).add_columns(Key.proven)
_WITHHELD = {
    Flag.OVERSIZED: "its attributes are too many, too large or not text, "
    "so only its key and status are stored.",
    Flag.PRIVATE_KEY: "a value that holds a private key was withheld, and may be this one.",
    Flag.INVALID_NAME: "a value with an unprintable or overlong name was withheld, "
    "and may be this one.",
}


class Lack(NamedTuple):
    vm: Member
    code: str
    detail: str
    hopeless: bool = False

    @property
    def is_failure(self) -> bool:
        """A group restarts or replaces a stopped member by itself, so that is none."""
        return self.hopeless and self.code != "stopped"


def explain(db: Snapshot, request: WaitRequest, vms: Sequence[Member]) -> list[Lack]:
    keys = defaultdict(list)
    if request.target.needs_key or request.target.means_working:
        for key in queries.rows_for(db, _KEYS, Key.ref, [vm.ref for vm in vms]):
            keys[key.ref].append(key)
    return [_explain(db, request, vm, keys[vm.ref]) for vm in vms]


def _explain(db: Snapshot, request: WaitRequest, vm: Member, keys: Sequence[Key]) -> Lack:
    approved = next((key for key in keys if key.state is KeyState.APPROVED), None)
    script_done = is_ready(vm.guest_status)
    if not vm.selected:
        return Lack(vm, "not_selected", "No source selects it any more.", hopeless=True)
    if request.what == "highstate" and vm.highstate_failed:
        last = db.session.scalars(select(Instance.highstate).filter_by(ref=vm.ref)).one()
        return Lack(vm, "highstate_failed", highstate_failure(last or {}), hopeless=True)
    if has_failed(vm.guest_status):
        return Lack(vm, "guest_failed", f"It reports: {vm.guest_status}", hopeless=True)
    if vm.attributes_enabled is False and not (approved and request.target.needs_key):
        fix = fixes.enable_attributes(vm)
        return Lack(vm, "attributes_disabled", f"Guest attributes are off. Run: {fix}", True)
    if vm.status in STOPPED:
        return _stopped(request, vm)
    if keys and not approved:
        return _key_held(vm, max(keys, key=advice.relevance))
    if request.target.means_working and vm.status != RUNNING and (approved or script_done):
        return Lack(vm, "not_running", f"It is {vm.status}.")
    if approved and (script_done or request.target.needs_key):
        return _on_masters(vm, approved)
    if vm.read_fault:
        return Lack(vm, "unreadable", f"It can't be read. {vm.read_fault}")
    missing = request.target.missing
    if request.what == "ready" and script_done:
        missing = "its metadata names a master, but it has not published a key"
    return _withheld(request, vm) or Lack(vm, "not_published", f"It is {vm.status}, and {missing}.")


def _on_masters(vm: Member, key: Key) -> Lack:
    see = f"See `broker why {vm.name}`."
    if vm.joined_at:
        return Lack(vm, "no_highstate", "It has joined, but no highstate has finished on it.")
    if key.installed:
        return Lack(vm, "not_joined", f"No master has heard from its minion. {see}")
    return Lack(vm, "not_installed", f"No master has installed its key. {see}")


def _key_held(vm: Member, key: Key) -> Lack:
    reasons = [Reason(reason) for reason in key.reasons]
    passing = is_temporary(reasons)
    listed = f" ({', '.join(reasons)})" if reasons else ""
    detail = f"Its key is {key.state}{listed}. {explain_reasons(reasons)}".strip()
    if Reason.UNPROVEN in reasons and vm.proof_fault:
        detail += f" {vm.proof_fault}"
    return Lack(vm, "key_held", f"{detail} See `broker why {vm.name}`.", hopeless=not passing)


def _stopped(request: WaitRequest, vm: Member) -> Lack:
    if vm.read_at and vm.read_at >= vm.status_since:
        withheld = _withheld(request, vm)
        cause = f" {withheld.detail}" if withheld else ""
        return Lack(vm, "stopped", f"It is {vm.status}. Start it.{cause}", hopeless=True)
    # It may have published just before it stopped.
    if vm.read_fault:
        return Lack(vm, "unreadable", f"It is {vm.status}, and can't be read. {vm.read_fault}")
    return Lack(vm, "stopped", f"It is {vm.status}, and has not been read since it stopped.")


def _withheld(request: WaitRequest, vm: Member) -> Lack | None:
    """Why the broker may lack an attribute that the guest did publish."""
    if request.what == "host_keys" or ("/" in request.what and request.what != STATUS_ATTRIBUTE):
        for flag, cause in _WITHHELD.items():
            if flag in vm.read_flags:
                return Lack(vm, flag, f"It is flagged {flag}: {cause}")
    return None
