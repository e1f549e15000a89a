"""Words each link of one VM's chain, and picks the command that fixes a broken one."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from broker.instances import fixes, stages
from broker.instances.facts import PORT_UNREADABLE
from broker.instances.stages import LinkName
from broker.keys.reasons import KEY_FLAGS, Reason, explain_reasons, fix_for
from broker.minions import diagnosis
from broker.model import RUNNING, STOPPED, KeyState, Principal, has_failed, is_ready
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

# Until then the script may still be running, and must not be started a second time.
BOOT_TAKES = timedelta(minutes=10)
# How the guest script says so.
_NO_SALT = "Salt is not installed"


class Finding(NamedTuple):
    detail: str
    fix: str | None = None
    # False if a link only passes because nothing shows that it is broken.
    confirmed: bool = True


def relevance(key: Key) -> tuple[bool, bool, bool, bool, datetime]:
    """Of a VM's keys, the greatest is the one that explains why none is approved."""
    is_roots = key.proven and not key.superseded  # no other process can hide that one
    return is_roots, key.state is KeyState.HELD, not key.superseded, key.pinned, key.first_seen_at


class Advice:
    def __init__(self, db: Snapshot, who: Principal, vm: Instance) -> None:
        self._db, self._vm = db, vm
        self._source = db.settings.source(vm.source)
        self._address = f"{vm.project}/{vm.zone}/{vm.name}"
        self._key = stages.approved_key(vm)
        self._on_masters = diagnosis.OnMasters(db, who, self._key) if self._key else None

    def on(self, link: LinkName, holds: bool) -> Finding:
        return {
            "selected": self._selected,
            "attributes_enabled": self._attributes_enabled,
            "key_published": self._key_published,
            "approved": self._approved,
            "installed": self._installed,
            "joined": self._joined,
            "ready": self._ready,
        }[link](holds)

    def warnings(self) -> Iterator[str]:
        """What is wrong although it breaks no link. Commands stand between backticks."""
        vm, key = self._vm, self._key
        if vm.status != RUNNING and is_ready(vm.guest_status):
            yield _with_fix(self._not_running())
        if vm.read_fault and is_ready(vm.guest_status):
            yield _with_fix(self._unreadable())
        if wrong_id := self._wrong_id():
            yield _with_fix(wrong_id)
        if vm.guest_error:
            detail = f"Its last boot had an error: {vm.guest_error.rstrip('.')}."
            yield _with_fix(Finding(detail, fixes.run_script(vm)), "Once that is fixed, run")
        if vm.highstate and vm.highstate_failed:
            again = Finding(
                diagnosis.highstate_failure(vm.highstate), f"salt {vm.minion_id} state.apply"
            )
            yield _with_fix(again, "Once that is fixed, run on a master")
        if vm.host_keys and vm.host_keys.changed_at:
            yield (
                "It has published other SSH host keys. The pinned ones are still served. "
                f"To compare them: `broker host-keys accept {self._address}`."
            )
        if key and vm.key_flag:
            fix = fix_for((), self._address, vm.minion_id, key.fingerprint)
            yield f"{KEY_FLAGS[vm.key_flag]} Revoke the key, or run `{fix}`."
        if key and self._on_masters:
            if held := [other for other in vm.keys.values() if other.state is KeyState.HELD]:
                reasons = explain_reasons(map(Reason, max(held, key=relevance).reasons))
                yield (
                    "It has published another key, which is held. "
                    f"{reasons} The approved one stays in force."
                )
            if key.installed:
                yield from self._on_masters.obstacles()
            yield from self._on_masters.not_joined()
            yield from self._on_masters.hints()
            if key.join_excused and not key.joined_at:
                yield (
                    "No master has confirmed that its minion works. With an up-to-date engine, "
                    f"`salt {key.minion_id} test.ping` does."
                )

    # The links

    def _selected(self, holds: bool) -> Finding:
        vm, source = self._vm, self._source
        if source is None:
            gone = (
                f"Its source, {vm.source}, is no longer in the settings, and no other selects it."
            )
            return Finding(gone)
        if holds:
            return Finding(f"It belongs to the source {source.name}.")
        fix = fixes.add_labels(source, vm.zone, vm.name)
        return Finding(f"It lost the labels of {source.name}, so it is not read.", fix)

    def _attributes_enabled(self, holds: bool) -> Finding:
        if not holds:
            detail = "Guest attributes are turned off. Turn them on, then run its script again."
            return Finding(detail, fixes.enable_attributes(self._vm))
        if self._attributes_work:
            return Finding("Guest attributes are on.")
        detail = "Nothing shows that guest attributes are on, and they are off by default."
        return Finding(detail, confirmed=False)

    def _key_published(self, holds: bool) -> Finding:
        vm = self._vm
        if not holds:
            return self._obstacle() or self._silent("a key")
        if (self._key or max(vm.keys.values(), key=relevance)).proven:
            return Finding("It published a key, and root vouched for it.")
        lack = "Root has not vouched for it" if vm.proof_demanded else "The VM demands no proof"
        return Finding(f"It published a key. {lack}, so any process there may have done that.")

    def _approved(self, _: bool) -> Finding:
        vm = self._vm
        if self._key:
            return Finding(f"Approved by {self._key.decided_by or 'the broker'}.")
        if not vm.keys:
            return Finding("There is no key to approve.")
        key = max(vm.keys.values(), key=relevance)
        reasons = [Reason(reason) for reason in key.reasons]
        if Reason.BANNED in reasons:
            detail = (
                "An operator banned its key. If the VM may be compromised, delete it. "
                "If only the key leaked, give the minion a new one."
            )
            return Finding(detail, fixes.run_script_with("--rotate", vm))
        if key.state is KeyState.HELD:
            detail = f"The key is held. {explain_reasons(reasons)}"
        else:
            detail = f"The key was {key.state} by {key.decided_by or 'the broker'}."
        if any(Reason.BANNED in other.reasons for other in vm.keys.values()):
            detail += (
                " An operator banned an earlier key of this VM, and whoever had that one may still "
                "control it. Approve this key only if you trust the VM again."
            )
        if Reason.UNPROVEN in reasons:  # it may be anybody's, so approving it is no fix
            return Finding(f"{detail} {vm.proof_fault or ''}".strip(), self._proof_fix())
        if Reason.INVALID_KEY in reasons:
            return Finding(detail, fixes.run_script(vm))
        return Finding(detail, fix_for(reasons, self._address, vm.minion_id, key.fingerprint))

    def _installed(self, holds: bool) -> Finding:
        if holds:
            return Finding("A master has installed it.")
        if self._on_masters is None:
            return Finding("There is no approved key to install.")
        if not self._on_masters.masters:
            detail = "No master has reported for this source. Is the engine loaded? On the master:"
            return Finding(detail, "broker salt install && systemctl restart salt-master")
        return Finding(" ".join(self._on_masters.obstacles()), "broker salt masters")

    def _joined(self, holds: bool) -> Finding:
        vm, key = self._vm, self._key
        if key and key.joined_at and self._on_masters:
            return Finding(f"It has joined {', '.join(self._on_masters.joined) or 'a master'}.")
        if holds:
            detail = "Not checked: an engine that reports no joins installed its key."
            return Finding(detail, confirmed=False)
        if not (key and key.installed):
            return Finding("It can't join until a master has its key.")
        if cause := self._obstacle() or self._wrong_id():
            return cause
        detail = "No master has heard from its minion."
        usual = self._source and fixes.usual_master(self._db, self._source)
        if usual and vm.salt_master not in (None, usual):
            detail += f" It calls its master {vm.salt_master}, but those that joined use {usual}."
            return Finding(detail, fixes.set_master(vm, usual))
        detail += (
            f" It must reach {vm.salt_master or 'the master'} on ports 4505 and 4506. "
            "The guest script starts a minion that is down, or says why it can't."
        )
        return Finding(detail, fixes.run_script(vm) if is_ready(vm.guest_status) else self._wait)

    def _ready(self, holds: bool) -> Finding:
        vm, source = self._vm, self._source
        if not holds:
            return self._obstacle() or self._silent("bootstrap/status as ready")
        if vm.is_minion or not (source and source.key_attribute):
            return Finding("It reports ready.")
        detail = "It reports ready, but is no minion: its metadata has no bootstrap-salt-master."
        return Finding(
            _with_fix(Finding(detail, fixes.set_up(self._db, vm, source)), "To make it one")
        )

    # Causes that several links share

    def _obstacle(self) -> Finding | None:
        """What keeps the guest from making any of its links."""
        vm = self._vm
        if has_failed(vm.guest_status):
            if _NO_SALT in (vm.guest_status or "") and self._source and vm.status == RUNNING:
                fix = fixes.install_salt(self._db, vm, self._source)
                return Finding(f"The VM reports: {vm.guest_status}", fix)
            detail = f"The VM reports: {(vm.guest_status or '').rstrip('.')}."
            return Finding(f"{detail} Fix that, then run its script again.", fixes.run_script(vm))
        if vm.status != RUNNING:
            return self._not_running()
        return self._unreadable() if vm.read_fault else None

    def _silent(self, missing: str) -> Finding:
        """The VM runs, and has not published something."""
        vm, source = self._vm, self._source
        if vm.read_at is None or source is None:
            return Finding("It has not been read yet.", f"broker refresh {self._address}")
        detail, set_up = f"It has not published {missing}.", fixes.set_up(self._db, vm, source)
        if vm.startup_script == "other":
            cause = "It has a start-up script of its own, which the guest script can run for it."
        elif vm.startup_script is None:
            cause = "Its own metadata has no start-up script, so give it the guest script."
        elif source.key_attribute and not vm.salt_master:
            cause = "The guest script makes none until bootstrap-salt-master names a master."
        elif not self._attributes_work:
            cause = "Turn guest attributes on, then run its script again."
        elif is_ready(vm.guest_status):
            cause = f"Its script has finished, but put none at {source.key_attribute}."
        elif self._db.now - vm.started_at < BOOT_TAKES:
            return Finding(f"{detail} It is still booting.", self._wait)
        else:
            cause = (
                "Its script has stalled, or never ran: see journalctl -u google-startup-scripts."
            )
        return Finding(f"{detail} {cause}", set_up)

    def _not_running(self) -> Finding:
        vm = self._vm
        fix = fixes.start(vm) if vm.status in STOPPED else None
        return Finding(f"It is not running: Compute says {vm.status}.", fix)

    def _unreadable(self) -> Finding:
        fix = fixes.doctor(self._source) if self._source else None
        return Finding(f"It can't be read. {self._vm.read_fault}", fix)

    def _proof_fix(self) -> str | None:
        if self._source is None:
            return None
        if (self._vm.proof_fault or "").startswith(PORT_UNREADABLE):
            return fixes.doctor(self._source)
        return fixes.set_up(self._db, self._vm, self._source, renew_script=True)

    def _wrong_id(self) -> Finding | None:
        vm = self._vm
        if vm.claimed_minion_id in (None, vm.minion_id):
            return None
        detail = (
            f"The VM says that its minion id is {vm.claimed_minion_id}, "
            f"but its key counts for {vm.minion_id}."
        )
        return Finding(detail, fixes.reset_id(vm, self._source) if self._source else None)

    @property
    def _attributes_work(self) -> bool:
        return bool(self._vm.attributes_enabled or self._vm.published_at)

    @property
    def _wait(self) -> str:
        return f"broker wait {self._address}"


def _with_fix(finding: Finding, lead: str = "Run") -> str:
    # Only the broker's own commands may look like commands, and a guest wrote part of the rest.
    detail = finding.detail.replace("`", "'")
    return f"{detail} {lead}: `{finding.fix}`" if finding.fix else detail
