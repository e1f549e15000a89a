"""The pinned SSH host keys of 1,000 VMs, beside asking gcloud for them VM by VM."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from cryptography.hazmat.primitives.asymmetric import ec, rsa
from sqlalchemy import select

from benchmarks.clients import command_environment
from benchmarks.harness import Row, emulated_cloud, running_broker, seconds
from benchmarks.seeding import settled
from broker.instances.facts import Reading
from broker.ssh import pins
from broker.store.tables import Instance
from tests.support.broker import COMMAND
from tests.support.ssh import HOST_KEY, bare, new_host_key
from tests.support.tools import tool

FLEET = 1000
GCLOUD_SAMPLE = 5
RUNS = 9


def run() -> Iterator[Row]:
    fleet = list(settled(FLEET))
    shared = bare(rsa.generate_private_key(65537, 3072))  # a thousand would take minutes to make
    for vm in fleet:
        vm["attributes"] |= {
            "hostkeys/ecdsa-sha2-nistp256": bare(ec.generate_private_key(ec.SECP256R1())),
            "hostkeys/ssh-rsa": shared,
            HOST_KEY: new_host_key(),
        }
    with (
        tempfile.TemporaryDirectory() as folder,
        emulated_cloud() as cloud,
        running_broker(cloud, fleet) as broker,
    ):
        published = {vm["name"]: Reading(vm["attributes"], "") for vm in fleet}
        with broker.open_database() as database, database.write() as tx:
            for stored in tx.session.scalars(select(Instance)).all():
                pins.review(tx, stored, published[stored.name])
            tx.log_entries.clear()  # they would be printed among the results
        environment = command_environment(Path(folder), cloud, broker)

        def timed(command: list[object], vms: list[dict]) -> float:
            printed: list[str] = []
            call = subprocess.check_output
            took = seconds(lambda: printed.append(call(command, env=environment, text=True)))
            assert all(vm["attributes"][HOST_KEY] in printed[0] for vm in vms)
            return took

        def by_gcloud(vm: dict) -> float:
            read = [tool("gcloud"), "compute", "instances", "get-guest-attributes", vm["name"]]
            where = ["--project", vm["project"], "--zone", vm["zone"], "--query-path", "hostkeys/"]
            return timed([*read, *where, "--format", "json"], [vm])

        # Each program runs once before it is timed, to compile its bytecode.
        by_gcloud(fleet[-1])
        timed([COMMAND, "known-hosts", "--help"], [])
        gcloud = FLEET * median(map(by_gcloud, fleet[:GCLOUD_SAMPLE]))
        times = [timed([COMMAND, "known-hosts"], fleet) for _ in range(RUNS)]
        for which, took in (("the first call", times[0]), ("later calls", median(times[1:]))):
            yield Row(
                f"`broker known-hosts` for {FLEET:,} VMs, {which}",
                f"{took:.2f} s, {gcloud / took:,.0f}x faster",
                f"gcloud, VM by VM: {gcloud:,.0f} s (from {GCLOUD_SAMPLE} VMs)",
                "1,000x faster",
                gcloud / took >= 1000,
            )
