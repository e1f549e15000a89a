"""What benchmarks share. Each is a module with `run() -> Iterator[Row]`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.seeding import seed
from broker.emulator import Control
from tests.support.broker import SOURCE, BrokerProcess, eventually, free_port

LATENCY = 0.05
# Real listings are slow, and real VMs carry the guest script in their metadata.
HARD_CASE = {"page_seconds": 1, "script_bytes": 20_000}

_EMULATE = """
import json, sys
from broker.emulator import GOOGLE_LIMITS, Emulator
Emulator(int(sys.argv[1]), **GOOGLE_LIMITS, **json.loads(sys.argv[2])).start()
print(flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Row:
    work: str
    measured: str
    beside: str
    target: str
    met: bool


@contextmanager
def emulated_cloud(latency: float = LATENCY) -> Iterator[Control]:
    """The emulator in a process of its own, with Google's limits on."""
    port = free_port()
    settings = json.dumps({"latency": latency, **HARD_CASE})
    command = [sys.executable, "-c", _EMULATE, str(port), settings]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with Control(f"http://127.0.0.1:{port}") as cloud:
            yield cloud


@contextmanager
def running_broker(
    cloud: Control, fleet: Iterable[dict[str, Any]] = (), **settings: Any
) -> Iterator[BrokerProcess]:
    """`broker serve` on default settings, unless told otherwise.

    `fleet` holds the emulator's specs of VMs that the broker has known for a long time.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        compute = {"endpoint": cloud.url, **settings.pop("compute", {})}
        defaults = {"database": f"sqlite:///{folder}/broker.db", "sources": [SOURCE]}
        broker = BrokerProcess(folder / "broker.log", **defaults | settings, compute=compute)
        if specs := list(fleet):
            seed(cloud, broker, specs)
        stack.enter_context(broker)
        eventually(lambda: _has_listed(broker), 600)
        yield broker


def _has_listed(broker: BrokerProcess) -> bool:
    time.sleep(0.2)
    return all(source["health"] == "ok" for source in broker.get("/v1/sources")["sources"])


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median_seconds(action: Callable[[], object], runs: int = 9) -> float:
    """After one run to warm up."""
    action()
    return statistics.median(seconds(action) for _ in range(runs))


def percentile(values: Sequence[float], rank: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * rank / 100))]


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_megabytes(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6
