"""A Salt engine that keeps a master's accepted keys in step with the bootstrap broker.

Save it as bootstrap_broker.py in one of the master's `engines_dirs`, and configure:

    engines:
      - bootstrap_broker:
          url: https://broker.internal:8080
          token_file: /etc/salt/broker.token

Each decision of the broker that the rules admit goes into a ledger on the master, and the key
files are then made to match the ledger. So a crash is mended by doing it again, and a broker that
has lost its memory can't make the master lose its own.

It runs in Salt's own Python, so it is one file and needs nothing but Salt.
"""

import fcntl
import http.client
import json
import logging
import os
import queue
import re
import sqlite3
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import urlencode, urlsplit

log = logging.getLogger(__name__)

Json = dict[str, Any]
__opts__: Json  # the master's configuration, supplied by Salt's loader

SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")  # Salt itself allows globs
LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
KEY_EVENTS = ("key.approved", "key.revoked", "key.rejected", "key.held", "key.unbanned")
FEED_EVENTS = (*KEY_EVENTS, "instance.discovered", "instance.updated")
HOLD_SECONDS = 20  # of one wait on the feed, and between reports
REPORT_LIMIT = 10_000


class Problem(Exception):
    """A fault whose message names the cause and the cure."""


class Outage(Problem):
    """One that passes by itself, and says nothing against this master."""


# The rules: no I/O and no clock.


class Decision(NamedTuple):
    """What the broker said about one VM's key."""

    minion_id: str
    instance: str  # one VM
    place: str  # the name that a re-created VM inherits
    key: str
    # "approved". After that, "gone" or an operator's "revoked".
    # Of a key that was only held, an operator's "rejected" or "banned". Of any, "unbanned".
    verdict: str
    at: float
    by_operator: bool

    @classmethod
    def of(cls, record: Json) -> "Decision":
        verdict = record["state"]
        if record.get("revoked_because") == "gone":
            verdict = "gone"
        elif verdict == "held":
            verdict = "banned" if "banned" in record["reasons"] else "unbanned"
        return cls(
            minion_id=record["minion_id"],
            instance="{project}/{zone}/{instance_id}".format_map(record),
            place="{project}/{zone}/{name}".format_map(record),
            key=record["public_key"].strip(),
            verdict=verdict,
            at=timestamp(record["decided_at"]),
            by_operator=verdict != "gone" and record["decided_by"] is not None,
        )

    def ends(self, approval: "Decision") -> bool:
        return (
            self.instance == approval.instance
            and self.at >= approval.at
            and (self.verdict == "gone" or (self.verdict == "revoked" and self.key == approval.key))
        )


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def decisions_in(record: Json) -> Iterator[Decision]:
    # Every record of a key tells of its unban, since a master may have missed that event.
    if lifted := record.get("unbanned_at"):
        yield Decision.of(record)._replace(
            verdict="unbanned", at=timestamp(lifted), by_operator=True
        )
    # That the broker holds a key is nobody's decision yet.
    if record["state"] != "held" or record["decided_by"]:
        yield Decision.of(record)


def same_key(one: str, other: str) -> bool:
    return "".join(one.split()) == "".join(other.split())


def chronology(decision: Decision) -> tuple[float, bool]:
    # Replacing a key revokes one and approves the next at the same instant.
    return decision.at, decision.verdict == "approved"


def latest(decisions: Iterable[Decision]) -> Decision | None:
    return max(decisions, key=chronology, default=None)


def in_force(minion_id: str, past: Sequence[Decision]) -> Decision | None:
    """The approval whose key the master should accept for this id."""
    approval = latest(d for d in past if d.minion_id == minion_id and d.verdict == "approved")
    return None if approval is None or any(d.ends(approval) for d in past) else approval


