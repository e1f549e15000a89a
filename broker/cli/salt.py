"""Commands that print the files for Salt, list masters, and adopt a working fleet's keys."""

import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from broker.cli import naming, options, terminal
from broker.cli.client import Client, Record, segment
from broker.cli.failures import Exit, Failure
from broker.cli.salt_install import install
from broker.cli.terminal import State
from broker.model import MINION_ID_PATTERN
from broker.salt import bundle

# The longest key that the broker takes, and as many of those as fit in one request.
MAX_KEY_BYTES = 16_384
AT_ONCE = 250
READ_AT_ONCE = 25


@click.command("guest-script")
def guest_script() -> None:
    """Print the start-up script that has a VM publish its key.

    \b
    Example:
      broker guest-script > guest.sh
    """
    click.echo(Path(bundle.__file__).with_name("guest.sh").read_bytes(), nl=False)


@click.group()
def salt() -> None:
    """Set up salt-masters, and see how they are doing."""


salt.add_command(install)


@salt.command()
def engine() -> None:
    """Print the engine, to be saved in one of the master's `engines_dirs`.

    \b
    Example:
      broker salt engine > /srv/salt-engines/bootstrap_broker.py
    """
    click.echo(bundle.engine(), nl=False)


@salt.command()
def pillar() -> None:
    """Print the pillar module, to be saved in one of the master's `pillar_dirs`.

    \b
    Example:
      broker salt pillar > /srv/salt-pillar-modules/bootstrap_broker.py
    """
    click.echo(bundle.pillar(), nl=False)


@salt.command()
@options.as_json
def masters(as_json: bool) -> None:
    """Show each master: whether it is alive, its lag, its conflicts and its engine's version."""
    answer = Client().get("/masters")
    if as_json:
        terminal.show_json(answer)
        return
    terminal.table(
        ["name", "state", "reported", "lag", "salt", "sources", "engine"],
        (
            [
                master["name"],
                State(_state(master)),
                terminal.ago(master["reported_at"]),
                *(master[field] for field in ("lag", "salt_version", "sources", "engine_version")),
            ]
            for master in answer["masters"]
        ),
        empty="No master has reported. Run `broker salt install` on one, and restart it.",
    )
    for master in answer["masters"]:
        for trouble in filter(None, [master["problem"], *master["warnings"]]):
            terminal.say(f"{master['name']}: {trouble}")
        for conflict in master["conflicts"]:
            terminal.say(f"{master['name']}: {conflict['minion_id']}: {conflict['detail']}")
        for minion_id in master["unknown"]:
            terminal.say(f"{master['name']}: {minion_id}: Installed, but unknown to the broker.")


def _state(master: Record) -> str:
    if not master["alive"]:
        return "silent"
    if master["problem"]:
        return "failing"
    if master["outdated"]:
        return "outdated"
    return "degraded" if master["conflicts"] or master["warnings"] else "ok"


@salt.command()
@click.argument("master")
def forget(master: str) -> None:
    """Forget a master that was retired."""
    Client().call("DELETE", f"/masters/{segment(master)}")
    terminal.note(f"Forgot {master}.")


@salt.command()
@click.argument("pki_dir", type=click.Path(path_type=Path), default="/etc/salt/pki/master")
@click.option(
    "--keep-ids", is_flag=True, help="Also adopt keys that match under another id, with that id."
)
@options.yes
@options.as_json
def adopt(pki_dir: Path, keep_ids: bool, yes: bool, as_json: bool) -> None:
    """Approve the keys that a master has accepted and their VMs publish.

    Run it on the master. PKI_DIR defaults to /etc/salt/pki/master. It has the broker read the VMs
    now, shows what it found and asks first, and it removes nothing.

    \b
    Example:
      sudo -E broker salt adopt
    """
    client = Client()
    accepted, unsent = _accepted_keys(pki_dir)
    found = _compare(client, accepted, keep_ids=keep_ids, confirm=False)
    if any(each["outcome"] in ("no_vm", "differs", "refused") for each in found):
        _read_now(client, _unmatched_vms(client, found))
        found = _compare(client, accepted, keep_ids=keep_ids, confirm=False)
    adoptable = {"matches", "other_id"} if keep_ids else {"matches"}
    chosen = {each["minion_id"] for each in found if each["outcome"] in adoptable}
    if not as_json:
        _preview(found + unsent, keep_ids)
    outcomes = []
    # With --json, the preview is an answer of its own.
    if chosen and (yes or not as_json):
        terminal.confirm(f"Adopt {terminal.count(len(chosen), 'key')}?", yes=yes)
        shown = [key for key in accepted if key["minion_id"] in chosen]
        outcomes = _compare(client, shown, keep_ids=keep_ids, confirm=True)
    refused = [each for each in outcomes if each["outcome"] not in ("adopted", "approved_already")]
    if as_json:
        latest = {each["minion_id"]: each for each in found + outcomes + unsent}
        terminal.show_json({"keys": list(latest.values())})
    else:
        for each in refused:
            terminal.say(f"Skipped {each['minion_id']}: {each['detail']}")
        terminal.say(f"Adopted {terminal.count(len(outcomes) - len(refused), 'key')}.")
    if refused:
        raise Failure(Exit.REFUSED, f"The rules refused {terminal.count(len(refused), 'key')}.")


