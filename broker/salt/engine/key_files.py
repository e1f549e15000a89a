"""Saves the broker's decisions in the ledger, and makes Salt's key files match it."""

import fcntl
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from broker.salt.engine.common import SAFE_NAME, Json, Problem, read_text
from broker.salt.engine.ledger import Ledger
from broker.salt.engine.rules import (
    Decision,
    chronology,
    decisions_in,
    in_force,
    latest,
    objection,
    same_key,
)
from broker.salt.engine.salt_calls import Salt


def key_folder(opts: Json) -> Path:
    driver = opts.get("keys.cache_driver", "localfs_key")
    if driver != "localfs_key":
        raise Problem(
            f"this master keeps its keys in {driver!r}, which the engine can't serve. "
            "Set keys.cache_driver to localfs_key, Salt's default."
        )
    return Path(opts["cluster_pki_dir"] if opts.get("cluster_id") else opts["pki_dir"])


class KeyStatus(NamedTuple):
    owned: bool  # the accepted key is the one that the ledger approves
    conflict: str | None


class Master:
    def __init__(self, salt: Salt, rotate_seconds: float = 0) -> None:
        self.salt, self.rotate_seconds = salt, rotate_seconds

    def apply(
        self,
        records: Iterable[Json],
        minion_ids: Iterable[str] = (),
        approved: Collection[str] | None = None,
    ) -> dict[str, KeyStatus]:
        """Apply key records, and check `minion_ids` too. Safe to repeat, or to run twice at once.

        `approved` is every id that the broker approves at present, if the caller knows that.
        """
        decisions = [decision for record in records for decision in decisions_in(record)]
        touched = set(filter(SAFE_NAME.fullmatch, minion_ids))
        path = Path(self.salt.opts["pki_dir"], "bootstrap_broker.db")  # people wipe cachedir
        try:
            with path.with_suffix(".lock").open("a") as lock, closing(sqlite3.connect(path)) as db:
                fcntl.flock(lock, fcntl.LOCK_EX)
                update = Update(self.salt, Ledger(db))
                with db:
                    for decision in sorted(decisions, key=chronology):
                        touched.update(update.record(decision))
                for minion_id in touched:
                    try:
                        update.sync(minion_id, approved is not None and minion_id not in approved)
                    except Problem as conflict:
                        update.conflicts[minion_id] = str(conflict)
                    except OSError as error:
                        update.conflicts[minion_id] = (
                            f"{error}. The master's user must own its keys."
                        )
                if update.changes:
                    (update.folder / "minions" / ".key_cache").unlink(missing_ok=True)
                update.ledger.rotate_if_due(self.salt.rotate, self.rotate_seconds)
                if update.changes:
                    self.salt.announce(update.changes)
        except sqlite3.Error as error:
            raise Problem(
                f"can't use {path}: {error}. Check its owner and the free space, or restore it."
            ) from error
        return {
            minion_id: KeyStatus(minion_id in update.owned, update.conflicts.get(minion_id))
            for minion_id in touched | update.conflicts.keys()
        }


class Update:
    """One change to the ledger and the key files, made while holding the lock."""

    def __init__(self, salt: Salt, ledger: Ledger) -> None:
        self.salt = salt
        self.folder = key_folder(salt.opts)
        self.ledger = ledger
        self.changes: list[Json] = []
        self.owned: set[str] = set()
        self.conflicts: dict[str, str] = {}

    def record(self, new: Decision) -> list[str]:
        """Put a decision in the ledger if it counts. Returns the ids that it may affect."""
        if not SAFE_NAME.fullmatch(new.minion_id):
            if new.outcome == "approved":
                self.conflicts[new.minion_id] = (
                    "This id is not safe as a file name. Change the source's minion_id."
                )
            return []
        past = self.ledger.about(new.minion_id, new.instance, new.key)
        current = in_force(new.minion_id, past)
        if new.outcome == "approved" and (why := objection(new, past)):
            if not current or current.key != new.key:
                self.conflicts[new.minion_id] = (
                    f"Not installed, because {why}; the broker's database may have been restored. "
                    f"Run `broker keys reject {new.place}`, then approve the key that is right."
                )
        elif new not in past:
            self.ledger.add(new)
            # Even if the file is already gone, its minion may still be connected.
            if current and new.ends(current):
                self.ledger.owe_rotation(urgent=new.outcome != "gone")
        return self.ledger.ids_of(new.instance)

    def sync(self, minion_id: str, unknown_to_broker: bool) -> None:
        """Make one id's files match the ledger."""
        past = self.ledger.about(minion_id)
        if not past:
            return
        approval = in_force(minion_id, past)
        accepted = self.read("minions", minion_id)
        if approval and not accepted and unknown_to_broker:
            # The broker can't revoke a key that it has forgotten, so let `salt-key -d` do that.
            with self.ledger.db:
                self.ledger.add(approval._replace(outcome="gone", by_operator=False))
            return
        if accepted and not (approval and same_key(accepted, approval.key)):
            ours = latest(
                d
                for d in past
                if d.minion_id == minion_id
                and d.outcome in ("approved", "gone", "revoked")
                and same_key(d.key, accepted)
            )
            if ours:
                self.evict(minion_id, urgent=ours.outcome != "gone")
            elif approval:
                raise Problem(
                    "The master has accepted another key for this id, which the broker never "
                    f"approved. To replace it, run `salt-key -d {minion_id}` on the master."
                )
        if approval:
            self.owned.add(minion_id)
            self.install(minion_id, approval.key)

    def evict(self, minion_id: str, urgent: bool) -> None:
        self.ledger.owe_rotation(urgent)
        self.ledger.db.commit()  # first, so that no crash leaves a minion connected for good
        (self.folder / "minions" / minion_id).unlink(missing_ok=True)
        self.changes.append({"act": "delete", "id": minion_id})
        self.salt.forget(minion_id)

    def install(self, minion_id: str, key: str) -> None:
        if same_key(self.read("minions_rejected", minion_id), key):
            raise Problem(
                "This key was rejected on the master. To let it in, "
                f"run `salt-key -d {minion_id}` there."
            )
        path = self.folder / "minions" / minion_id
        # Salt compares keys as text, and ignores only line ends and outer blanks.
        if not path.exists() or path.read_text("utf-8", "replace").strip() != key:
            draft = self.folder / ".bootstrap_broker.draft"
            draft.write_text(key + "\n", "utf-8")
            draft.replace(path)
            self.changes.append({"act": "accept", "id": minion_id, "pub": key + "\n"})
        for others in ("minions_pre", "minions_denied", "minions_rejected"):
            (self.folder / others / minion_id).unlink(missing_ok=True)

    def read(self, state: str, minion_id: str) -> str:
        with suppress(FileNotFoundError):
            return read_text(self.folder / state / minion_id)
        return ""