def objection(new: Decision, past: Sequence[Decision]) -> str | None:
    """Why an approval must not count. A broker with its memory intact never earns one."""
    rivals = (d for d in past if d.minion_id == new.minion_id and d.verdict == "approved")
    if any(d.ends(new) for d in past) or any(d.at >= new.at and d != new for d in rivals):
        return "this master has applied a later decision"
    if new.by_operator:
        return None

    current = in_force(new.minion_id, past)
    if current and current.instance != new.instance and current.place != new.place:
        return f"the id belongs to {current.place}, whose key was never revoked"
    if current and current.key == new.key:
        return None

    def stands(verdict: str, about: Iterable[Decision], undone_by: str = "approved") -> bool:
        words = (verdict, undone_by, "approved")
        last = latest(d for d in about if d.by_operator and d.verdict in words)
        return last is not None and last.verdict == verdict

    of_key = [d for d in past if same_key(d.key, new.key)]
    of_vm = [d for d in past if d.instance == new.instance]
    if stands("revoked", of_key) or stands("banned", of_key, undone_by="unbanned"):
        return "an operator has revoked or banned this key"
    # Anyone can copy a public key, so rejecting a copy says nothing about the original.
    if stands("revoked", of_vm) or stands("rejected", set(of_vm) & set(of_key)):
        return "an operator has turned this VM away"
    earlier = latest(d for d in of_vm if d.verdict == "approved")
    if earlier and earlier.key != new.key:
        return "this VM had another key approved"
    return None


# The master: its ledger and its key files.


class Ledger:
    """Every decision that this master has applied, and the AES rotation that it still owes."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        db.executescript("""
            CREATE TABLE IF NOT EXISTS decisions (
                minion_id, instance, place, key, verdict, at, by_operator, bare_key,
                UNIQUE (instance, at, verdict, bare_key, minion_id));
            CREATE INDEX IF NOT EXISTS by_minion_id ON decisions (minion_id);
            CREATE INDEX IF NOT EXISTS by_key ON decisions (bare_key);
            CREATE TABLE IF NOT EXISTS rotation AS SELECT 0 AS owed, 0 AS urgent, 0.0 AS last;
        """)

    def add(self, new: Decision) -> None:
        row = (*new, "".join(new.key.split()))
        self.db.execute("INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def about(self, minion_id: str, instance: str = "", key: str = "") -> list[Decision]:
        """The history of every VM that has had this id, and of one more VM and key."""
        rows = self.db.execute(
            "SELECT * FROM decisions WHERE instance = ? OR bare_key = ?"
            " OR instance IN (SELECT instance FROM decisions WHERE minion_id = ?)",
            (instance, "".join(key.split()), minion_id),
        )
        return [Decision._make(row[:-1]) for row in rows]

    def ids_of(self, instance: str) -> list[str]:
        query = "SELECT DISTINCT minion_id FROM decisions WHERE instance = ?"
        return [minion_id for (minion_id,) in self.db.execute(query, (instance,))]

    def owe_rotation(self, urgent: bool) -> None:
        self.db.execute("UPDATE rotation SET owed = 1, urgent = urgent OR ?", (urgent,))

    def rotate_if_due(self, rotate: Callable[[], None], rotate_seconds: float) -> None:
        owed, urgent, last = self.db.execute("SELECT * FROM rotation").fetchone()
        if urgent or (owed and abs(time.time() - last) >= rotate_seconds):
            rotate()
            self.db.execute("UPDATE rotation SET owed = 0, urgent = 0, last = ?", (time.time(),))
            self.db.commit()


class Salt:
    """Every call into Salt, imported late so that the rest of this file runs without it."""

    def __init__(self, opts: Json) -> None:
        self.opts = opts

    def version(self) -> str:
        import salt.version

        return str(salt.version.__version__)

    def bus(self, listen: bool) -> Any:
        import salt.utils.event

        return salt.utils.event.get_master_event(
            self.opts, self.opts["sock_dir"], listen=listen, raise_errors=True
        )

    def announce(self, changes: Iterable[Json]) -> None:
        with self.bus(listen=False) as bus:
            for change in changes:
                bus.fire_event({"result": True, **change}, "salt/key")

    def forget(self, minion_id: str) -> None:
        """Drop cached grains, pillar and mine data, which a successor must not inherit."""
        import salt.cache

        if not self.opts.get("preserve_minion_cache"):
            cache = salt.cache.factory(self.opts)
            cache.flush(f"minions/{minion_id}")  # up to 3007
            for bank in ("grains", "pillar", "mine"):  # from 3008
                cache.flush(bank, minion_id)

    def rotate(self) -> None:
        import salt.key

        # Deleting no keys is the one way to ask for a new AES key that all versions share.
        with salt.key.get_key(self.opts) as keys:
            keys.delete_key(match_dict={})


def read_text(path: Path) -> str:
    """A file as its author meant it: without byte-order mark, CRs or stray blanks."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return "\n".join(filter(None, map(str.strip, lines)))


