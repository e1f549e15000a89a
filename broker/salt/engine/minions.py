"""Notes which minions have joined and how their highstates went, and tells the broker."""

import json
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from broker.salt.engine.client import Broker
from broker.salt.engine.common import SAFE_NAME, Json, fingerprint
from broker.salt.engine.highstates import highstates_in
from broker.salt.engine.ledger import key_folder
from broker.salt.engine.rules import Decision, timestamp
from broker.salt.engine.salt_calls import Salt

REPORTS_AT_ONCE = 200
HINT_SECONDS = 60  # between two hints about one VM, since anyone can cause them


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


class Minions:
    """Each VM's report is a file in `pki_dir`, so it outlasts a restart or the broker's outage.

    `hear` only queues work. One thread runs `note` and writes the files, and another runs `send`.
    """

    def __init__(
        self, salt: Salt, broker: Broker, installed: Callable[[str], Decision | None]
    ) -> None:
        self.salt, self.broker, self.installed = salt, broker, installed
        self.folder = Path(salt.opts["pki_dir"], "bootstrap_broker_minions")
        self.work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.ids: dict[str, str] = {}  # of approved keys, by fingerprint
        self.due = threading.Condition()
        self.changed: set[Decision] = set()
        self.repeats: set[Decision] = set()

    def hear(self, tag: str, data: Json) -> None:
        minion_id = data.get("id")
        if tag.startswith("minion/refresh/"):  # it has fetched its pillar
            minion_id = data.get("Minion data cache refresh")
        if not isinstance(minion_id, str) or not SAFE_NAME.fullmatch(minion_id):
            return
        # Salt passes on a minion's message only after checking it against the accepted key.
        # `salt/auth` proves nothing: anyone can present a public key.
        if tag.startswith("minion/refresh/") or data.get("cmd") in ("_return", "_minion_event"):
            is_return = tag.startswith("salt/job/") and tag.endswith(f"/ret/{minion_id}")
            highstates = list(highstates_in(data)) if is_return else []
            at = timestamp(data["_stamp"].removesuffix("+00:00") + "Z")
            self.work.put(partial(self.heard_from, minion_id, at, highstates))
        elif tag == "salt/auth" and data.get("act") != "accept" and data.get("pub"):
            self.work.put(partial(self.refused, minion_id, fingerprint(str(data["pub"]))))

    def follow(self, records: Iterable[Json]) -> None:
        """Repeat each approved key's report, since the broker may have lost it."""
        for record in sorted(records, key=lambda record: record["state"] == "approved"):
            decision = Decision.of(record)
            if decision.outcome == "approved":
                self.ids[record["fingerprint"]] = decision.minion_id
                self.queue(self.repeats, decision)
            elif self.ids.get(record["fingerprint"]) == decision.minion_id:
                del self.ids[record["fingerprint"]]
            if decision.outcome == "gone":
                self.work.put(partial(self.path(decision).unlink, missing_ok=True))

    def note(self) -> None:
        self.work.get()()

    def heard_from(self, minion_id: str, at: float, highstates: list[Json]) -> None:
        approval = self.installed(minion_id)
        if not approval or at < self.accepted_at(minion_id):
            return  # it was sent with an earlier key
        report = self.read(approval)
        if highstates or "joined_at" not in report:
            report.setdefault("joined_at", iso(at))
            runs = report.get("highstates", []) + [{**h, "at": iso(at)} for h in highstates]
            # The last one, and the last success before it.
            report["highstates"] = [run for run in runs[:-1] if run["ok"]][-1:] + runs[-1:]
            self.write(approval, report)

    def refused(self, minion_id: str, key: str) -> None:
        by_id, by_key = self.installed(minion_id), self.installed(self.ids.get(key, ""))
        if by_id and fingerprint(by_id.key) != key:
            self.hint(by_id, other_key=key)
        if by_key and by_key.minion_id != minion_id and fingerprint(by_key.key) == key:
            self.hint(by_key, other_id=minion_id)

    def hint(self, approval: Decision, **what: str) -> None:
        report, now = self.read(approval), time.time()
        if "hint" not in report or abs(now - timestamp(report["hint"]["at"])) > HINT_SECONDS:
            self.write(approval, {**report, "hint": {"at": iso(now), **what}})

    def look_back(self, approval: Decision) -> None:
        """Find a minion that joined while no engine listened, by the grains that Salt cached."""
        at = self.salt.last_heard_from(approval.minion_id)
        # A cache that is never cleared may be that of an earlier VM with the same key.
        if at and (at >= approval.at or not self.salt.opts.get("preserve_minion_cache")):
            self.work.put(partial(self.heard_from, approval.minion_id, at, []))

    def accepted_at(self, minion_id: str) -> float:
        with suppress(FileNotFoundError):
            return (key_folder(self.salt.opts) / "minions" / minion_id).stat().st_mtime
        return time.time()

    def path(self, decision: Decision) -> Path:
        return self.folder / quote(decision.instance, safe="")

    def read(self, approval: Decision) -> Json:
        saved: Json = {}
        with suppress(FileNotFoundError, ValueError):  # a power cut can leave a file empty
            saved = json.loads(self.path(approval).read_text())
        key = fingerprint(approval.key)
        if saved.get("fingerprint") == key:
            return saved
        vm = zip(("project", "zone", "instance_id"), approval.instance.split("/"), strict=True)
        return {**dict(vm), "fingerprint": key, "highstates": saved.get("highstates", [])}

    def write(self, approval: Decision, report: Json) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / ".next").write_text(json.dumps(report))
        (self.folder / ".next").replace(self.path(approval))
        self.queue(self.changed, approval)

    def queue(self, waiting: set[Decision], *approvals: Decision) -> None:
        with self.due:
            waiting.update(approvals)
            self.due.notify()

    def send(self) -> None:
        with self.due:
            self.due.wait_for(lambda: self.changed or self.repeats)
            waiting = self.changed or self.repeats
            batch = list(islice(waiting, REPORTS_AT_ONCE))
            waiting.difference_update(batch)
        try:
            reports = {approval: self.read(approval) for approval in batch}
            if told := [r for r in reports.values() if "joined_at" in r or "hint" in r]:
                path = f"masters/{self.broker.options.name}/minions"
                self.broker.call("POST", path, {"minions": told})
            for approval, report in reports.items():
                if "joined_at" not in report:
                    self.look_back(approval)
        except Exception:
            self.queue(waiting, *batch)
            raise
