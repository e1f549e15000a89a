"""Webhooks to 10 endpoints, beside a bare httpx loop and beside dead endpoints."""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import uvloop

from benchmarks.harness import Row, emulated_cloud, running_broker
from benchmarks.seeding import rsa_like_key
from broker.events.types import EventType
from tests.support.broker import Broker, eventually
from tests.support.receiver import LOOPBACK, emit

ENDPOINTS = 10
EVENTS = 400
RUNS = 5

# As quick as a receiver can be, so that the senders are what is measured. For each line that it
# is given, it prints when that many more requests have come.
_RECEIVE = """
import asyncio, sys, httptools, uvloop
left = 0
class Receiver(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)
    def data_received(self, data):
        self.parser.feed_data(data)
    def on_message_complete(self):
        global left
        self.transport.write(b"HTTP/1.1 204 No Content\\r\\n\\r\\n")
        left -= 1
        if left == 0:
            print(flush=True)
async def serve():
    global left
    server = await asyncio.get_running_loop().create_server(Receiver, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        left = int(line)
        print(flush=True)
uvloop.run(serve())
"""


def run() -> Iterator[Row]:
    command = [sys.executable, "-c", _RECEIVE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen(command, **pipes) as receiver,
        emulated_cloud() as cloud,
        running_broker(cloud, webhooks=LOOPBACK) as broker,
    ):
        url = f"http://127.0.0.1:{int(receiver.stdout.readline())}/"
        for _ in range(ENDPOINTS):
            _add_endpoint(broker, url)
        _broker_rate(broker, receiver)
        body = json.dumps(broker.get("/v1/events", limit=1)["events"][0]).encode()
        rates = []
        for _ in range(RUNS):
            bare, alone = uvloop.run(_bare_rate(url, body)), _broker_rate(broker, receiver)
            with _dead_endpoints(broker):
                rates.append((bare, alone, _broker_rate(broker, receiver)))

    bare, alone, beside_dead = map(statistics.median, zip(*rates, strict=True))
    yield Row(
        f"Webhooks to {ENDPOINTS} endpoints",
        f"{alone:,.0f} a second ({alone / bare:.2f}x)",
        f"A bare httpx loop for each: {bare:,.0f} a second",
        "At least half its rate",
        alone >= bare / 2,
    )
    yield Row(
        "The same, with one more that hangs and one that is down",
        f"{beside_dead:,.0f} a second ({beside_dead / alone:.2f}x)",
        f"Without them: {alone:,.0f} a second",
        "No slower, within 10% for noise",
        beside_dead >= 0.9 * alone,
    )


def _add_endpoint(broker: Broker, url: str) -> str:
    return broker.http.post("/v1/webhooks", json={"url": url}).raise_for_status().json()["id"]


def _broker_rate(broker: Broker, receiver: subprocess.Popen[str]) -> float:
    """From the commit to the last arrival."""
    print(ENDPOINTS * EVENTS, file=receiver.stdin)
    receiver.stdout.readline()
    emit(broker, EVENTS, EventType.KEY_APPROVED, public_key=rsa_like_key())
    began = time.perf_counter()
    receiver.stdout.readline()
    rate = ENDPOINTS * EVENTS / (time.perf_counter() - began)
    eventually(
        lambda: sum(h["lag"] == 0 for h in broker.get("/v1/webhooks")["webhooks"]) >= ENDPOINTS
    )
    return rate


async def _bare_rate(url: str, body: bytes) -> float:
    """Nothing signed, read or recorded."""

    async def post_all(client: httpx.AsyncClient) -> None:
        async with client:
            for _ in range(EVENTS):
                (await client.post(url, content=body)).raise_for_status()

    clients = [httpx.AsyncClient(trust_env=False) for _ in range(ENDPOINTS)]
    began = time.perf_counter()
    await asyncio.gather(*map(post_all, clients))
    return ENDPOINTS * EVENTS / (time.perf_counter() - began)


@contextmanager
def _dead_endpoints(broker: Broker) -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as hanging, socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        ports = [dead.getsockname()[1] for dead in (hanging, down)]
        added = [_add_endpoint(broker, f"http://127.0.0.1:{port}/") for port in ports]
        yield
        for endpoint in added:
            broker.http.delete(f"/v1/webhooks/{endpoint}").raise_for_status()
