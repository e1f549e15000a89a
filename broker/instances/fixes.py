"""The shell commands that set a VM up or repair it. Each is meant to be pasted as it stands."""

import re
import shlex
from collections.abc import Mapping
from typing import Protocol

from sqlalchemy import func, select

from broker.config import Source
from broker.model import STOPPED
from broker.store.tables import Instance, Master
from broker.store.transaction import Snapshot

SAVE_SCRIPT = "broker guest-script > guest.sh"
SALT_INSTALLER = (
    "https://github.com/saltstack/salt-bootstrap/releases/latest/download/bootstrap-salt.sh"
)
_RUN_SCRIPT = "sudo google_metadata_script_runner startup"
_PUBLISHING = {"enable-guest-attributes": "TRUE", "bootstrap-proof": "serial"}
# The shell stops with these words if the variable is not set.
_ASK_FOR_MASTER = '"${SALT_MASTER:?set it to the address of your master}"'


class Vm(Protocol):
    @property
    def project(self) -> str: ...
    @property
    def zone(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def status(self) -> str: ...


def add_labels(source: Source, zone: str, name: str) -> str:
    where = f"--project {source.project} --zone {zone}"
    return f"gcloud compute instances add-labels {name} {where} --labels {labels(source)}"


def locate(project: str, name: str, shown: str) -> str:
    """Prints what `shown` names of the project's VMs that are called so."""
    options = f"--filter 'name~^{name}$' --format '{shown}'"
    return f"gcloud compute instances list --project {project} {options}"


def labels(source: Source) -> str:
    return ",".join(f"{key}={value.replace('*', 'true')}" for key, value in source.labels.items())


def doctor(source: Source) -> str:
    """It names the source, since a broker that was started with options has no settings file."""
    options = [("--project", source.project)]
    options += [("--label", f"{key}={value}") for key, value in source.labels.items()]
    options += [("--service-account", account) for account in source.service_accounts]
    return shlex.join(["broker", "doctor", *(word for option in options for word in option)])


def start(vm: Vm) -> str:
    return _gcloud("instances resume" if vm.status == "SUSPENDED" else "instances start", vm)


def run_script(vm: Vm) -> str:
    return start(vm) if vm.status in STOPPED else _over_ssh(vm, _RUN_SCRIPT)


def run_script_with(option: str, vm: Vm) -> str:
    return f"broker guest-script | {_over_ssh(vm, f'sudo sh -s -- {option}')}"


def enable_attributes(vm: Vm) -> str:
    """The script has given up by now, so it must run again."""
    return f"{_add_metadata(vm, _pairs(_PUBLISHING))} && {run_script(vm)}"


def set_master(vm: Vm, master: str) -> str:
    return f"{_add_metadata(vm, _pairs({'bootstrap-salt-master': master}))} && {run_script(vm)}"


def reset_id(vm: Instance, source: Source) -> str:
    by_template = source.name_minion(vm.zone, vm.name, vm.instance_id, vm.hostname)
    wanted = {
        "bootstrap-minion-id": source.minion_id if by_template == vm.minion_id else vm.minion_id
    }
    return f"{_add_metadata(vm, _pairs(wanted))} && {run_script_with('--reset-id', vm)}"


def install_salt(db: Snapshot, vm: Instance, source: Source) -> str:
    return _over_ssh(vm, f"{_install_salt(db, source, 'sudo sh')} && {_RUN_SCRIPT}")


def set_up(db: Snapshot, vm: Instance, source: Source, *, renew_script: bool = False) -> str:
    """Gives a VM the guest script and its source's settings, and runs the script."""
    steps, files = [], []
    if vm.startup_script == "other":  # the guest script runs it from its new place
        own = "--format 'value[terminator=\"\"](metadata.items.startup-script)'"
        steps.append(f"{_gcloud('instances describe', vm, own)} > {vm.name}-startup.sh")
        files.append(f"bootstrap-script={vm.name}-startup.sh")
    if vm.startup_script != "guest" or renew_script:
        steps.append(SAVE_SCRIPT)
        files.append("startup-script=guest.sh")
    metadata = _metadata(db, source, names_master=bool(vm.salt_master))
    if files:
        metadata += f" --metadata-from-file {','.join(files)}"
    return " && ".join([*steps, _add_metadata(vm, metadata), run_script(vm)])


def save_salt_installer(db: Snapshot, source: Source) -> str:
    script = f"command -v salt-minion || {_install_salt(db, source, 'sh')}"
    return f"echo {shlex.quote(script)} > install-salt.sh"


def create(db: Snapshot, source: Source) -> str:
    """A first VM. It needs the files of `SAVE_SCRIPT` and `save_salt_installer`."""
    account = next((account for account in source.service_accounts if account != "*"), None)
    salt = ",bootstrap-script=install-salt.sh" if source.key_attribute else ""
    lines = [
        f"gcloud compute instances create web-1 --project {source.project}",
        f'--zone "${{ZONE:?set it to a zone}}" --labels {labels(source)}',
        *([f"--service-account {shlex.quote(account)}"] if account else []),
        f"--metadata {_metadata(db, source, names_master=False)}",
        f"--metadata-from-file startup-script=guest.sh{salt}",
    ]
    return " \\\n  ".join(lines)


def usual_master(db: Snapshot, source: Source) -> str | None:
    """The `bootstrap-salt-master` by which most of the source's minions have joined."""
    named = db.session.scalar(
        select(Instance.salt_master)
        .where(Instance.source == source.name, Instance.gone_at.is_(None))
        .where(Instance.joined_at.is_not(None), Instance.salt_master.is_not(None))
        .group_by(Instance.salt_master)
        .order_by(func.count().desc())
        .limit(1)
    )
    return named if named and re.fullmatch(r"[\w.:,\[\] -]+", named, re.ASCII) else None


def _metadata(db: Snapshot, source: Source, *, names_master: bool) -> str:
    pairs = dict(_PUBLISHING)
    if not source.key_attribute:
        return _pairs(pairs)
    pairs["bootstrap-minion-id"] = source.minion_id
    pairs["bootstrap-key-attribute"] = source.key_attribute
    if names_master:
        return _pairs(pairs)
    fingerprints = {master.fingerprint for master in _masters(db, source)}
    if len(fingerprints) == 1 and (fingerprint := fingerprints.pop()):
        pairs["bootstrap-salt-master-finger"] = fingerprint
    if master := usual_master(db, source):
        return _pairs({**pairs, "bootstrap-salt-master": master})
    return f"{_pairs(pairs)},bootstrap-salt-master={_ASK_FOR_MASTER}"


def _install_salt(db: Snapshot, source: Source, shell: str) -> str:
    """A minion must be no newer than its masters."""
    reported = (re.match("[0-9]{4}", master.salt_version or "") for master in _masters(db, source))
    version = min((found[0] for found in reported if found), default="")
    return f"curl -fsSL {SALT_INSTALLER} | {shell} -s -- -X stable {version}".strip()


def _masters(db: Snapshot, source: Source) -> list[Master]:
    return [each for each in db.session.scalars(select(Master)) if source.name in each.sources]


def _pairs(metadata: Mapping[str, str]) -> str:
    # gcloud splits at commas. The guest script takes spaces between masters too.
    return shlex.quote(",".join(f"{k}={v.replace(',', ' ')}" for k, v in metadata.items()))


def _add_metadata(vm: Vm, metadata: str) -> str:
    return _gcloud("instances add-metadata", vm, f"--metadata {metadata}")


def _over_ssh(vm: Vm, command: str) -> str:
    return _gcloud("ssh", vm, f"--command {shlex.quote(command)}")


def _gcloud(verb: str, vm: Vm, options: str = "") -> str:
    return (
        f"gcloud compute {verb} {vm.name} --project {vm.project} --zone {vm.zone} {options}".strip()
    )
