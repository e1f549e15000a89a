"""Which of the broker's decisions count on this master. No I/O and no clock."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from broker.salt.engine.common import Json


class Decision(NamedTuple):
    """What the broker said about one VM's key."""

    minion_id: str
    instance: str  # project/zone/id, which never repeats
    place: str  # project/zone/name, which a re-created VM inherits
    key: str
    # An "approved" key ends as "gone" with its VM, "replaced" by its VM's next key, or "revoked"
    # by an operator. A key that was never approved can be "rejected" or "banned". Lifting any ban
    # gives "unbanned". "admitted" recalls an operator's approval of a key since replaced.
    outcome: str
    at: float
    by_operator: bool

    @classmethod
    def of(cls, record: Json) -> "Decision":
        outcome = record["state"]
        if record.get("revoked_because") in ("gone", "replaced"):
            outcome = record["revoked_because"]
        elif outcome == "held":
            outcome = "banned" if "banned" in record["reasons"] else "unbanned"
        return cls(
            minion_id=record["minion_id"],
            instance="{project}/{zone}/{instance_id}".format_map(record),
            place="{project}/{zone}/{name}".format_map(record),
            key=record["public_key"].strip(),
            outcome=outcome,
            at=timestamp(record["decided_at"]),
            by_operator=outcome != "gone" and record["decided_by"] is not None,
        )

    def ends(self, approval: "Decision") -> bool:
        ends_key = self.outcome in ("revoked", "replaced") and self.key == approval.key
        return (
            self.instance == approval.instance
            and self.at >= approval.at
            and (self.outcome == "gone" or ends_key)
        )


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def decisions_in(record: Json) -> Iterator[Decision]:
    # Every record says when the key's ban was lifted, since a master may have missed that event.
    if lifted := record.get("unbanned_at"):
        yield Decision.of(record)._replace(
            outcome="unbanned", at=timestamp(lifted), by_operator=True
        )
    # It may also have missed that an operator let the VM back in, before the key was rotated.
    if record.get("revoked_because") == "replaced" and record.get("approved_by"):
        yield Decision.of(record)._replace(
            outcome="admitted", at=timestamp(record["approved_at"]), by_operator=True
        )
    # A held key is still undecided, unless an operator banned or unbanned it.
    if record["state"] != "held" or record["decided_by"]:
        yield Decision.of(record)


def bare(key: str) -> str:
    return "".join(key.split())


def same_key(one: str, other: str) -> bool:
    return bare(one) == bare(other)


def chronology(decision: Decision) -> tuple[float, bool]:
    # Replacing a key revokes one and approves the next at the same instant.
    return decision.at, decision.outcome == "approved"


def latest(decisions: Iterable[Decision]) -> Decision | None:
    return max(decisions, key=chronology, default=None)


def in_force(minion_id: str, past: Sequence[Decision]) -> Decision | None:
    """The approval whose key the master should accept for this id."""
    approval = latest(d for d in past if d.minion_id == minion_id and d.outcome == "approved")
    return None if approval is None or any(d.ends(approval) for d in past) else approval


def objection(new: Decision, past: Sequence[Decision], proven: bool = False) -> str | None:
    """Why an approval must not count. Only a broker that lost data sends such an approval.

    `proven` says that root on the VM vouched for the key.
    """
    rivals = (d for d in past if d.minion_id == new.minion_id and d.outcome == "approved")
    if any(d.ends(new) for d in past) or any(d.at >= new.at and d != new for d in rivals):
        return "this master has applied a later decision"
    if new.by_operator:
        return None

    current = in_force(new.minion_id, past)
    if current and current.instance != new.instance and current.place != new.place:
        return f"the id belongs to {current.place}, whose key was never revoked"
    if current and current.key == new.key:
        return None

    of_key = [d for d in past if same_key(d.key, new.key)]
    of_vm = [d for d in past if d.instance == new.instance]
    if stands("revoked", of_key) or stands("banned", of_key, undone_by="unbanned"):
        return "an operator has revoked or banned this key"
    if stands("replaced", of_key):
        return "this key has been replaced by a newer one"
    # Anyone can copy a public key, so rejecting a copy says nothing about the original.
    if stands("revoked", of_vm, "admitted") or stands("rejected", set(of_vm) & set(of_key)):
        return "an operator has turned this VM away"
    earlier = latest(d for d in of_vm if d.outcome == "approved")
    if earlier is None or earlier.key == new.key:
        return None

    # A rotation.
    if not proven:
        return "this VM had another key approved, and root has not vouched for this one"
    if any(d.outcome == "approved" for d in set(of_vm) & set(of_key)):
        return "this key has been replaced by a newer one"
    if turned_away(of_vm):
        return "an operator has rejected or banned a key of this VM"
    return None


def stands(outcome: str, about: Iterable[Decision], undone_by: str = "approved") -> bool:
    """Whether there is a decision with this outcome that no operator has undone since."""
    undoing = ("approved", undone_by)
    last = latest(
        d for d in about if d.outcome == outcome or (d.by_operator and d.outcome in undoing)
    )
    return last is not None and last.outcome == outcome


def turned_away(of_vm: Sequence[Decision]) -> bool:
    """Whether an operator has rejected or banned one of a VM's keys, and approved none since."""
    approvals = (d.at for d in of_vm if d.by_operator and d.outcome in ("approved", "admitted"))
    let_in_at = max(approvals, default=0)
    since = [d for d in of_vm if d.at > let_in_at]
    return stands("rejected", since) or any(
        stands("banned", (d for d in since if d.key == ban.key), undone_by="unbanned")
        for ban in since
        if ban.outcome == "banned"
    )
