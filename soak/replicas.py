"""Three replicas at real speed, with more to read than the budget allows, fail one by one."""

import random
import signal
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress

import httpx
import psycopg

from broker.emulator.specs import Call
from soak.churn import Churn, repeating
from soak.result import Result
from soak.rig import Rig
from soak.witnesses import within
from tests.support.broker import LABELS, SOURCE, BrokerProcess
from tests.support.postgres import Postgres

PROJECTS = ("acme-a", "acme-b", "acme-c")
CALLS_PER_MINUTE = 200
READS_OF_A_VM = 8
TAKEOVER_SECONDS = 15
# Its VMs never publish a key, so they want more calls than there are. Some are refreshed, too.
CROWDED_ZONE, CROWD, REFRESHED = "us-central1-a", 40, 10

# The database itself notes which process wrote about a project, and who held its lease just then.
WITNESS = """
CREATE TABLE writes (at timestamptz, project text, writer int, replica text);
CREATE FUNCTION note_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO writes SELECT clock_timestamp(), NEW.project,
        current_setting('application_name')::int, replica
        FROM leases WHERE name = 'project:' || NEW.project;
    RETURN NULL;
END $$;
CREATE TRIGGER noted AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION note_write();
CREATE TRIGGER noted AFTER UPDATE ON instances FOR EACH ROW EXECUTE FUNCTION note_write();
CREATE TRIGGER noted AFTER UPDATE ON sources FOR EACH ROW EXECUTE FUNCTION note_write();
"""
LAST_WRITER = "SELECT writer FROM writes WHERE project = %s ORDER BY at DESC LIMIT 1"
WRITTEN_SINCE = "SELECT count(DISTINCT project) FROM writes WHERE at > to_timestamp(%s)"
# A replica's name is one process's, so any second writer under it was stale.
STALE_WRITERS = """
SELECT count(*) FROM (
    SELECT FROM writes GROUP BY replica HAVING count(DISTINCT writer) > 1 OR replica = '') AS stale
"""
LOCK_HOLDER = """
SELECT application_name::int FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE relation = 'head'::regclass AND mode = 'ExclusiveLock' AND granted
"""


class Replicas:
    def __init__(self, rig: Rig, server: Postgres) -> None:
        self._rig = rig
        self._server = server
        self._url = server.new_database()
        self._random = random.Random(3)
        compute = {"calls_per_minute": CALLS_PER_MINUTE, "list_seconds": 1}
        sources = [{**SOURCE, "project": project} for project in PROJECTS]
        for number in range(3):
            database = f"{self._url}?application_name={number}"
            rig.start_broker(compute, database=database, sources=sources)
        self._connect().execute(WITNESS)

    def ask(self, query: str, *values: object) -> int | None:
        row = self._sql.execute(query, values).fetchone()
        return row and row[0]

    def refresh(self) -> None:
        vm = {"zone": CROWDED_ZONE, "name": f"idle-{self._random.randrange(REFRESHED)}"}
        body = {"project": self._random.choice(PROJECTS), **vm}
        with suppress(httpx.TransportError):
            self._random.choice(self._rig.brokers).http.post("/v1/refresh", json=body, timeout=0.5)

    # Each fault returns the seconds until every project was being polled again.

    def kill(self) -> float:
        polling = self._polling()
        polling.kill()
        return self._recovery()

    def freeze(self) -> float:
        polling = self._polling()
        polling.process.send_signal(signal.SIGSTOP)
        return self._thaw_after_recovery(polling)

    def freeze_in_a_write(self) -> float:
        polling = self._polling()
        number, deadline = self._rig.brokers.index(polling), time.monotonic() + 60
        while time.monotonic() < deadline:
            if self.ask(LOCK_HOLDER) == number:
                polling.process.send_signal(signal.SIGSTOP)
                time.sleep(0.2)
                if self.ask(LOCK_HOLDER) == number:
                    return 0.2 + self._thaw_after_recovery(polling)
                polling.process.send_signal(signal.SIGCONT)
            time.sleep(0.002)
        raise TimeoutError("the polling replica was never caught with the write lock")

    def restart_database(self, down_for: float) -> float:
        self._server.stop()
        time.sleep(down_for)
        self._server.start()
        self._connect()
        return self._recovery()

    def replace_the_dead(self) -> None:
        for broker in self._rig.brokers:
            if broker.process.poll() is not None:
                broker.start()

    def _connect(self) -> psycopg.Connection:
        self._sql = self._rig.enter_context(psycopg.connect(self._url, autocommit=True))
        return self._sql

    def _polling(self) -> BrokerProcess:
        self._recovery()
        return self._rig.brokers[self.ask(LAST_WRITER, self._random.choice(PROJECTS))]

    def _recovery(self) -> float:
        began = time.time()
        within(60, lambda: self.ask(WRITTEN_SINCE, began + 0.1) == len(PROJECTS))
        return time.time() - began

    def _thaw_after_recovery(self, polling: BrokerProcess) -> float:
        seconds = self._recovery()
        polling.process.send_signal(signal.SIGCONT)
        return seconds


