"""Lists keys, and acts on one or many, always by the fingerprints that the operator saw."""

from collections.abc import Sequence

import click

from broker.cli import naming, options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.cli.terminal import State
from broker.keys.reasons import Reason
from broker.model import Action, KeyState, Revocation

AT_ONCE = 500

_PURPOSES = {
    Action.APPROVE: "Approve a key, so that masters accept it.",
    Action.REJECT: "Reject a key; masters drop it if it was approved.",
    Action.BAN: "Reject a key, and hold it on any VM that publishes it later.",
    Action.UNBAN: "Lift the ban on a key.",
}

_reason = click.option(
    "--reason",
    type=options.one_of(Reason),
    metavar="REASON",
    help=f"Only keys held for this: {', '.join(Reason)}.",
)
_minion_id = click.option("--minion-id", help="Only keys for this minion id.")


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND]")
@options.as_json
@click.pass_context
def keys(context: click.Context, as_json: bool) -> None:
    """List, approve, reject, ban and unban Salt keys.

    Alone, it lists them all.
    """
    options.list_if_alone(context, list_keys, as_json)


@keys.command("list")
@naming.optional_vm
@click.option(
    "--state", "states", type=options.one_of([*KeyState, "all"]), multiple=True, help="Repeatable."
)
@_reason
@_minion_id
@options.sources
@options.project
@options.zone
@options.group
@options.as_json
def list_keys(
    vm: str | None,
    states: Sequence[str],
    reason: str | None,
    sources: Sequence[str],
    as_json: bool,
    **filters: object,
) -> None:
    """List keys, with fingerprints as `salt-key -f` prints them.

    \b
    Examples:
      broker keys list --state held
      broker keys list web-1
    """
    found = _find(Client(), vm, reason, state=states or "all", source=sources, **filters)
    if as_json:
        terminal.show_json({"keys": found})
    else:
        _show(found)


def _add_command(action: Action) -> None:
    taken = "banned" if action is Action.UNBAN else "held"
    waiving = " --waive too_late" if action is Action.APPROVE else ""

    @keys.command(
        action.value,
        help=f"""{_PURPOSES[action]}

        With VM and --fingerprint it acts at once. Otherwise it shows the keys and asks first.
        With no VM, minion id or fingerprint, it takes all {taken} keys that match.

        \b
        Examples:
          broker keys {action} web-1 --fingerprint 45:de:...
          broker keys {action} --project acme-prod{waiving}
        """,
    )
    @naming.optional_vm
    @click.option("--fingerprint", help="The key, as `salt-key -f` prints it.")
    @click.option("--all", "everything", is_flag=True, help="Many keys, with no filter.")
    @_reason
    @_minion_id
    @options.sources
    @options.project
    @options.zone
    @options.group
    @options.yes
    @options.as_json
    def command(
        vm: str | None,
        everything: bool,
        reason: str | None,
        sources: Sequence[str],
        yes: bool,
        as_json: bool,
        waive: Sequence[str] = (),
        **filters: str | None,
    ) -> None:
        if vm is None and not (everything or reason or sources or waive or any(filters.values())):
            raise click.UsageError("Name a VM, or choose many keys with filters or --all.")
        client = Client()
        found = _find(client, vm, reason, state="all", source=sources, **filters)
        whose, fingerprint = vm or filters["minion_id"], filters["fingerprint"]
        if whose:
            naming.require_one(whose, _current(found))
        if waive or not (subject := whose or fingerprint):
            _act_on_many(client, action, found, waive, yes=yes, as_json=as_json)
            return
        named = whose and fingerprint
        key = _the_key(
            subject, action, found if named else [k for k in found if _is_open_to(action, k)]
        )
        if not named:
            if not as_json:
                _show([key])
            terminal.confirm(f"{action.capitalize()} this key?", yes=yes)
        key = client.post(f"{naming.path(key)}/key/{action}", fingerprint=key["fingerprint"])
        if as_json:
            terminal.show_json(key)
        else:
            now = "" if key["state"] == action.done.lower() else f" It is {key['state']}."
            terminal.say(f"{action.done} the key of {naming.address(key)}.{now}")

    if action is Action.APPROVE:
        click.option(
            "--waive",
            type=options.one_of(Reason),
            metavar="REASON",
            multiple=True,
            help="Approve only keys that are held for no reason but these. Repeatable.",
        )(command)


for _action in Action:
    _add_command(_action)


