"""The keys that were ever approved, by minion id and by digest.

Thousands of VMs can share one key. So each id and digest is loaded once, and then kept up to date.
"""

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import or_

from broker.keys import rows
from broker.keys.case import NEVER, Key
from broker.store import tables
from broker.store.transaction import Snapshot

_EVER_APPROVED = tables.Key.approved_at.is_not(None)


class Group:
    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], Key] = {}
        self.keys: Collection[Key] = self._keys.values()
        self.last_decision: datetime = NEVER

    def add(self, key: Key) -> None:
        self._keys[key.id] = key
        self.last_decision = max(self.last_decision, key.decided_at)


class Precedents:
    def __init__(self) -> None:
        self.by_minion_id: dict[str, Group] = {}
        self.by_digest: dict[str | None, Group] = {}
        self._revision = 0

    def load(self, db: Snapshot, minion_ids: set[str], digests: set[str | None]) -> None:
        by_id = {each: Group() for each in minion_ids if each not in self.by_minion_id}
        by_digest = {each: Group() for each in digests if each not in self.by_digest}
        if by_id or by_digest:
            wanted = or_(tables.Key.minion_id.in_(by_id), tables.Key.digest.in_(by_digest))
            for key in rows.load_keys(db, wanted, _EVER_APPROVED):
                _add(key, by_id.get(key.minion_id), by_digest.get(key.digest))
            self.by_minion_id |= by_id
            self.by_digest |= by_digest

    def update(self, key: Key) -> None:
        if key.approved_at:
            _add(key, self.by_minion_id.get(key.minion_id), self.by_digest.get(key.digest))

    def catch_up(self, db: Snapshot) -> None:
        """Take in what has been decided since the previous transaction began."""
        if self.by_minion_id:
            for key in rows.load_keys(db, tables.Key.revision > self._revision):
                self.update(key)
        self._revision = db.revision


def _add(key: Key, *groups: Group | None) -> None:
    for group in filter(None, groups):
        group.add(key)
