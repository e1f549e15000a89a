"""Shows what an action on keys would do, asks, and then does exactly that."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from broker.cli import naming, terminal
from broker.cli.client import Client, Record
from broker.cli.terminal import State
from broker.model import Action, KeyState

_ADDRESS = ("project", "zone", "instance_id", "fingerprint")


class Order(NamedTuple):
    action: Action
    # What the operator typed, which is `revoke` for rejecting approved keys.
    verb: str
    waive: Collection[str]
    note: str | None
    yes: bool
    as_json: bool

    @property
    def done(self) -> str:
        return "Revoked" if self.verb == "revoke" else self.action.done


def preview_and_confirm(
    client: Client, order: Order, keys: Sequence[Record], what: str = ""
) -> list[Record]:
    """Returns the outcome for each key. `what` names the keys in the question."""
    named = [{field: key[field] for field in _ADDRESS} for key in keys]
    body = {"keys": named, "waive": list(order.waive), "note": order.note}
    preview = client.post(f"/keys/{order.action}/preview", **body)
    if not order.as_json:
        _show(order, keys, preview)
    if possible := sum(outcome["done"] for outcome in preview["keys"]):
        what = what or terminal.count(possible, "key")
        terminal.confirm(f"{order.verb.capitalize()} {what}?", yes=order.yes)
        # With --yes, nobody has looked at the preview, so a change since is no reason to stop.
        confirmation = None if order.yes else preview["confirmation"]
        preview = client.post(f"/keys/{order.action}", **body, confirmation=confirmation)
    outcomes: list[Record] = preview["keys"]
    return outcomes


def show_changes(changes: Sequence[Record]) -> None:
    terminal.table(
        ["vm", "was", "becomes", "because", "fingerprint"],
        (
            [
                naming.address(change),
                State(change["before"]["state"]),
                State(change["after"]["state"] if change["after"] else "forgotten"),
                change["after"] and change["after"]["reasons"],
                change["fingerprint"],
            ]
            for change in changes
        ),
        empty="No key changes.",
    )


def _show(order: Order, keys: Sequence[Record], preview: Record) -> None:
    changes = {tuple(map(change.get, _ADDRESS)): change for change in preview["changes"]}
    rows = []
    for key, outcome in zip(keys, preview["keys"], strict=True):
        was, becomes = outcome["was"] or "unknown", "skipped"
        if outcome["done"]:
            change = changes.pop(tuple(map(key.get, _ADDRESS)), None)
            becomes = (
                was if not change else change["after"]["state"] if change["after"] else "forgotten"
            )
        because = outcome["code"] or outcome["overruled"]
        if order.action is not Action.APPROVE:
            because = because or key["revoked_because"] or key["reasons"]
        rows.append([naming.address(key), State(was), State(becomes), because, key["fingerprint"]])
    terminal.table(["vm", "was", "becomes", "because", "fingerprint"], rows)
    for key, outcome in zip(keys, preview["keys"], strict=True):
        for name, fact in outcome["newer_facts"].items():
            was, becomes = json.dumps(fact["from"]), json.dumps(fact["to"])
            terminal.say(f"In the pillar of {naming.address(key)}, {name}: {was} -> {becomes}")
    if changes:
        terminal.say(f"That also changes {terminal.count(len(changes), 'other key')}:")
        show_changes(list(changes.values()))
    if unseen := preview["unseen_changes"]:
        terminal.say(f"It changes {terminal.count(unseen, 'key')} outside this token's projects.")
    if revoked := sum(map(_is_revocation, preview["changes"])):
        count = terminal.count(revoked, "key")
        terminal.note(f"Masters will remove {count}, and lock out any minion that uses one.")


def _is_revocation(change: Record) -> bool:
    approved = [
        bool(s and s["state"] == KeyState.APPROVED) for s in (change["before"], change["after"])
    ]
    return approved == [True, False]
