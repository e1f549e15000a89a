"""Lists keys, and acts on one or many, always by the fingerprints that the operator saw."""

from collections.abc import Collection, Sequence
from typing import Any

import click

from broker.cli import key_actions, naming, options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.cli.key_actions import Order
from broker.cli.terminal import State
from broker.keys import facts
from broker.keys.reasons import WAIVED_BY_DEFAULT, Reason
from broker.model import Action, KeyState, Revocation

# The most that the API takes in one request.
AT_ONCE = 10_000

# Each command's action, the keys that it takes when given only filters, and its purpose.
_COMMANDS = {
    "approve": (Action.APPROVE, "held", "Approve a key, so that masters accept it."),
    "reject": (Action.REJECT, "held", "Reject a key; masters drop it if it was approved."),
    "revoke": (Action.REJECT, "approved", "Revoke an approved key, so that masters drop it."),
    "ban": (Action.BAN, "held", "Reject a key, and hold it on any VM that publishes it later."),
    "unban": (Action.UNBAN, "banned", "Lift the ban on a key."),
}

_states = click.option(
    "--state",
    "states",
    type=options.one_of([*KeyState, "all"]),
    multiple=True,
    help="Only keys in this state. Repeatable.",
)
_service_account = click.option("--service-account", help="Only VMs that run as this account.")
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
    """List, approve, reject, revoke, ban and unban Salt keys.

    Alone, it lists them all.
    """
    options.list_if_alone(context, list_keys, as_json)


@keys.command("list")
@naming.optional_vm
@_states
@_reason
@_minion_id
@options.sources
@options.project
@options.zone
@options.group
@options.labels
@_service_account
@options.as_json
def list_keys(
    vm: str | None,
    states: Sequence[str],
    reason: str | None,
    sources: Sequence[str],
    labels: Sequence[str],
    as_json: bool,
    **filters: object,
) -> None:
    """List keys, with fingerprints as `salt-key -f` prints them.

    \b
    Examples:
      broker keys list --state held
      broker keys list web-1
    """
    found = _find(
        Client(), vm, reason, state=states or "all", source=sources, label=labels, **filters
    )
    if as_json:
        terminal.show_json({"keys": found})
    else:
        _show(found)


def _add_command(verb: str, action: Action, taken: str, purpose: str) -> None:
    waiving = " --waive too_late" if action is Action.APPROVE else ""

    @keys.command(
        verb,
        help=f"""{purpose}

        With VM and --fingerprint it acts at once. Otherwise it shows what would happen and asks
        first. With no VM, minion id or fingerprint, it takes all {taken} keys that match, or
        those of --state.

        \b
        Examples:
          broker keys {verb} web-1 --fingerprint 45:de:...
          broker keys {verb} --project acme-prod{waiving}
        """,
    )
    @naming.optional_vm
    @click.option("--fingerprint", help="The key, as `salt-key -f` prints it.")
    @click.option("--all", "everything", is_flag=True, help="Many keys, with no filter.")
    @_states
    @_reason
    @_minion_id
    @options.sources
    @options.project
    @options.zone
    @options.group
    @options.labels
    @_service_account
    @options.note
    @options.yes
    @options.as_json
    def command(
        vm: str | None,
        everything: bool,
        states: Sequence[str],
        reason: str | None,
        note: str | None,
        yes: bool,
        as_json: bool,
        waive: Sequence[str] = (),
        **filters: Any,
    ) -> None:
        if vm is None and not (everything or reason or waive or any(filters.values())):
            raise click.UsageError("Name a VM, or choose many keys with filters or --all.")
        # An unset variable in a script must not widen the action.
        if "" in filters.values():
            raise click.UsageError("A filter is empty. Give it a value, or leave it out.")
        client, order = Client(), Order(action, verb, waive, note, yes, as_json)
        filters["source"], filters["label"] = filters.pop("sources"), filters.pop("labels")
        states = states or (["approved"] if verb == "revoke" else [])
        found = _find(client, vm, reason, state=states or "all", **filters)
        whose, fingerprint = vm or filters["minion_id"], filters["fingerprint"]
        if whose:
            naming.require_one(whose, _current(found))
        if waive or not (subject := whose or fingerprint):
            _act_on_many(client, order, found if states else _by_default(action, found))
        elif whose and fingerprint:
            key = _the_key(subject, verb, found)
            path = f"{naming.path(key)}/key/{action}"
            _report(order, client.post(path, fingerprint=key["fingerprint"], note=note))
        else:
            open_to = [key for key in found if _is_open_to(action, key)]
            if action is Action.APPROVE:
                open_to = _approvable(client, found, open_to)
            key = _the_key(subject, verb, open_to)
            _act_on_one(client, order._replace(waive=WAIVED_BY_DEFAULT), key)

    if action is Action.APPROVE:
        click.option(
            "--waive",
            type=options.one_of(Reason),
            metavar="REASON",
            multiple=True,
            help="Approve only keys that are held for no reason but these. Repeatable.",
        )(command)


