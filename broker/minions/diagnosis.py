"""Words what the masters have reported about one VM, for `why` and for waits."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import select

from broker.model import Principal
from broker.store.tables import Conflict, Key, Master, Minion
from broker.store.transaction import Snapshot

# Once a minion has joined, a hint is shown only while the attempts go on.
HINT_LASTS = timedelta(minutes=5)
WITHHELD = "It reports a fault. Only a token that covers all its sources can read the text."


def sees_whole(db: Snapshot, who: Principal, master: Master) -> bool:
    """Whether the caller may read the master's own words, which can name any of its projects."""
    seen = {source.name for source in db.settings.sources if who.sees(source.project)}
    return who.projects is None or (bool(master.sources) and seen.issuperset(master.sources))


def highstate_failure(highstate: Mapping[str, Any]) -> str:
    if highstate["error"] == "no_states":
        return "The last highstate failed: the top file gives this minion no states."
    if not highstate["failed_states"]:
        return "The last highstate failed before any state ran. Its states or pillar don't render."
    unnamed = highstate["failed"] - len(highstate["failed_states"])
    more = f", and {unnamed} more" if unnamed > 0 else ""
    return f"The last highstate failed in: {', '.join(highstate['failed_states'])}{more}."


def different_keys(master: Master, others: Sequence[Master]) -> str | None:
    differing = [
        other.name
        for other in others
        if master.fingerprint and other.fingerprint not in (None, master.fingerprint)
    ]
    if not differing:
        return None
    return (
        f"Its key differs from that of {', '.join(differing)}. "
        "A minion can use several masters only if they share one key pair."
    )


class OnMasters:
    """How one approved key stands on each master that reports for its source."""

    def __init__(self, db: Snapshot, who: Principal, key: Key) -> None:
        self._db, self._who, self._key = db, who, key
        everyone = db.session.scalars(select(Master).order_by(Master.name))
        self.masters = [master for master in everyone if key.source in master.sources]
        rows = select(Minion).filter_by(ref=key.ref, fingerprint=key.fingerprint)
        self._minions = {row.master: row for row in db.session.scalars(rows)}
        self.joined = sorted(name for name, row in self._minions.items() if row.joined_at)

    def obstacles(self) -> Iterator[str]:
        """Why each master that lacks the key does so."""
        for master in self.masters:
            conflict = self._db.session.get(Conflict, (master.name, self._key.minion_id))
            if trouble := master.problem or (conflict and conflict.detail):
                shown = trouble if sees_whole(self._db, self._who, master) else WITHHELD
                yield f"On {master.name}: {shown}"
            elif master.revision < self._key.revision:
                yield f"{master.name} has not got that far yet."

    def not_joined(self) -> Iterator[str]:
        """The masters that a minion has not joined, although it has joined another."""
        joined = [master for master in self.masters if master.name in self.joined]
        for master in self.masters:
            if joined and master.reports_joins and master not in joined:
                cause = different_keys(master, joined) or ""
                yield f"It has not joined the master {master.name}. {cause}".strip()

    def hints(self) -> Iterator[str]:
        for name, row in sorted(self._minions.items()):
            if not row.hint:
                continue
            at = datetime.fromisoformat(row.hint["at"])
            if row.joined_at and at < max(row.joined_at, self._db.now - HINT_LASTS):
                continue
            attempt = (
                f"its key under another id, {row.hint['other_id']}"
                if row.hint["other_id"]
                else f"its id with another key, {row.hint['other_key']}"
            )
            yield f"Unverified, since anyone can try to sign in: {name} was offered {attempt}."
