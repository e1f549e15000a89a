"""Previews random batches on generated fleets, and compares each with what confirming it stores."""

import asyncio
from collections.abc import Iterator
from unittest import mock

from sqlalchemy import select

from broker.auth.tokens import OWNER
from broker.instances import rereading
from broker.keys import actions, decisions, previews
from broker.keys.precedents import Precedents
from broker.keys.reasons import Refusal
from broker.model import Action, Principal, Scope
from broker.store.tables import Key
from broker.store.transaction import Snapshot, Transaction
from soak import histories
from soak.result import Result

BATCHES = 6
LIMITED = Principal("limited", Scope.APPROVE, frozenset({"prod"}))


class OneTransaction:
    """Stands in for the runtime, since a history is never committed."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx

    def snapshot(self) -> Snapshot:
        self.tx.session.flush()
        return Snapshot(self.tx.session, self.tx.settings, self.tx.now)

    async def read(self, query, *arguments):
        return query(self.snapshot(), *arguments)

    async def write(self, change, *arguments):
        return change(self.tx, *arguments)


class Previewing(histories.History):
    def play(self) -> None:
        super().play()
        # Tiny steps, so that these small batches span several as large ones do.
        with (
            mock.patch.object(actions, "AT_ONCE", 2),
            mock.patch.object(decisions, "AT_ONCE", 2),
            mock.patch.object(rereading, "read_now", mock.AsyncMock()),
        ):
            for _ in range(BATCHES):
                self.preview_and_confirm()

    def preview_and_confirm(self) -> None:
        runtime, action = OneTransaction(self.tx), self.random.choice([Action.APPROVE, *Action])
        who = self.random.choice([OWNER, OWNER, LIMITED])
        batch = self.some_keys(self.random.randint(1, 6))
        untouched = self.stored()
        shown = previews.preview(runtime.snapshot(), who, action, batch)
        assert self.stored() == untouched, "the preview stored something"
        if interrupted := self.random.random() < 0.5:
            self.step()
        before = self.stored()
        try:
            result = asyncio.run(
                previews.confirm(runtime, who, action, batch, shown["confirmation"])
            )
        except Refusal:
            assert interrupted, "refused though nothing had happened"
            assert self.stored() == before, "refused, yet something was stored"
            return
        after = self.stored()
        changed = {
            key: (was, after.get(key)) for key, was in before.items() if after.get(key) != was
        }
        seen = {key: change for key, change in changed.items() if who.sees(key[0].split("/")[0])}
        promised = {
            ("{project}/{zone}/{instance_id}".format_map(c), c["fingerprint"]): (
                c["before"],
                c["after"],
            )
            for c in shown["changes"]
        }
        assert promised == seen, f"{action} promised {promised}, and stored {seen}"
        assert shown["unseen_changes"] == len(changed) - len(seen)
        assert result["keys"] == shown["keys"], f"{action} had other outcomes than it showed"
        self.note_bans(action, result)
        self.check()

    def stored(self) -> dict[tuple[str, str], dict]:
        query = select(Key.ref, Key.fingerprint, Key.state, Key.reasons, Key.source)
        return {
            (ref, fingerprint): {"state": state, "reasons": reasons, "source": source}
            for ref, fingerprint, state, reasons, source in self.tx.session.execute(query)
        }


def broken_previews() -> dict[str, object]:
    preview = previews.preview

    def unchecked(*arguments):
        return {**preview(*arguments), "confirmation": "the same whatever happens"}

    def blind_to(owner: type, method: str):
        def blind_preview(*arguments):
            with mock.patch.object(owner, method, lambda *_: None):
                return preview(*arguments)

        return mock.patch.object(previews, "preview", blind_preview)

    return {
        "changes since the preview": mock.patch.object(previews, "preview", unchecked),
        "earlier keys of the batch": blind_to(Precedents, "update"),
        "other VMs": blind_to(decisions.Decisions, "review_affected"),
    }


def run(quick: bool) -> Iterator[Result]:
    count = 20 if quick else 2000
    faults = histories.played(Previewing, count)
    seen = faults or "each equalled the result, or was refused after a change"
    yield Result(f"{count * BATCHES:,} previews of generated batches", seen, not faults)
    trial = "The same with previews that overlook something"
    yield histories.with_each_fault(trial, Previewing, broken_previews())