def key_folder(opts: Json) -> Path:
    driver = opts.get("keys.cache_driver", "localfs_key")
    if driver != "localfs_key":
        raise Problem(
            f"this master keeps its keys in {driver!r}, which the engine can't serve. "
            "Set keys.cache_driver to localfs_key, Salt's default."
        )
    return Path(opts["cluster_pki_dir"] if opts.get("cluster_id") else opts["pki_dir"])


class Master:
    """One turn at the master's keys, taken under its lock."""

    def __init__(self, opts: Json, ledger: Ledger) -> None:
        self.salt = Salt(opts)
        self.folder = key_folder(opts)
        self.ledger = ledger
        self.changes: list[Json] = []
        self.owned: set[str] = set()
        self.conflicts: dict[str, str] = {}

    def record(self, new: Decision) -> list[str]:
        """Put a decision in the ledger if it counts. Returns the ids that it may affect."""
        if not SAFE_NAME.fullmatch(new.minion_id):
            if new.verdict == "approved":
                self.conflicts[new.minion_id] = (
                    "This id is not safe as a file name. Change the source's minion_id."
                )
            return []
        past = self.ledger.about(new.minion_id, new.instance, new.key)
        current = in_force(new.minion_id, past)
        if new.verdict == "approved" and (why := objection(new, past)):
            if not current or current.key != new.key:
                self.conflicts[new.minion_id] = (
                    f"Not installed, because {why}; the broker's database may have been restored. "
                    f"Run `broker keys reject {new.place}`, then approve the key that is right."
                )
        elif new not in past:
            self.ledger.add(new)
            # Owed even if the file has gone already: its minion may still be connected.
            if current and new.ends(current):
                self.ledger.owe_rotation(urgent=new.verdict != "gone")
        return self.ledger.ids_of(new.instance)

    def settle(self, minion_id: str, unknown_to_broker: bool) -> None:
        """Make one id's files match the ledger."""
        past = self.ledger.about(minion_id)
        if not past:
            return
        approval = in_force(minion_id, past)
        accepted = self.read("minions", minion_id)
        if approval and not accepted and unknown_to_broker:
            # No revocation will ever come, so salt-key is the only way to be rid of this one.
            with self.ledger.db:
                self.ledger.add(approval._replace(verdict="gone", by_operator=False))
            return
        if accepted and not (approval and same_key(accepted, approval.key)):
            ours = latest(
                d
                for d in past
                if d.minion_id == minion_id
                and d.verdict in ("approved", "gone", "revoked")
                and same_key(d.key, accepted)
            )
            if ours:
                self.evict(minion_id, urgent=ours.verdict != "gone")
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
        # Salt forgives only line ends and outer blanks, so anything else is written afresh.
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


class Standing(NamedTuple):
    owned: bool
    conflict: str | None


def apply(
    opts: Json,
    records: Iterable[Json],
    minion_ids: Iterable[str] = (),
    rotate_seconds: float = 0,
    approved: Collection[str] | None = None,
) -> dict[str, Standing]:
    """Apply the broker's key records, and check `minion_ids` too. Safe to repeat, and to race.

    `approved` is every id that the broker approves at present, if the caller knows that.
    """
    decisions = [decision for record in records for decision in decisions_in(record)]
    touched = set(filter(SAFE_NAME.fullmatch, minion_ids))
    path = Path(opts["pki_dir"], "bootstrap_broker.db")  # not in cachedir, which people wipe
    try:
        with path.with_suffix(".lock").open("a") as lock, closing(sqlite3.connect(path)) as db:
            fcntl.flock(lock, fcntl.LOCK_EX)
            master = Master(opts, Ledger(db))
            with db:
                for decision in sorted(decisions, key=chronology):
                    touched.update(master.record(decision))
            for minion_id in touched:
                try:
                    master.settle(minion_id, approved is not None and minion_id not in approved)
                except Problem as conflict:
                    master.conflicts[minion_id] = str(conflict)
                except OSError as error:
                    master.conflicts[minion_id] = f"{error}. The master's user must own its keys."
            if master.changes:
                (master.folder / "minions" / ".key_cache").unlink(missing_ok=True)
            master.ledger.rotate_if_due(master.salt.rotate, rotate_seconds)
            if master.changes:
                master.salt.announce(master.changes)
    except sqlite3.Error as error:
        raise Problem(
            f"can't use {path}: {error}. Check its owner and the free space, or restore it."
        ) from error
    return {
        minion_id: Standing(minion_id in master.owned, master.conflicts.get(minion_id))
        for minion_id in touched | master.conflicts.keys()
    }


# The broker.


