"""`python -m soak [NAME...]` prints a Markdown table, and fails if anything did not hold."""

import argparse
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator

from broker import logs
from soak.result import Result

ALL = [
    "kills",
    "replicas",
    "histories",
    "previews",
    "switches",
    "schema",
    "values",
    "outages",
    "engines",
    "callers",
]


def main() -> int:
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ALL)}")
    parser.add_argument("--quick", action="store_true", help="the short form that the tests run")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ALL]:
        parser.error(f"no trial is called {unknown[0]}; there are {', '.join(ALL)}")

    # Google's libraries would else look for the real metadata server.
    for variable in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
        os.environ[variable] = "127.0.0.1:9"
    # The trials' brokers must never take up a real broker's settings.
    for variable in [name for name in os.environ if name.startswith("BROKER_")]:
        del os.environ[variable]

    logs.configure(logging.ERROR)
    print("| Trial | Seen | Held |\n|---|---|---|", flush=True)
    missed = 0
    for name in arguments.names or ALL:
        for result in _results(name, arguments.quick):
            held = "yes" if result.held else "**no**"
            print(f"| {result.trial} | {result.seen} | {held} |", flush=True)
            missed += not result.held
    return 1 if missed else 0


def _results(name: str, quick: bool) -> Iterator[Result]:
    """A trial that breaks off is a miss, and the others still run."""
    try:
        yield from importlib.import_module(f"soak.{name}").run(quick)
    except Exception as error:
        traceback.print_exc()
        yield Result(name, f"broke off with {type(error).__name__}", held=False)


sys.exit(main())
