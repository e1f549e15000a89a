"""A bare HTTP/1.1 client. On two cores, a full one would measure itself and not the server."""

import asyncio
import re
import time
from collections.abc import Iterator

import uvloop


class Connection:
    def __init__(self, port: int, token: str) -> None:
        self._port = port
        self._headers = f" HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n"

    async def __aenter__(self) -> Connection:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def get(self, path: str) -> bytes:
        self._writer.write(f"GET {path}{self._headers}".encode())
        head = await self._reader.readuntil(b"\r\n\r\n")
        body = await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        assert head.startswith(b"HTTP/1.1 200"), body
        return body


def rate(port: int, token: str, paths: list[str], connections: int = 16) -> float:
    """Requests a second, over all of `paths` once."""

    async def fetch(remaining: Iterator[str]) -> None:
        async with Connection(port, token) as connection:
            for path in remaining:
                await connection.get(path)

    async def together() -> None:
        remaining = iter(paths)
        await asyncio.gather(*(fetch(remaining) for _ in range(connections)))

    began = time.perf_counter()
    uvloop.run(together())
    return len(paths) / (time.perf_counter() - began)
