"""Each dashboard page at 10,000 VMs, beside the same at 100, while both fleets are being polled."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import httpx

from benchmarks.harness import Row, emulated_cloud, running_broker, seconds
from benchmarks.seeding import ZONES, settled
from tests.support.broker import PROJECT, free_port
from tests.support.postgres import Postgres

SMALL, LARGE = 100, 10_000
HELD_KEYS = 20
ROUNDS = 21
PAGES = {
    "fleet": "/",
    "fleet, searched by label": "/?q=salt%3Dminion",
    "fleet, searched by name": "/?q=vm-42.",
    "review": "/review",
    "one VM": f"/vms/{PROJECT}/{ZONES[0]}/vm-42",
    "sources and masters": "/sources",
    "events": "/events",
    "events of a rare type": "/events?type=key.held",
    "webhooks": "/webhooks",
    "tokens": "/tokens",
}


def run() -> Iterator[Row]:
    with Postgres() as server:
        for backend in ("SQLite", "PostgreSQL"):
            with ExitStack() as stack:
                browsers = [
                    _signed_in(stack, size, server if backend == "PostgreSQL" else None)
                    for size in (SMALL, LARGE)
                ]
                yield from _measure(f"Dashboard at {LARGE:,} VMs on {backend}", browsers)


def _measure(work: str, browsers: list[httpx.Client]) -> Iterator[Row]:
    # No page keeps anything about the fleet between requests, so the first page after an idle
    # hour costs no more than this one, which also compiles the templates and the queries.
    yield _row(f"{work}: the first page after a start", *_open_in_each(browsers, "/"), limit=3)
    for name, path in PAGES.items():
        # In turn, and with pauses, so that both meet the same noise and fresh commits.
        pairs = []
        for _ in range(ROUNDS):
            time.sleep(0.05)
            pairs.append(_open_in_each(browsers, path))
        yield _row(f"{work}: {name}", *map(statistics.median, zip(*pairs, strict=True)), limit=2)


def _open_in_each(browsers: list[httpx.Client], path: str) -> list[float]:
    return [seconds(partial(_open, browser, path)) for browser in browsers]


def _row(work: str, at_small: float, at_large: float, *, limit: int) -> Row:
    return Row(
        work,
        f"{at_large * 1000:.1f} ms ({at_large / at_small:.2f}x)",
        f"{at_small * 1000:.1f} ms at {SMALL}",
        f"Within {limit}x",
        at_large <= limit * at_small,
    )


def _signed_in(stack: ExitStack, size: int, postgres: Postgres | None) -> httpx.Client:
    """A browser's session with a fleet that has a master, a webhook and some held keys."""
    fleet = list(settled(size))
    for clone in fleet[-HELD_KEYS:]:
        clone["attributes"] = fleet[-HELD_KEYS - 1]["attributes"]
    cloud = stack.enter_context(emulated_cloud())
    settings = {"webhooks": {"allow_networks": ["127.0.0.0/8"]}}
    if postgres:
        settings["database"] = postgres.new_database()
    broker = stack.enter_context(running_broker(cloud, fleet, **settings))
    report = {"revision": broker.get("/v1/keys", limit=1)["revision"]}
    broker.http.put("/v1/masters/salt-1", json=report).raise_for_status()
    endpoint = {"url": f"http://127.0.0.1:{free_port()}/", "types": ["key.banned"]}
    broker.http.post("/v1/webhooks", json=endpoint).raise_for_status()
    browser = stack.enter_context(httpx.Client(base_url=broker.url, timeout=60, trust_env=False))
    browser.post("/sign-in", data={"token": broker.token})
    return browser


def _open(browser: httpx.Client, path: str) -> None:
    browser.get(path).raise_for_status()
