"""The worst that a caller can send. `python -m soak.floods PORT TOKEN SECONDS` sends all of it.

It reaches only loopback, and stops by itself.
"""

import asyncio
import itertools
import json
import re
import resource
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

import uvloop

PROJECT = "acme-noisy"
ZONE = "europe-west1-c"
# A VM of that project with as many attributes as it may have.
LARGE_VM = "large-0"
MIB = 2**20

Reader, Writer = asyncio.StreamReader, asyncio.StreamWriter
Flood = Callable[[Reader, Writer], Awaitable[None]]


def floods(token: str) -> list[tuple[int, Flood]]:
    """Each with the number of connections that keep it up."""
    numbers = itertools.count()

    def request(line: str, body: bytes = b"", kind: str = "json") -> bytes:
        head = f"{line} HTTP/1.1\r\nHost: broker\r\nAuthorization: Bearer {token}\r\n"
        head += f"Content-Type: application/{kind}\r\nContent-Length: {len(body)}\r\n\r\n"
        return head.encode() + body

    def send_and_stall(sent: bytes) -> Flood:
        async def flood(_: Reader, writer: Writer) -> None:
            writer.write(sent)
            await writer.drain()
            await asyncio.sleep(15)

        return flood

    def repeat(next_request: Callable[[int], bytes]) -> Flood:
        async def flood(reader: Reader, writer: Writer) -> None:
            while True:
                writer.write(next_request(next(numbers)))
                head = await reader.readuntil(b"\r\n\r\n")
                if length := re.search(rb"content-length: (\d+)", head):
                    await reader.readexactly(int(length[1]))
                elif b"chunked" in head:
                    while size := int(await reader.readuntil(b"\r\n"), 16):
                        await reader.readexactly(size + 2)
                    await reader.readline()

        return flood

    def refresh(n: int) -> bytes:
        vm = {"project": PROJECT, "zone": f"region-no{n % 63}-a", "name": f"vm-{n}"}
        return request("POST /v1/refresh", json.dumps(vm).encode())

    conflicts = [{"minion_id": f"vm-{n}", "detail": "x" * 100} for n in range(10_000)]
    reports = json.dumps({"revision": 0, "conflicts": conflicts}).encode()
    tiny_values = request("PUT /v1/masters/m", b"[" + b"{}," * (2 * MIB) + b"{}]")
    unknown = json.dumps({str(n): 0 for n in range(190_000)}).encode()
    unknown_fields = request("PUT /v1/masters/m", unknown)
    form = request("POST /sign-in", b"token=" + b"x" * 4 * MIB, "x-www-form-urlencoded")
    wait = f"GET /v1/wait?project={PROJECT}&for=ready"
    return [
        (2500, send_and_stall(b"")),
        (10, send_and_stall(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 16 * MIB)),
        (20, send_and_stall(request("PUT /v1/masters/m", b" " * 8 * MIB)[:-1])),
        (20, send_and_stall(request("GET /healthz") * 2000)),
        (100, send_and_stall(request("GET /v1/instances"))),
        (100, send_and_stall(request(f"GET /v1/instances/{PROJECT}/{ZONE}/{LARGE_VM}"))),
        (500, send_and_stall(request("GET /v1/events?types=key.banned&wait=60"))),
        (5, repeat(lambda _: tiny_values)),
        (5, repeat(lambda _: unknown_fields)),
        (5, repeat(lambda _: form)),
        (10, repeat(lambda n: request(f"PUT /v1/masters/m-{n % 25}", reports))),
        (10, repeat(lambda _: request("GET /v1/instances"))),
        (10, repeat(lambda _: request("GET /openapi.json"))),
        (50, repeat(lambda _: request("GET /metrics"))),
        (50, repeat(lambda _: request("GET /"))),
        (50, repeat(lambda n: request(f"GET /sign-in/once?code={n}"))),
        (50, repeat(refresh)),
        (250, repeat(lambda n: request(f"{wait}&zone={ZONE}&name=vm-{n}"))),
        (250, repeat(lambda n: request(f"{wait}&group=group-{n}&count=1"))),
    ]


async def keep_up(port: int, flood: Flood) -> None:
    while True:
        with suppress(OSError, EOFError, RuntimeError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                await flood(reader, writer)
            finally:
                writer.transport.abort()
        await asyncio.sleep(0.1)


async def main(port: int, token: str, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            for connections, flood in floods(token):
                for _ in range(connections):
                    tasks.create_task(keep_up(port, flood))


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    uvloop.run(main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
