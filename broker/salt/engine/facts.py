"""Keeps Compute's facts about each approved key's VM in the ledger, for the pillar module."""

import json

from broker.salt.engine.common import Json
from broker.salt.engine.ledger import Ledger
from broker.salt.engine.rules import Decision, bare, timestamp


def facts_that_count(kept: Json | None, offered: Json) -> Json:
    """Only an operator takes in newer facts. A broker that lost data takes them by itself."""
    if kept is None:
        return offered
    if offered["taken_at"] == kept["taken_at"]:
        return {**kept, "source": offered["source"]}  # it may have been renamed
    is_newer = timestamp(offered["taken_at"]) > timestamp(kept["taken_at"])
    return offered if offered["taken_by"] and is_newer else kept


class Facts:
    """The table `facts` outlasts a VM's keys. `served` says whose facts a minion id has now."""

    def __init__(self, ledger: Ledger) -> None:
        self.db = ledger.db

    def take(self, approval: Decision, record: Json) -> None:
        if not record.get("facts"):
            return  # the broker is older than the engine
        find = "SELECT facts FROM facts WHERE instance = ?"
        row = self.db.execute(find, (approval.instance,)).fetchone()
        kept = json.loads(row[0]) if row else None
        facts = {
            **facts_that_count(kept, record["facts"]),
            **{name: record[name] for name in ("project", "zone", "name", "instance_id")},
            "current_labels": record["current_labels"],
        }
        if facts != kept:
            self.db.execute(
                "REPLACE INTO facts VALUES (?, ?)", (approval.instance, json.dumps(facts))
            )
            self.db.execute("REPLACE INTO stale_pillars VALUES (?)", (approval.minion_id,))

    def drop(self, instance: str) -> None:
        self.db.execute("DELETE FROM facts WHERE instance = ?", (instance,))

    def serve(self, minion_id: str, approval: Decision | None) -> None:
        if approval is None:
            self.db.execute("DELETE FROM served WHERE minion_id = ?", (minion_id,))
            return
        row = (minion_id, bare(approval.key), approval.instance)
        if row != self.db.execute("SELECT * FROM served WHERE minion_id = ?", row[:1]).fetchone():
            self.db.execute("REPLACE INTO served VALUES (?, ?, ?)", row)

    def mark_whole(self) -> None:
        """After a full listing. From then on, an id that is not served has no approved key."""
        if self.db.execute("PRAGMA user_version").fetchone() == (0,):
            self.db.execute("PRAGMA user_version = 1")
