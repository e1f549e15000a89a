"""Follows the broker's event feed and Salt's event bus, and reports back to the broker."""

import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NoReturn

from broker.salt.engine.client import HOLD_SECONDS, Broker
from broker.salt.engine.common import SAFE_NAME, VERSION, Json, Outage, Problem, fingerprint, log
from broker.salt.engine.key_files import KeyStatus, Master
from broker.salt.engine.ledger import key_folder
from broker.salt.engine.minions import Minions
from broker.salt.engine.options import Options
from broker.salt.engine.refresh import Refresher
from broker.salt.engine.rules import Decision, same_key
from broker.salt.engine.salt_calls import Salt
from broker.salt.engine.threads import WorkQueue, background, forever

__opts__: Json  # the master's configuration, supplied by Salt's loader

KEY_EVENTS = ("key.approved", "key.revoked", "key.rejected", "key.held", "key.unbanned")
FEED_EVENTS = (*KEY_EVENTS, "instance.discovered", "instance.updated")
REPORT_LIMIT = 10_000


class Engine:
    def __init__(self, salt: Salt, options: Options) -> None:
        self.salt, self.options, self.broker = salt, options, Broker(options)
        self.master, self.refresher = Master(salt, options.rotate_seconds), Refresher(self.broker)
        self.minions = Minions(salt, self.broker, self.installed)
        self.lock = threading.RLock()
        self.approved: dict[str, Json] = {}  # the broker's view, by minion id
        self.statuses: dict[str, KeyStatus] = {}  # the master's
        self.forgotten: set[Decision] = set()  # approvals that the master has and the broker lacks
        self.revision: int | None = None
        self.problem: str | None = None
        self.knows_keys = threading.Event()
        self.report_due, self.has_reported = threading.Event(), threading.Event()
        self.repairs = WorkQueue(lambda ids: self.take([], ids), pause=0.05, size=100_000)

    def run(self) -> NoReturn:
        for work in (self.refresher.known, self.refresher.unknown, self.repairs):
            background(work.step)
        for step in (self.listen, self.report, self.note_minions, self.send_minions):
            background(step)
        forever(self.follow, self.failed)

    def follow(self) -> None:
        """List every key, then follow the feed until it is time to list again."""
        sources = self.options.sources
        accepted = [path.name for path in (key_folder(self.salt.opts) / "minions").iterdir()]
        # Finish what a crash cut short, and any rotation that is due, even with the broker down.
        self.take([], () if self.statuses else accepted)
        self.knows_keys.set()
        # Read these first, or a key that another master of a cluster adds would look forgotten.
        approvals = self.master.approvals()
        self.broker.forget_credentials()
        listing = self.broker.call("GET", "keys", state="all", source=sources)
        listed = {key["minion_id"] for key in listing["keys"] if key["state"] == "approved"}
        forgotten = {each for each in approvals if each.minion_id not in listed}
        if sources and (ids := {each.minion_id for each in forgotten}):
            # A key that has left this master's sources is revoked under another.
            revoked = self.broker.call("GET", "keys", state="revoked")["keys"]
            listing["keys"] += [key for key in revoked if key["minion_id"] in ids]
        with self.lock:
            self.forgotten = forgotten
            known, self.approved = self.approved, {}
            self.take(listing["keys"], [*accepted, *known], listing["revision"])
        self.master.mark_facts_whole()
        keyless = self.broker.call("GET", "instances", stage="no_key", source=sources)
        self.refresher.expected = {vm["minion_id"]: 0 for vm in keyless["instances"]}

        until = time.monotonic() + self.options.reconcile_seconds
        while (left := until - time.monotonic()) > 0:
            wait = min(HOLD_SECONDS, int(left) + 1)
            feed = self.broker.call(
                "GET", "events", after=self.revision, wait=wait, types=FEED_EVENTS, source=sources
            )
            records, labels = [], {}
            for event in feed["events"]:
                data = event["data"]
                if event["type"] in KEY_EVENTS:
                    records.append(data)
                else:
                    self.refresher.expect(data["minion_id"])
                    if "labels" in data.get("changed", ()):
                        labels[data["minion_id"], data["instance_id"]] = data["labels"]
            self.take(records, revision=feed["revision"])
            self.relabel(labels)

    def relabel(self, labels: dict[tuple[str, str], Json]) -> None:
        records = [
            {**record, "current_labels": new}
            for (minion_id, instance_id), new in labels.items()
            if (record := self.approved.get(minion_id)) and record["instance_id"] == instance_id
        ]
        if records:
            self.take(records)

    def take(
        self, records: list[Json], minion_ids: Collection[str] = (), revision: int | None = None
    ) -> None:
        """Apply records, up to `revision` of the feed, and check `minion_ids`."""
        with self.lock:
            for record in records:
                minion_id, held = record["minion_id"], self.approved.get(record["minion_id"])
                if record["state"] == "approved":
                    self.approved[minion_id] = record
                    self.forgotten.discard(Decision.of(record))
                elif held and all(held[f] == record[f] for f in ("instance_id", "fingerprint")):
                    del self.approved[minion_id]
            ids = {*minion_ids, *(record["minion_id"] for record in records)}
            # Applying the current approvals again keeps their conflicts up to date.
            due = [record for record in records if record["state"] != "approved"]
            due += [self.approved[minion_id] for minion_id in ids & self.approved.keys()]
            found = self.master.apply(due, ids, self.forgotten)

            for minion_id in ids | found.keys():
                before, now = self.statuses.pop(minion_id, None), found.get(minion_id)
                if now and (now.installed or now.conflict):
                    self.statuses[minion_id] = now
                if now and now.conflict and now != before:
                    log.warning("bootstrap_broker: %r: %s", minion_id, now.conflict)
                if before != self.statuses.get(minion_id):
                    self.report_due.set()
            self.minions.follow(records)
            if revision is not None:
                if (revision, None) != (self.revision, self.problem):
                    self.report_due.set()
                self.revision, self.problem = revision, None

    def installed(self, minion_id: str) -> Decision | None:
        with self.lock:  # its minion can be quicker than the `take` that installs the key
            status = self.statuses.get(minion_id)
            return status.installed if status else None

    def note_minions(self) -> None:
        self.knows_keys.wait(0 if self.problem else HOLD_SECONDS)  # or events would pile up
        self.minions.note()

    def send_minions(self) -> None:
        self.has_reported.wait()  # the broker takes nothing from a master that it doesn't know
        self.minions.send()

    def failed(self, message: str) -> None:
        if message != self.problem:
            self.problem = message
            self.report_due.set()

    def listen(self) -> None:
        with self.salt.bus(listen=True) as bus:
            while True:
                if event := bus.get_event(wait=HOLD_SECONDS, tag="", full=True):
                    self.hear(event["tag"], event["data"])

    def hear(self, tag: str, data: Json) -> None:
        # A minion chooses what its events hold, and a strange one must not stop the listening.
        with suppress(TypeError, LookupError, AttributeError, ValueError):
            self.minions.hear(tag, data)
        refused = tag == "salt/auth" and data.get("act") != "accept"
        minion_id = data.get("id") if refused or tag == "salt/key" else None
        if not isinstance(minion_id, str) or not SAFE_NAME.fullmatch(minion_id):
            return
        if not refused and data.get("act") == "accept":
            approval = self.installed(minion_id)
            if approval and same_key(str(data.get("pub")), approval.key):
                return  # the engine's own event, of which there can be thousands at once
        # Somebody ran salt-key, or a sign-in raced with an accept and undid it.
        self.repairs.add(minion_id)
        if refused:
            self.refresher.add(minion_id)

    def report(self) -> None:
        self.report_due.wait(HOLD_SECONDS)
        self.report_due.clear()
        if self.revision is None and not self.problem:
            return  # "revision 0" would tell the broker that nothing is installed
        with self.lock:
            known = sorted(i for i in self.statuses.items() if SAFE_NAME.fullmatch(i[0]))
            conflicts = [
                {"minion_id": minion_id, "detail": status.conflict[:1000]}
                for minion_id, status in known
                if status.conflict
            ]
            unknown = [i for i, status in known if status.installed in self.forgotten]
            report = {
                "revision": self.revision or 0,
                "salt_version": self.salt.version(),
                "engine_version": VERSION,
                "fingerprint": fingerprint(own_key) if (own_key := self.salt.own_key()) else None,
                "problem": self.problem and self.problem[:2000],
                "conflicts": conflicts[:REPORT_LIMIT],
                "unknown": unknown[:REPORT_LIMIT],
            }
        path = f"masters/{self.options.name}"
        try:
            self.broker.call("PUT", path, {**report, "sources": self.options.sources})
        except Outage:
            self.report_due.set()
            raise
        except Problem:
            if not report["problem"]:
                raise
            self.broker.call("PUT", path, report)  # the problem may be an unknown source
        self.has_reported.set()
        time.sleep(0.1)  # a burst of changes makes one report


def apply(opts: Json, records: list[Json], minion_ids: Iterable[str] = ()) -> dict[str, KeyStatus]:
    """For a reactor that gets key records by webhook, on a master that runs no engine."""
    return Master(Salt(opts)).apply(records, minion_ids)


def check(opts: Json, config: Json) -> str | None:
    """For the installer: raise what would stop the engine, or give the master's fingerprint."""
    options = options_for(opts, config)
    key_folder(opts)
    Broker(options).call("GET", "keys", source=options.sources, limit=1)
    return fingerprint(own_key) if (own_key := Salt(opts).own_key()) else None


def options_for(opts: Json, config: Json) -> Options:
    return Options.of({"name": opts["id"].removesuffix("_master"), **config})


def start(**config: Any) -> NoReturn:
    """Salt's entry point. It never returns, since Salt would only start it again."""
    opts = dict(__opts__)  # noqa: F821
    forever(lambda: Engine(Salt(opts), options_for(opts, config)).run())
