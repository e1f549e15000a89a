"""A real minion asks real masters for its pillar, with and without the pillar module.

Each master has 10,000 keys, and renders the same pillar file. They are asked in turn.
"""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.harness import Row, seconds
from benchmarks.seeding import rsa_like_key
from broker.salt.engine import key_files
from tests.salt.folders import Folders
from tests.salt.records import record
from tests.support.salt import Master, Minion
from tests.support.tools import SALT_VERSIONS

MINIONS = 10_000
REQUESTS = 40
FACTS = {"source": "acme", "service_account": "db@acme", "group": "db", "labels": {"role": "db"}}


def run() -> Iterator[Row]:
    keys = [rsa_like_key() for _ in range(MINIONS - 1)]
    for version in SALT_VERSIONS:
        with ExitStack() as stack:
            minions = [
                _minion(stack, Master(version), keys, with_module=True),
                _minion(stack, Master(version), keys),
                _minion(stack, Master(version, ext_pillar_first=True), keys),
            ]
            for minion in minions:  # its first request also starts it and signs in
                assert minion.pillar()["password"] == "secret"
            rounds = [[seconds(minion.pillar) for minion in minions] for _ in range(REQUESTS)]
        ours, plain, first = (statistics.median(each) * 1000 for each in zip(*rounds, strict=True))
        yield Row(
            f"Rendering a minion's pillar, with {MINIONS:,} minions (Salt {version})",
            f"{ours:.1f} ms, {ours / plain:.2f}x",
            f"Without the module: {plain:.1f} ms; with only `ext_pillar_first`: {first:.1f} ms",
            "Within 1.05x",
            ours <= 1.05 * plain,
        )


def _minion(stack: ExitStack, master: Master, keys: list[str], with_module: bool = False) -> Minion:
    stack.enter_context(master)
    minion = stack.enter_context(Minion(master, "db-0"))
    (files := master.root / "pillar").mkdir()
    match = "I@bootstrap:labels:role:db" if with_module else "db-*"
    (files / "top.sls").write_text(f"base: {{'{match}': [db]}}")
    (files / "db.sls").write_text("password: secret")
    master.configure(pillar_roots={"base": [str(files)]})
    if with_module:
        master.serve_pillar(files)
    approved = {"facts": {**FACTS, "taken_at": "", "taken_by": None}, "current_labels": {}}
    key_files.Master(Folders(master.pki)).apply(
        record("approved", "", 1, str(n), minion_id=f"db-{n}", public_key=key, **approved)
        for n, key in enumerate([minion.public_key, *keys])
    )
    master.start()
    return minion