class Options(NamedTuple):
    url: str = ""
    token_file: str = ""
    audience: str = ""
    ca_file: str = ""
    sources: Sequence[str] = ()
    name: str = ""
    allow_plain_http: bool = False
    rotate_seconds: float = 3600
    reconcile_seconds: float = 300

    @classmethod
    def of(cls, config: Json) -> "Options":
        for option, value in config.items():
            if option not in cls._fields:
                raise Problem(f"{option!r} is no option. There are: {', '.join(cls._fields)}.")
            if option == "sources":
                kind = "a list of names, such as [acme-prod]"
                good = isinstance(value, list) and all(isinstance(v, str) for v in value)
            elif option == "allow_plain_http":
                kind, good = "true or false", isinstance(value, bool)
            elif option.endswith("_seconds"):
                kind, good = "a number, 1 or more", type(value) in (int, float) and value >= 1
            else:
                kind, good = "text", isinstance(value, str)
            if not good:
                raise Problem(f"{option} must be {kind}.")
        options = cls(**config)
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+])(:\d+)?(/[\w./~-]*)?", options.url):
            raise Problem("url must be the broker's address, such as https://broker.internal:8080.")
        url = urlsplit(options.url)
        plain = url.scheme == "http" and not LOOPBACK.fullmatch(url.hostname or "")
        if plain and not options.allow_plain_http:
            raise Problem(
                "over plain http, anyone on the network could hand this master a key. "
                "Use an https url, or set allow_plain_http."
            )
        if bool(options.token_file) == bool(options.audience):
            raise Problem("set either token_file or, for a Google ID token, audience.")
        if not SAFE_NAME.fullmatch(options.name):
            raise Problem("set name to what the broker should call this master: A-Z a-z 0-9 . _ -")
        return options


def send(
    method: str, url: str, headers: Json, body: str | None = None, tls: ssl.SSLContext | None = None
) -> bytes:
    """One request, made directly: http.client knows neither proxies nor redirects."""
    scheme, host, path, query, _ = urlsplit(url)
    timeout = HOLD_SECONDS + 10
    connection = (
        http.client.HTTPSConnection(host, timeout=timeout, context=tls)
        if scheme == "https"
        else http.client.HTTPConnection(host, timeout=timeout)
    )
    try:
        with closing(connection):
            connection.request(method, f"{path}?{query}" if query else path, body, headers)
            response = connection.getresponse()
            answer = response.read()
    except ssl.SSLCertVerificationError as error:
        raise Problem(
            f"{host}'s certificate is not trusted: {error.verify_message}. "
            "Check url, and name a private authority in ca_file."
        ) from error
    except (OSError, http.client.HTTPException) as error:
        raise Outage(f"can't reach {host}: {error!r}. Is it running?") from error
    if response.status >= 300:
        detail = answer.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            detail = str(json.loads(answer)["detail"])
        if response.status < 400:
            detail = "Redirects are not followed. Set url to the final address."
        kind = Outage if response.status == 410 or response.status >= 500 else Problem
        raise kind(f"{host}{path} answered {response.status}: {detail[:300]!r}")
    return answer


class Broker:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.credentials: tuple[str, ssl.SSLContext | None, float] | None = None

    def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Any:
        credentials = self.credentials
        if not credentials or credentials[2] < time.monotonic():
            # A Google ID token lasts an hour, but may come from a cache near its end.
            credentials = self.credentials = self.token(), self.tls(), time.monotonic() + 120
        token, tls, _ = credentials
        url = f"{self.options.url.rstrip('/')}/v1/{path}?{urlencode(query, doseq=True)}"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            answer = send(method, url, headers, json.dumps(body) if body else None, tls)
            return json.loads(answer or "null")
        except Problem:
            self.credentials = None  # they may have been replaced
            raise
        except ValueError as error:
            raise Problem(f"{self.options.url} is no broker: {error}. Check url.") from error

    def token(self) -> str:
        if self.options.audience:
            host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
            query = urlencode({"audience": self.options.audience, "format": "full"})
            url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/identity"
            token = send("GET", f"{url}?{query}", {"Metadata-Flavor": "Google"}).decode().strip()
        else:
            token = self.file("token_file")
        if not re.fullmatch(r"[!-~]+", token):
            raise Problem(
                "the token must be one word of plain text. "
                "Save the output of `broker token create NAME --scope salt` as token_file."
            )
        return token

    def tls(self) -> ssl.SSLContext | None:
        if not self.options.ca_file:
            return ssl.create_default_context() if self.options.url.startswith("https") else None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            # OpenSSL skips comments, but Python hands it nothing that is not ASCII.
            context.load_verify_locations(cadata=re.sub(r"[^\n -~]", "", self.file("ca_file")))
        except (ssl.SSLError, ValueError) as error:
            raise Problem("ca_file must hold a certificate in PEM form.") from error
        return context

    def file(self, option: str) -> str:
        try:
            return read_text(Path(getattr(self.options, option)))
        except OSError as error:
            raise Problem(f"the master's user can't read {option}: {error}") from error