def _find(client: Client, vm: str | None, reason: str | None, **filters: object) -> list[Record]:
    if vm is None:
        found: list[Record] = client.get("/keys", **filters)["keys"]
    elif filters.pop("minion_id", None):
        raise click.UsageError("Give either VM or --minion-id.")
    elif parts := naming.split(vm):
        project, zone, handle = parts
        where = {"project": project, "zone": zone, "name": None if handle.isdigit() else handle}
        found = client.get("/keys", **filters | where)["keys"]
        found = [key for key in found if handle in (key["name"], key["instance_id"])]
    else:
        found = naming.called(client, "keys", vm, **filters)
    return [key for key in found if reason is None or reason in key["reasons"]]


def _is_open_to(action: Action, key: Record) -> bool:
    match action:
        case Action.APPROVE:
            return bool(
                key["state"] != KeyState.APPROVED and key["revoked_because"] != Revocation.GONE
            )
        case Action.REJECT:
            return key["state"] in (KeyState.APPROVED, KeyState.HELD)
        case Action.BAN:
            return True
        case Action.UNBAN:
            return Reason.BANNED in key["reasons"]


def _current(found: list[Record]) -> list[Record]:
    """A deleted VM's key can still be banned, but the VM that has the name now comes first."""
    return [key for key in found if key["revoked_because"] != Revocation.GONE] or found


def _the_key(vm: str, action: Action, found: list[Record]) -> Record:
    found = _current(found)
    naming.require_one(vm, found)
    if not found:
        message = f"There is no such key to {action} for {vm}. `broker keys` lists them all."
        raise Failure(Exit.NOT_FOUND, message)
    if len({key["fingerprint"] for key in found}) > 1:
        choices = "; ".join(f"{key['fingerprint']} ({key['state']})" for key in found)
        raise Failure(Exit.USAGE, f"{vm} has several keys. Give --fingerprint, one of: {choices}.")
    return max(found, key=lambda key: key["first_seen_at"])


def _act_on_many(
    client: Client,
    action: Action,
    found: list[Record],
    waive: Sequence[str],
    *,
    yes: bool,
    as_json: bool,
) -> None:
    if action is Action.UNBAN:  # a ban is on the key, whichever VMs publish it
        banned = (key for key in found if _is_open_to(action, key))
        chosen = list({key["fingerprint"]: key for key in banned}.values())
    else:
        chosen = [key for key in found if key["state"] == KeyState.HELD]
    if action is Action.APPROVE:
        chosen = _waived(chosen, waive)
    if not as_json:
        _show(chosen)
    if chosen:
        terminal.confirm(f"{action.capitalize()} {terminal.count(len(chosen), 'key')}?", yes=yes)

    fields = ("project", "zone", "instance_id", "fingerprint")
    named = [{field: key[field] for field in fields} for key in chosen]
    outcomes: list[Record] = []
    for start in range(0, len(named), AT_ONCE):
        answer = client.post(f"/keys/{action}", keys=named[start : start + AT_ONCE], waive=waive)
        outcomes += answer["keys"]
    skipped = [(key, o) for key, o in zip(chosen, outcomes, strict=True) if not o["done"]]
    if as_json:
        terminal.show_json({"keys": outcomes})
    elif chosen:
        for key, outcome in skipped:
            terminal.say(f"Skipped {naming.address(key)}: {outcome['detail']}")
        terminal.say(f"{action.done} {terminal.count(len(chosen) - len(skipped), 'key')}.")
    if skipped:
        raise Failure(Exit.REFUSED, f"The rules refused {terminal.count(len(skipped), 'key')}.")


def _waived(held: list[Record], waive: Sequence[str]) -> list[Record]:
    chosen = [key for key in held if set(key["reasons"]) <= set(waive)]
    if others := sorted({reason for key in held for reason in key["reasons"]} - set(waive)):
        left_out = (
            f"Left out {terminal.count(len(held) - len(chosen), 'key')}, "
            f"held for {', '.join(others)}. --waive REASON takes those in."
        )
        if not waive:
            raise Failure(Exit.USAGE, left_out)
        terminal.note(left_out)
    return chosen


def _show(found: list[Record]) -> None:
    terminal.table(
        ["vm", "state", "because", "fingerprint"],
        (
            [
                naming.address(key),
                State(key["state"]),
                key["revoked_because"] or key["reasons"],
                key["fingerprint"],
            ]
            for key in found
        ),
        empty="No key matches.",
    )
