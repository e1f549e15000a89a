"""Actions in two steps: show all that one would do, then do exactly that or nothing."""

import hashlib
from typing import Annotated

import orjson
from pydantic import Field
from sqlalchemy import select

from broker.instances import rereading
from broker.keys import actions
from broker.keys.actions import Batch, Result
from broker.model import Action, Principal, instance_ref
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Key
from broker.store.transaction import Snapshot

# Each costs calls to Compute, so a larger batch would keep its operator waiting for minutes.
MAX_REREAD = 50


class Preview(Result):
    rereads: Annotated[bool, Field(description="Whether confirming first reads the VMs again.")]
    confirmation: Annotated[str, Field(description="Send it with the same action and keys.")]


def preview(db: Snapshot, who: Principal, action: Action, batch: Batch) -> Preview:
    result = actions.carry_out_at_once(db, who, action, batch)
    shown = orjson.dumps([action, result, _decision_times(db, who, batch)])
    approvals = sum(key["done"] for key in result["keys"]) if action is Action.APPROVE else 0
    rereads = 0 < approvals <= MAX_REREAD
    return {**result, "rereads": rereads, "confirmation": hashlib.sha256(shown).hexdigest()}


async def confirm(
    runtime: Runtime, who: Principal, action: Action, batch: Batch, confirmation: str
) -> Result:
    """Raises the refusal `state_changed`, having done nothing, if the preview would now differ."""

    async def unchanged_preview() -> Preview:
        now = await runtime.read(preview, who, action, batch)
        if now["confirmation"] != confirmation:
            raise actions.changed_since_preview()
        return now

    shown = await unchanged_preview()
    if shown["rereads"]:  # a guest may have published another key since it was last read
        approved = (key for key in shown["keys"] if key["done"])
        refs = {instance_ref(key["project"], key["zone"], key["instance_id"]) for key in approved}
        await rereading.read_now(runtime, refs)
        shown = await unchanged_preview()
    return await actions.carry_out(runtime, who, action, batch, shown["keys"])


def _decision_times(db: Snapshot, who: Principal, batch: Batch) -> list[object]:
    """So that a decision made since the preview counts as a change, even if another undid it."""
    named = [(key.ref, key.fingerprint) for key in batch.keys if who.sees(key.project)]
    query = select(Key.ref, Key.fingerprint, Key.decided_at)
    times = {
        (ref, fingerprint): decided_at
        for some in queries.chunks(named)
        for ref, fingerprint, decided_at in db.session.execute(
            query.where(Key.ref.in_([ref for ref, _ in some]))
        )
    }
    return [times.get(key) for key in named]
