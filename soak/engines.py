"""Two engines that write to one key folder at once, as in a Salt master cluster."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from broker.runtime.queries import chunks
from soak.result import Result
from tests.salt.folders import Folders
from tests.salt.records import pem, record
from tests.salt.sites import Site
from tests.support.salt import eventually, form_cluster

TRIAL = "Two engines on one shared key folder"


def run(quick: bool) -> Iterator[Result]:
    count = 200 if quick else 1000
    yield without_salt(count)
    yield _in_a_cluster(count)


def without_salt(count: int) -> Result:
    """They start from opposite ends, in small steps, so they overlap more than real ones do."""
    ids = [f"vm-{n}" for n in range(count)]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2) as pool:
        shared = Folders(Path(folder, "pki"))
        members = [shared.cluster_member(name) for name in ("one", "other")]
        conflicts = sum(pool.map(_install, members, (ids, ids[::-1])))
        files = shared.files()
    wrong = sum(files.get(f"minions/{minion_id}") != pem(minion_id) for minion_id in ids)
    seen = f"{count:,} keys: {wrong} files missing or with another key, {conflicts} conflicts"
    return Result(f"{TRIAL}, without Salt", seen, held=not (wrong or conflicts))


def _install(member: Folders, ids: list[str]) -> int:
    conflicts = 0
    for some in chunks(ids, 50):
        statuses = member.apply([record("approved", i, 1, vm=i, minion_id=i) for i in some])
        conflicts += sum(bool(status.conflict) for status in statuses.values())
    return conflicts


def _in_a_cluster(count: int) -> Result:
    with (
        tempfile.TemporaryDirectory() as folder,
        Site(Path(folder), compute={"calls_per_minute": 60_000}) as site,
    ):
        masters = [site.master("3008") for _ in range(2)]
        form_cluster(masters, Path(folder))
        for master in masters:
            site.report(master.start())
        approved = site.approve_many(count, masters)
        wrong = sum(masters[0].key(minion_id) != key for minion_id, key in approved.items())
        conflicts = sum(len(site.report(master)["conflicts"]) for master in masters)
        # An engine repairs a wrong file, which then shows only in the events on the bus.
        for master in masters:
            eventually(lambda m=master: len(m.events("salt/key", act="accept")) >= count - wrong)
        repeats = max(len(master.events("salt/key")) for master in masters) - count
    seen = (
        f"{count:,} keys: {wrong} files missing or with another key, "
        f"{conflicts} conflicts, {repeats} changes beyond one for each key"
    )
    return Result(f"{TRIAL}, in a real cluster", seen, held=not (wrong or conflicts or repeats))