# The engine: one thread follows the feed, and the others never make it wait.


def forever(step: Callable[[], object], failed: Callable[[str], None] | None = None) -> NoReturn:
    """Repeat `step` whatever happens, and log a lasting fault once a minute."""
    logged, logged_at, pause = "", 0.0, 0.0
    while True:
        began = time.monotonic()
        try:
            step()
            pause = 0
        except Exception as error:
            expected = isinstance(error, Problem | OSError)
            message = str(error) if expected else repr(error)
            if message != logged or time.monotonic() > logged_at + 60:
                log.error("bootstrap_broker: %s", message, exc_info=not expected)
                logged, logged_at = message, time.monotonic()
            if failed and not isinstance(error, Outage):
                failed(message)
            pause = 0.25 if time.monotonic() > began + 5 else min(2 * pause + 0.25, 3)
            time.sleep(pause)


def background(step: Callable[[], object]) -> None:
    threading.Thread(target=forever, args=(step,), daemon=True).start()


class Lane:
    """Minion ids waiting for one kind of work. Adding never blocks; past `size` it drops.

    If `work` fails, the ids that it left in its batch wait again.
    """

    def __init__(self, work: Callable[[deque[str]], None], pause: float, size: int = 0) -> None:
        self.work, self.pause = work, pause
        self.waiting: queue.Queue[str] = queue.Queue(size)

    def add(self, minion_id: str) -> None:
        with suppress(queue.Full):
            self.waiting.put_nowait(minion_id)

    def step(self) -> None:
        taken = [self.waiting.get()]
        taken += [self.waiting.get() for _ in range(self.waiting.qsize())]
        batch = deque(dict.fromkeys(taken))
        try:
            self.work(batch)
        except Exception:
            for minion_id in batch:
                self.add(minion_id)
            raise
        time.sleep(self.pause)


