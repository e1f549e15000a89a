"""Two real masters of one Salt cluster, whose engines write to one key folder at once."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from soak.result import Result
from tests.salt.sites import Site
from tests.support.salt import form_cluster

TRIAL = "Two engines on one shared key folder"


def run(quick: bool) -> Iterator[Result]:
    count = 200 if quick else 1000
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
    seen = f"{count:,} keys: {wrong} files missing or with another key, {conflicts} conflicts"
    yield Result(TRIAL, seen, held=not wrong and not conflicts)
