"""The reads that clients make, each VM once, beside a FastAPI route with one indexed query."""

import random
import subprocess
import sys
from collections.abc import Iterator

from benchmarks import wire
from benchmarks.harness import Row, emulated_cloud, running_broker
from benchmarks.seeding import settled
from tests.support.broker import free_port

_BARE = """
import socket, sys, sqlalchemy, uvicorn
from fastapi import FastAPI
app, engine = FastAPI(), sqlalchemy.create_engine(sys.argv[2])
query = sqlalchemy.text("SELECT project, zone, minion_id FROM instances WHERE name = :name")
@app.get("/{name}")
def one(name: str):
    with engine.connect() as connection:
        return connection.execute(query, {"name": name}).one()._asdict()
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])
"""
_VM = "/v1/instances/{project}/{zone}/{name}"
READS = {
    "One VM": _VM,
    "One attribute": _VM + "/attributes/bootstrap/status",
    "A key by its minion id": "/v1/keys?minion_id={name}.{zone}.c.{project}.internal",
    "A wait that is over": "/v1/wait?for=key&project={project}&zone={zone}&name={name}&timeout=0",
}
SAMPLE = 2000


def path_of(spec: dict) -> str:
    return _VM.format_map(spec)


def run() -> Iterator[Row]:
    fleet = list(settled(10_000))
    with emulated_cloud() as cloud, running_broker(cloud, fleet) as broker:
        port, bare_port = broker.settings["port"], free_port()
        command = [sys.executable, "-c", _BARE, str(bare_port), broker.settings["database"]]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as bare:
            try:
                bare.stdout.readline()
                for work, path in READS.items():
                    vms = random.sample(fleet, SAMPLE)
                    ours = 1000 / wire.rate(port, broker.token, list(map(path.format_map, vms)))
                    floor = 1000 / wire.rate(bare_port, "", [f"/{vm['name']}" for vm in vms])
                    yield Row(
                        f"{work}, among 10,000 VMs",
                        f"{ours:.2f} ms ({ours / floor:.1f}x)",
                        f"a FastAPI route with one indexed query: {floor:.2f} ms",
                        "within 1.5x",
                        ours <= 1.5 * floor,
                    )
            finally:
                bare.terminate()