class Engine:
    def __init__(self, opts: Json, options: Options) -> None:
        self.opts, self.options = opts, options
        self.salt, self.broker = Salt(opts), Broker(options)
        self.lock = threading.RLock()
        self.approved: dict[str, Json] = {}  # the broker's view, by minion id
        self.standings: dict[str, Standing] = {}  # the master's
        self.revision: int | None = None
        self.problem: str | None = None
        self.news = threading.Event()
        # Anyone can knock under any id. VMs that the broker awaits have a lane to themselves.
        self.awaited: dict[str, float] = {}  # when each last prompted
        self.arrivals = Lane(self.prompt, pause=0)
        self.strangers = Lane(self.prompt, pause=1, size=10)
        self.repairs = Lane(lambda ids: self.take([], ids), pause=0.05, size=100_000)

    def run(self) -> NoReturn:
        for lane in (self.arrivals, self.strangers, self.repairs):
            background(lane.step)
        background(self.listen)
        background(self.report)
        forever(self.follow, self.failed)

    def follow(self) -> None:
        """List every key, then follow the feed until it is time to list again."""
        sources = self.options.sources
        accepted = [path.name for path in (key_folder(self.opts) / "minions").iterdir()]
        # Finish what a crash cut short, and any rotation that is due, even with the broker down.
        self.take([], () if self.standings else accepted)
        listing = self.broker.call("GET", "keys", state="all", source=sources)
        with self.lock:
            known, self.approved = self.approved, {}
            self.take(listing["keys"], [*accepted, *known], listing["revision"])
        keyless = self.broker.call("GET", "instances", stage="no_key", source=sources)
        self.awaited = {vm["minion_id"]: 0 for vm in keyless["instances"]}

        until = time.monotonic() + self.options.reconcile_seconds
        while (left := until - time.monotonic()) > 0:
            wait = min(HOLD_SECONDS, int(left) + 1)
            feed = self.broker.call(
                "GET", "events", after=self.revision, wait=wait, types=FEED_EVENTS, source=sources
            )
            records = []
            for event in feed["events"]:
                if event["type"] in KEY_EVENTS:
                    records.append(event["data"])
                else:
                    self.awaited.setdefault(event["data"]["minion_id"], 0)
            self.take(records, revision=feed["revision"])

    def take(
        self, records: list[Json], minion_ids: Collection[str] = (), revision: int | None = None
    ) -> None:
        """Apply records, up to `revision` of the feed, and check `minion_ids`."""
        with self.lock:
            for record in records:
                minion_id, held = record["minion_id"], self.approved.get(record["minion_id"])
                if record["state"] == "approved":
                    self.approved[minion_id] = record
                elif held and all(held[f] == record[f] for f in ("instance_id", "fingerprint")):
                    del self.approved[minion_id]
            ids = {*minion_ids, *(record["minion_id"] for record in records)}
            # Offering the standing approvals again keeps their conflicts up to date.
            due = [record for record in records if record["state"] != "approved"]
            due += [self.approved[minion_id] for minion_id in ids & self.approved.keys()]
            has_listed = revision is not None or self.revision is not None
            approved = self.approved if has_listed else None
            found = apply(self.opts, due, ids, self.options.rotate_seconds, approved)

            for minion_id in ids | found.keys():
                before, now = self.standings.pop(minion_id, None), found.get(minion_id)
                if now and (now.owned or now.conflict):
                    self.standings[minion_id] = now
                if now and now.conflict and now != before:
                    log.warning("bootstrap_broker: %r: %s", minion_id, now.conflict)
                if before != self.standings.get(minion_id):
                    self.news.set()
            if revision is not None:
                if (revision, None) != (self.revision, self.problem):
                    self.news.set()
                self.revision, self.problem = revision, None

    def failed(self, message: str) -> None:
        if message != self.problem:
            self.problem = message
            self.news.set()

    def listen(self) -> None:
        with self.salt.bus(listen=True) as bus:
            while True:
                if event := bus.get_event(wait=HOLD_SECONDS, tag="salt/", full=True):
                    self.hear(event["tag"], event["data"])

    def hear(self, tag: str, data: Json) -> None:
        knock = tag == "salt/auth" and data.get("act") != "accept"
        minion_id = data.get("id") if knock or tag == "salt/key" else None
        if not isinstance(minion_id, str) or not SAFE_NAME.fullmatch(minion_id):
            return
        # Somebody ran salt-key, or a sign-in raced with an accept and undid it.
        self.repairs.add(minion_id)
        if knock:
            last = self.awaited.get(minion_id)
            if last is None:
                self.strangers.add(minion_id)
            elif time.monotonic() > last + 0.5:
                self.awaited[minion_id] = time.monotonic()
                self.arrivals.add(minion_id)

    def prompt(self, minion_ids: deque[str]) -> None:
        while minion_ids:
            minion_id = minion_ids.popleft()
            try:
                self.broker.call("POST", "refresh", {"minion_id": minion_id})
            except Outage:
                minion_ids.append(minion_id)  # last, so that it can hold up no other
                raise

    def report(self) -> None:
        self.news.wait(HOLD_SECONDS)
        self.news.clear()
        if self.revision is None and not self.problem:
            return  # "revision 0" would tell the broker that nothing is installed
        with self.lock:
            known = sorted(i for i in self.standings.items() if SAFE_NAME.fullmatch(i[0]))
            conflicts = [
                {"minion_id": minion_id, "detail": standing.conflict[:1000]}
                for minion_id, standing in known
                if standing.conflict
            ]
            unknown = [i for i, standing in known if standing.owned and i not in self.approved]
            report = {
                "revision": self.revision or 0,
                "salt_version": self.salt.version(),
                "problem": self.problem and self.problem[:2000],
                "conflicts": conflicts[:REPORT_LIMIT],
                "unknown": [] if self.revision is None else unknown[:REPORT_LIMIT],
            }
        path = f"masters/{self.options.name}"
        try:
            self.broker.call("PUT", path, {**report, "sources": self.options.sources})
        except Outage:
            self.news.set()
            raise
        except Problem:
            if not report["problem"]:
                raise
            self.broker.call("PUT", path, report)  # the problem may be an unknown source
        time.sleep(0.1)  # a burst of changes makes one report


def start(**config: Any) -> NoReturn:
    """Salt's entry point. It never returns, since Salt would only start it again."""
    opts = dict(__opts__)  # noqa: F821
    config = {"name": opts["id"].removesuffix("_master"), **config}
    forever(lambda: Engine(opts, Options.of(config)).run())
