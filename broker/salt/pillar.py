"""A Salt external pillar that gives each minion Compute's facts about its VM, under `bootstrap`.

Save it as bootstrap_broker.py in one of the master's `pillar_dirs`, and configure:

    ext_pillar:
      - bootstrap_broker: {}
    ext_pillar_first: true

It reads what the broker's engine keeps on this master, and calls nothing over the network.
It runs in Salt's own Python, 3.10 or later, and may import only Salt and the standard library.
"""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

__opts__: dict[str, Any]  # the master's configuration, supplied by Salt's loader

KEY = "bootstrap"
FIND = "SELECT bare_key, facts FROM served LEFT JOIN facts USING (instance) WHERE minion_id = ?"


def ext_pillar(minion_id: str, pillar: dict[str, Any]) -> dict[str, Any]:
    """Salt's entry point. Salt reports an exception as a render error, which stops state runs."""
    _drop_claims(pillar)
    opts = __opts__  # noqa: F821
    keys = Path(opts["cluster_pki_dir"] if opts.get("cluster_id") else opts["pki_dir"])
    ledger = keys / "bootstrap_broker.db"
    try:
        facts = _facts(ledger, keys / "minions" / minion_id)
    except (sqlite3.Error, OSError, LookupError, ValueError) as error:
        raise RuntimeError(
            f"can't read this minion's facts from {ledger}: {error}. "
            "Check `broker salt masters`, the file's owner, and the master's log."
        ) from error
    return {KEY: facts} if facts else {}


def _drop_claims(pillar: dict[str, Any]) -> None:
    """A minion can send pillar of its own with its request, and so claim any fact.

    Salt merges that in before this module runs, and again over the finished pillar, which it
    then caches for targeting. Only Salt's own object, further up the stack, has the second copy.
    """
    import salt.pillar

    pillar.pop(KEY, None)
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if isinstance(compiler := frame.f_locals.get("self"), salt.pillar.Pillar):
            compiler.pillar_override.pop(KEY, None)
            return


def _facts(ledger: Path, key_file: Path) -> dict[str, Any] | None:
    # With mode=rw, a missing file is an error and not a new, empty ledger.
    with closing(sqlite3.connect(f"{ledger.as_uri()}?mode=rw", timeout=30, uri=True)) as db:
        whole = db.execute("PRAGMA user_version").fetchone()[0]
        served = db.execute(FIND, (key_file.name,)).fetchone()
    if not (served or whole):
        raise LookupError("the engine has yet to fetch the keys from the broker")
    # Somebody may have accepted another key under this id by hand.
    accepted = key_file.read_text("utf-8-sig", "replace") if served and key_file.exists() else ""
    if not served or "".join(accepted.split()) != served[0]:
        return None
    if served[1] is None:
        raise LookupError("the broker has sent none for its key")
    return {k: v for k, v in json.loads(served[1]).items() if not k.startswith("taken_")}