def _accepted_keys(pki_dir: Path) -> tuple[list[Record], list[Record]]:
    """The keys to send, and those left out because the broker would refuse the whole request."""
    accepted, unsent = [], []
    try:
        for file in sorted((pki_dir / "minions").iterdir()):
            if file.name.startswith(".") or not file.is_file():
                continue
            if not re.fullmatch(MINION_ID_PATTERN, file.name):
                detail = "Not sent: an id may only have letters, digits, dots, dashes and _."
                unsent.append({"minion_id": file.name, "outcome": "invalid_id", "detail": detail})
            elif file.stat().st_size > MAX_KEY_BYTES:
                detail = "Not sent: the file is too large to be a key."
                unsent.append({"minion_id": file.name, "outcome": "refused", "detail": detail})
            else:
                text = file.read_text("utf-8-sig", "replace")
                accepted.append({"minion_id": file.name, "public_key": text})
    except OSError as error:
        raise Failure(
            Exit.FAILED,
            f"Can't read {error.filename}: {error.strerror}. "
            "Run this on the master as its user or as root, and name its pki_dir.",
        ) from None
    return accepted, unsent


def _compare(client: Client, accepted: list[Record], **how: bool) -> list[Record]:
    batches = (accepted[start : start + AT_ONCE] for start in range(0, len(accepted), AT_ONCE))
    return [
        each for keys in batches for each in client.post("/adoptions", keys=keys, **how)["keys"]
    ]


def _unmatched_vms(client: Client, found: list[Record]) -> list[Record]:
    """Those that may have published a key since the broker last read them."""
    matched = [each for each in found if each["outcome"] in ("matches", "other_id")]
    settled = {*map(naming.path, matched), *map(naming.path, client.each("/keys"))}
    return [
        {field: vm[field] for field in ("project", "zone", "instance_id")}
        for vm in client.each("/instances")
        if vm["status"] == "RUNNING" and naming.path(vm) not in settled
    ]


def _read_now(client: Client, vms: list[Record]) -> None:
    if not vms:
        return
    batches = [vms[start : start + READ_AT_ONCE] for start in range(0, len(vms), READ_AT_ONCE)]
    label, unread = f"Reading {terminal.count(len(vms), 'VM')}", []
    with (
        click.progressbar(length=len(vms), label=label, file=sys.stderr, show_pos=True) as bar,
        ThreadPoolExecutor(4) as pool,  # so that one slow VM doesn't leave the budget unused
    ):
        answers = pool.map(lambda some: client.post("/adoptions/reads", vms=some), batches)
        for batch, answer in zip(batches, answers, strict=True):
            unread += answer["unread"]
            bar.update(len(batch))
    for vm in unread:
        terminal.note(f"Could not read {naming.address(vm)}. {vm['detail']}")


def _preview(found: list[Record], keep_ids: bool) -> None:
    terminal.table(
        ["minion id", "outcome", "vm", "detail"],
        (
            [
                each["minion_id"],
                State(each["outcome"]),
                naming.address(each) if each.get("name") else None,
                each["detail"],
            ]
            for each in sorted(found, key=lambda each: each["outcome"])
        ),
        empty="The master has accepted no keys.",
    )
    totals = Counter(each["outcome"] for each in found)
    terminal.say(", ".join(f"{number} {outcome}" for outcome, number in sorted(totals.items())))
    if totals["other_id"] and not keep_ids:
        terminal.say("A guest can copy any public key, so check each other_id before --keep-ids.")
