"""Saves the broker's decisions in the ledger, and makes Salt's key files match it."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from broker.salt.engine.common import SAFE_NAME, Json, Problem, read_text
from broker.salt.engine.facts import Facts
from broker.salt.engine.ledger import Ledger, key_folder, locked_ledger
from broker.salt.engine.rules import Decision, chronology, decisions_in, objection, same_key
from broker.salt.engine.salt_calls import Salt


class KeyStatus(NamedTuple):
    installed: Decision | None  # the approval whose key the master has accepted
    conflict: str | None


class Master:
    def __init__(self, salt: Salt, rotate_seconds: float = 0) -> None:
        self.salt, self.rotate_seconds = salt, rotate_seconds

    def approvals(self) -> list[Decision]:
        with locked_ledger(self.salt.opts) as ledger:
            return ledger.approvals()

    def mark_facts_whole(self) -> None:
        with locked_ledger(self.salt.opts) as ledger:
            Facts(ledger).mark_whole()

    def apply(
        self,
        records: Iterable[Json],
        minion_ids: Iterable[str] = (),
        forgotten: Collection[Decision] = (),
    ) -> dict[str, KeyStatus]:
        """Apply key records, and check `minion_ids` too. Safe to repeat, or to run twice at once.

        `forgotten` holds the ledger's approvals that the broker no longer knows.
        """
        decisions = {decision: record for record in records for decision in decisions_in(record)}
        touched = set(filter(SAFE_NAME.fullmatch, minion_ids))
        with locked_ledger(self.salt.opts) as ledger:
            update = Update(self.salt, ledger)
            with ledger.db:
                for decision in sorted(decisions, key=chronology):
                    touched.update(update.record(decision, decisions[decision]))
            update.sync(touched, forgotten)
            ledger.rotate_if_due(self.salt.rotate, self.rotate_seconds)
            if update.changes:
                self.salt.announce(update.changes)
        return {
            minion_id: KeyStatus(update.installed.get(minion_id), update.conflicts.get(minion_id))
            for minion_id in touched | update.conflicts.keys()
        }


class Update:
    """One change to the ledger and the key files, made while holding the lock."""

    def __init__(self, salt: Salt, ledger: Ledger) -> None:
        self.salt = salt
        self.folder = key_folder(salt.opts)
        self.ledger, self.facts = ledger, Facts(ledger)
        self.changes: list[Json] = []
        self.installed: dict[str, Decision] = {}
        self.conflicts: dict[str, str] = {}

    def record(self, new: Decision, record: Json) -> list[str]:
        """Put a decision in the ledger if it counts. Returns the ids that it may affect."""
        if not SAFE_NAME.fullmatch(new.minion_id):
            if new.outcome == "approved":
                self.conflicts[new.minion_id] = (
                    "This id is not safe as a file name. Change the source's minion_id."
                )
            return []
        current, proven = self.ledger.approval(new.minion_id), record.get("proven", False)
        if new.outcome == "approved" and (why := objection(new, self.ledger.about(new), proven)):
            if not current or current.key != new.key:
                self.conflicts[new.minion_id] = (
                    f"Not installed, because {why}; the broker's database may have been restored. "
                    f"Run `broker keys reject {new.place}`, then approve the key that is right."
                )
        elif new != current:
            self.ledger.add(new)
            # Even if the file is already gone, its minion may still be connected.
            if current and new.ends(current):
                self.ledger.cut_off(new.minion_id, because=new)
            elif current and new.outcome == "approved" and new.instance != current.instance:
                self.ledger.mark_stale(new.minion_id)  # a successor, perhaps with the same key
        if new.outcome == "approved":
            current = self.ledger.approval(new.minion_id) if new != current else current
            if current and (current.instance, current.key) == (new.instance, new.key):
                self.facts.take(current, record)
        elif new.outcome == "gone" and current and new.ends(current):
            self.facts.drop(new.instance)
        return [decision.minion_id for decision in self.ledger.of_vm(new.instance)]

    def sync(self, minion_ids: Iterable[str], forgotten: Collection[Decision]) -> None:
        """Make these ids' files match the ledger."""
        due = []
        with self.ledger.db:
            for minion_id in minion_ids:
                with self.noting_conflict(minion_id):
                    if approval := self.make_way(minion_id, forgotten):
                        due.append(approval)
        # After the old keys are out and before the new ones are in, so that nothing is inherited.
        self.ledger.clear_stale("stale_caches", self.salt.forget)
        self.ledger.clear_stale("stale_pillars", self.salt.expire_pillars)
        for approval in due:
            with self.noting_conflict(approval.minion_id):
                self.install(approval)
        if self.changes:
            (self.folder / "minions" / ".key_cache").unlink(missing_ok=True)

    @contextmanager
    def noting_conflict(self, minion_id: str) -> Iterator[None]:
        try:
            yield
        except Problem as conflict:
            self.conflicts[minion_id] = str(conflict)
        except OSError as error:
            self.conflicts[minion_id] = f"{error}. The master's user must own its keys."

    def make_way(self, minion_id: str, forgotten: Collection[Decision]) -> Decision | None:
        """Delete this id's key if it is no longer approved. Returns the approval to install."""
        approval = self.ledger.approval(minion_id)
        self.facts.serve(minion_id, approval)
        accepted = self.read("minions", minion_id)
        if accepted and not (approval and same_key(accepted, approval.key)):
            # A key that was approved for another id doesn't belong in the place of an approved one.
            used = self.ledger.last_use(accepted, None if approval else minion_id)
            if used:
                self.evict(minion_id, because=used)
            elif approval:
                raise Problem(
                    "The master has accepted another key for this id, which the broker never "
                    f"approved. To replace it, run `salt-key -d {minion_id}` on the master."
                )
        if approval and not accepted and approval in forgotten:
            # The broker can't revoke a key that it has forgotten, so let `salt-key -d` do that.
            self.ledger.add(approval._replace(outcome="gone", by_operator=False))
            self.facts.serve(minion_id, None)
            return None
        if approval and same_key(self.read("minions_rejected", minion_id), approval.key):
            raise Problem(
                "This key was rejected on the master. To let it in, "
                f"run `salt-key -d {minion_id}` there."
            )
        if approval and not accepted:
            self.ledger.mark_stale(minion_id)  # `salt-key -d` can leave an earlier minion's pillar
        return approval

    def evict(self, minion_id: str, because: Decision) -> None:
        self.ledger.cut_off(minion_id, because)
        self.ledger.db.commit()  # first, so that no crash leaves a minion connected for good
        (self.folder / "minions" / minion_id).unlink(missing_ok=True)
        self.changes.append({"act": "delete", "id": minion_id})

    def install(self, approval: Decision) -> None:
        minion_id, key = approval.minion_id, approval.key
        path = self.folder / "minions" / minion_id
        # Salt compares keys as text, and ignores only line ends and outer blanks.
        if not path.exists() or path.read_text("utf-8", "replace").strip() != key:
            draft = self.folder / ".bootstrap_broker.next"
            draft.write_text(key + "\n", "utf-8")
            draft.replace(path)
            self.changes.append({"act": "accept", "id": minion_id, "pub": key + "\n"})
        self.installed[minion_id] = approval
        for others in ("minions_pre", "minions_denied", "minions_rejected"):
            (self.folder / others / minion_id).unlink(missing_ok=True)

    def read(self, state: str, minion_id: str) -> str:
        with suppress(FileNotFoundError):
            return read_text(self.folder / state / minion_id)
        return ""