for _verb, _definition in _COMMANDS.items():
    _add_command(_verb, *_definition)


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


def _approvable(client: Client, found: list[Record], open_to: list[Record]) -> list[Record]:
    """Any process may have published an unproven key, so a VM's name never stands for one."""
    sound = [key for key in open_to if Reason.UNPROVEN not in key["reasons"]]
    sound = sound or [key for key in found if _has_newer_facts(client, key)]
    if open_to and not sound:
        vm = naming.address(open_to[0])
        message = (
            f"The held key of {vm} is unproven, so it may be anybody's. See `broker why {vm}`. "
            "To approve it all the same, give both the VM and --fingerprint."
        )
        raise Failure(Exit.REFUSED, message)
    return sound


def _has_newer_facts(client: Client, key: Record) -> bool:
    approved = key["state"] == KeyState.APPROVED
    return approved and bool(facts.differences(key["facts"], client.get(naming.path(key))))


def _current(found: list[Record]) -> list[Record]:
    """A deleted VM's key can still be banned, but the VM that has the name now comes first."""
    return [key for key in found if key["revoked_because"] != Revocation.GONE] or found


def _the_key(vm: str, verb: str, found: list[Record]) -> Record:
    found = _current(found)
    naming.require_one(vm, found)
    if not found:
        message = f"There is no such key to {verb} for {vm}. `broker keys` lists them all."
        raise Failure(Exit.NOT_FOUND, message)
    if len({key["fingerprint"] for key in found}) > 1:
        choices = "; ".join(f"{key['fingerprint']} ({key['state']})" for key in found)
        raise Failure(Exit.USAGE, f"{vm} has several keys. Give --fingerprint, one of: {choices}.")
    return max(found, key=lambda key: key["first_seen_at"])


def _by_default(action: Action, found: list[Record]) -> list[Record]:
    if action is Action.UNBAN:  # a ban is on the key, whichever VMs publish it
        return list({key["fingerprint"]: key for key in found if _is_open_to(action, key)}.values())
    approved = sum(key["state"] == KeyState.APPROVED for key in found)
    if approved and action is not Action.APPROVE:
        count = terminal.count(approved, "approved key")
        terminal.note(f"Left out {count}. --state approved takes those.")
    return [key for key in found if key["state"] == KeyState.HELD]


def _act_on_one(client: Client, order: Order, key: Record) -> None:
    [outcome] = key_actions.preview_and_confirm(client, order, [key], "this key")
    if not outcome["done"]:
        raise Failure(Exit.REFUSED, outcome["detail"])
    now = client.get("/keys", state="all", fingerprint=key["fingerprint"], name=key["name"])["keys"]
    # A deleted VM's held key is no longer listed.
    _report(order, next((each for each in now if each["instance_id"] == key["instance_id"]), key))


def _report(order: Order, key: Record) -> None:
    if order.as_json:
        terminal.show_json(key)
    else:
        now = "" if key["state"] == order.done.lower() else f" It is {key['state']}."
        terminal.say(f"{order.done} the key of {naming.address(key)}.{now}")


def _act_on_many(client: Client, order: Order, chosen: list[Record]) -> None:
    if order.action is Action.APPROVE:
        past = (Revocation.GONE, Revocation.REPLACED)  # no minion uses such a key any more
        chosen = [key for key in _waived(chosen, order.waive) if key["revoked_because"] not in past]
    outcomes: list[Record] = []
    for start in range(0, len(chosen), AT_ONCE):
        outcomes += key_actions.preview_and_confirm(client, order, chosen[start : start + AT_ONCE])
    skipped = [(key, o) for key, o in zip(chosen, outcomes, strict=True) if not o["done"]]
    if order.as_json:
        terminal.show_json({"keys": outcomes})
    elif chosen:
        for key, outcome in skipped:
            terminal.say(f"Skipped {naming.address(key)}: {outcome['detail']}")
        terminal.say(f"{order.done} {terminal.count(len(chosen) - len(skipped), 'key')}.")
    else:
        terminal.note("No key matches.")
    if skipped:
        raise Failure(Exit.REFUSED, f"The rules refused {terminal.count(len(skipped), 'key')}.")


def _waived(held: list[Record], waive: Collection[str]) -> list[Record]:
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
