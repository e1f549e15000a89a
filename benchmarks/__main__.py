"""`python -m benchmarks [NAME...]` prints a Markdown table, and fails if a target is missed."""

import importlib
import os
import sys

ALL = [
    "approval",
    "refresh",
    "growth",
    "burst",
    "answers",
    "revocation",
    "salt",
    "pillar",
    "clients",
    "host_keys",
    "reading",
    "waits",
    "fleet_waits",
    "webhooks",
    "dashboard",
    "shared_keys",
    "lists",
    "scale",
]


def main() -> int:
    # Google's libraries would else look for the real metadata server.
    for variable in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        os.environ[variable] = "127.0.0.1:9"
    print("| Work | Measured | Beside | Target | Met |\n|---|---|---|---|---|", flush=True)
    missed = 0
    for name in sys.argv[1:] or ALL:
        for row in importlib.import_module(f"benchmarks.{name}").run():
            met = "yes" if row.met else "**no**"
            print(
                f"| {row.work} | {row.measured} | {row.beside} | {row.target} | {met} |", flush=True
            )
            missed += not row.met
    return 1 if missed else 0


sys.exit(main())
