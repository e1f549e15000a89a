"""A key as users see it, in answers and in events alike."""

from typing import Annotated, cast

from pydantic import Field

from broker.instances.views import Identity, identity
from broker.keys.case import ApprovedFacts
from broker.keys.reasons import Reason
from broker.model import KeyState, Revocation
from broker.runtime.queries import Time
from broker.store import tables
from broker.store.transaction import iso


class Key(Identity):
    source: str
    public_key: Annotated[str, Field(examples=["-----BEGIN PUBLIC KEY-----\n…"])]
    fingerprint: Annotated[str, Field(description="As `salt-key -f` prints it.")]
    state: KeyState
    reasons: list[Reason]
    pinned: bool
    proven: Annotated[bool, Field(description="Root vouched for it on the serial port.")]
    first_seen_at: Time
    decided_at: Time
    decided_by: Annotated[str | None, Field(description="Null for the broker's own decision.")]
    approved_at: Annotated[Time | None, Field(description="The last approval, even if revoked.")]
    approved_by: Annotated[str | None, Field(description="Null if that was the broker's own.")]
    facts: Annotated[
        ApprovedFacts | None,
        Field(description="Its VM's, as approved. Only an operator takes in newer ones."),
    ]
    current_labels: Annotated[dict[str, str], Field(examples=[{"salt": "minion", "role": "db"}])]
    revoked_because: Revocation | None
    unbanned_at: Annotated[
        Time | None,
        Field(description="When a ban on this key was lifted, unless one stands again."),
    ]
    revision: Annotated[int, Field(description="Of this key's last event.")]


def key(vm: tables.Instance, row: tables.Key) -> Key:
    return {
        **identity(vm),
        "minion_id": row.minion_id,
        "source": row.source,
        "public_key": row.public_key,
        "fingerprint": row.fingerprint,
        "state": row.state,
        "reasons": [Reason(reason) for reason in row.reasons],
        "pinned": row.pinned,
        "proven": row.proven,
        "first_seen_at": iso(row.first_seen_at),
        "decided_at": iso(row.decided_at),
        "decided_by": row.decided_by,
        "approved_at": iso(row.approved_at) if row.approved_at else None,
        "approved_by": row.approved_by,
        "facts": cast(ApprovedFacts | None, row.facts),
        "current_labels": vm.labels,
        "revoked_because": row.revoked_because,
        "unbanned_at": iso(row.unbanned_at) if row.unbanned_at else None,
        "revision": row.revision,
    }
