"""One caller does its worst, while another project's VMs come and go.

The broker has its default pace, Compute takes 50 ms a call, and the broker is killed if it passes
its memory cap. A VM publishes its key as its minion signs in, and is deleted once it is approved.
The median times to the approval and to the revocation are compared with those of a quiet spell.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx

from soak import floods
from soak.churn import repeating
from soak.result import Result
from soak.rig import Rig
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    SOURCE,
    ZONE,
    BrokerProcess,
    eventually,
    new_key,
)
from tests.support.memory import MIB, peak_memory

MEMORY_CAP = 768 * MIB
CALLERS = {
    "no token": None,
    "a `read` token": {"scope": "read"},
    "one project's `salt` token": {"scope": "salt", "projects": [floods.PROJECT]},
}
# A deletion is noticed by the next listing, so the VMs are spread over one listing's interval.
LIST_SECONDS = 10
VMS = 7
PATIENCE_SECONDS = 60

_numbers = itertools.count()


def run(quick: bool) -> Iterator[Result]:
    for caller, limits in CALLERS.items():
        yield trial(caller, limits, seconds=25 if quick else 60)


def trial(caller: str, limits: dict | None, seconds: float) -> Result:
    title = f"A caller with {caller} does its worst for {seconds} s"
    with Rig() as rig:
        broker = _start(rig)
        token = broker.create_token("noisy", **limits) if limits else "bbt_wrong"
        quiet = _median_seconds(rig, broker, _boot(rig, broker))

        def enforce_cap() -> None:
            if broker.process.poll() is None and peak_memory(broker) > MEMORY_CAP:
                broker.kill()

        vms = _boot(rig, broker)
        command = [sys.executable, "-m", "soak.floods", str(broker.settings["port"]), token]
        with repeating(enforce_cap, 0.05), subprocess.Popen([*command, str(seconds)]) as flood:
            # A real caller has cores of its own.
            os.setpriority(os.PRIO_PROCESS, flood.pid, 10)
            time.sleep(seconds / 6)
            try:
                loud = _median_seconds(rig, broker, vms)
            except (httpx.HTTPError, TimeoutError) as error:
                loud, failure = None, f"another caller got {error!r:.200}"
        if broker.process.poll() is not None:
            return Result(title, f"the broker died, or passed {MEMORY_CAP // MIB} MiB", held=False)
        if loud is None:
            return Result(title, failure, held=False)
        crashes = [line for line in broker.log.read_text().splitlines() if "Traceback" in line]
        seen = [
            f"approvals took {loud[0]:.2f} s (quiet: {quiet[0]:.2f} s)",
            f"revocations {loud[1]:.1f} s (quiet: {quiet[1]:.1f} s)",
            f"{peak_memory(broker) // MIB} MiB at most",
            *(f"it logged a traceback: …{line[-300:]}" for line in crashes[:1]),
        ]
        in_time = all(slow <= 2 * usual for slow, usual in zip(loud, quiet, strict=True))
        return Result(title, "; ".join(seen), in_time and not crashes and flood.returncode == 0)


def _start(rig: Rig) -> BrokerProcess:
    rig.cloud.configure(latency=0.05)
    bulk = {f"bulk/{number}": "x" * 255_000 for number in range(16)}
    place = {"labels": LABELS, "attributes": bulk, "age_seconds": 86_400}
    large = [rig.cloud.create(floods.PROJECT, ZONE, f"large-{n}", **place) for n in range(5)]
    sources = [SOURCE, {**SOURCE, "project": floods.PROJECT}]
    broker = rig.start_broker({"list_seconds": LIST_SECONDS}, sources=sources)
    eventually(lambda: all((broker.instance(vm) or {}).get("read_at") for vm in large), 120)
    return broker


def _boot(rig: Rig, broker: BrokerProcess) -> list:
    names = [f"web-{next(_numbers)}" for _ in range(VMS)]
    vms = [rig.cloud.create(PROJECT, ZONE, name, labels=LABELS) for name in names]
    for vm in vms:
        broker.http.post("/v1/refresh", json={"project": PROJECT, "zone": ZONE, "name": vm.name})
    eventually(lambda: all((broker.instance(vm) or {}).get("read_at") for vm in vms))
    return vms


def _median_seconds(rig: Rig, broker: BrokerProcess, vms: list) -> tuple[float, float]:
    """To the approval, and to the revocation, as a master that follows the feed learns of them."""

    def until(kind: str, vm, began: float) -> float:
        query = {"types": kind, "instance_id": vm.instance_id, "wait": PATIENCE_SECONDS}
        if not broker.http.get("/v1/events", params=query).raise_for_status().json()["events"]:
            raise TimeoutError(f"no {kind} in {PATIENCE_SECONDS} s")
        return time.monotonic() - began

    def live(position: int, vm) -> tuple[float, float]:
        time.sleep(position * LIST_SECONDS / len(vms))
        sign_in = {"minion_id": broker.instance(vm)["minion_id"]}
        rig.cloud.publish(vm, KEY, new_key())
        published = time.monotonic()
        broker.http.post("/v1/refresh", json=sign_in).raise_for_status()
        approval = until("key.approved", vm, published)
        rig.cloud.delete(vm)
        return approval, until("key.revoked", vm, time.monotonic())

    with ThreadPoolExecutor(len(vms)) as threads:
        approvals, revocations = zip(*threads.map(live, itertools.count(), vms), strict=True)
    return statistics.median(approvals), statistics.median(revocations)