def run(quick: bool) -> Iterator[Result]:
    with Postgres() as server, Rig() as rig:
        replicas = Replicas(rig, server)
        rig.cloud.create_many(
            {"project": project, "zone": CROWDED_ZONE, "name": f"idle-{n}", "labels": LABELS}
            for project in PROJECTS
            for n in range(CROWD)
        )
        rig.begin(Churn(rig.cloud, PROJECTS, size=9), pause=1)
        faults = {
            "the polling replica frozen with the write lock": replicas.freeze_in_a_write,
            "the database restarted": lambda: replicas.restart_database(1 if quick else 12),
            "the polling replica killed": replicas.kill,
        }
        if not quick:
            faults["the polling replica frozen"] = replicas.freeze
        seconds = defaultdict(list)
        with repeating(replicas.refresh, 0.1):
            for _ in range(1 if quick else 3):
                for name, fault in faults.items():
                    replicas.replace_the_dead()
                    time.sleep(0 if quick else 20)  # for the spending to reach its limit again
                    seconds[name].append(fault())

        # A loaded machine stretches these, so only the full trial holds them to the target.
        allowed = 50 if quick else TAKEOVER_SECONDS
        for name, took in seconds.items():
            seen = f"every project polled again within {max(took):.1f} s (worst of {len(took)})"
            yield Result(f"3 replicas: {name}", seen, held=max(took) <= allowed)
        feed = rig.conclude("3 replicas: the feed", "read from each replica in turn")
        stale, writes = replicas.ask(STALE_WRITERS), replicas.ask("SELECT count(*) FROM writes")
        seen = f"{stale} stale writers, in {writes:,} writes that the database witnessed"
        yield Result("3 replicas: fencing", seen, held=stale == 0)
        yield _budget(rig.cloud.calls())
        yield feed


def _budget(calls: list[Call]) -> Result:
    region = _busiest_minute(calls, lambda c: (c.project, (c.zone or "").rpartition("-")[0]))
    # The log has only names, which elsewhere pass from one VM to its successor.
    reads = (c for c in calls if c.method == "getGuestAttributes" and c.zone == CROWDED_ZONE)
    vm = _busiest_minute(reads, lambda call: (call.project, call.zone, call.name))
    seen = (
        f"in any 60 s of the emulator's log, at most {region} of a region's {CALLS_PER_MINUTE} "
        f"calls, and {vm} of a VM's {READS_OF_A_VM} reads"
    )
    return Result(
        "3 replicas: the budget", seen, region <= CALLS_PER_MINUTE and vm <= READS_OF_A_VM
    )


def _busiest_minute(calls: Iterable[Call], account: Callable[[Call], Hashable]) -> int:
    times = defaultdict(list)
    for call in calls:
        times[account(call)].append(call.time)
    return max(
        bisect_left(each, start + 60) - index
        for each in map(sorted, times.values())
        for index, start in enumerate(each)
    )
