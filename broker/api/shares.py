"""What one caller may use of this process, however many requests it makes at once."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import Request

from broker.api.connections import STRANGER, Connection
from broker.model import Principal
from broker.runtime import turns

MAX_UNSENT_BYTES = 64 * 2**20
LONGEST_REST_SECONDS = 2


class Share:
    def __init__(self) -> None:
        self._large_body = asyncio.Lock()
        self._rested_at = 0.0
        self._starting = asyncio.Lock()
        self._rendering = asyncio.Lock()
        self._unsent = 0
        self._sent_some = asyncio.Event()

    @property
    def has_room(self) -> bool:
        """Whether it has read enough of its earlier answers to be given another large one."""
        return self._unsent < MAX_UNSENT_BYTES

    async def pace(self, give_way: Callable[[], Awaitable[None]]) -> None:
        """One request starts in each round of the event loop, so all else runs in between."""
        queued = self._starting.locked()
        async with self._starting:
            await asyncio.sleep(0)
            if queued:
                await give_way()

    @asynccontextmanager
    async def large_body(self) -> AsyncIterator[None]:
        """One at a time. Parsing it stalls the event loop, so a rest follows."""
        async with self._large_body:
            await asyncio.sleep(self._rested_at - time.monotonic())
            began = time.thread_time()
            try:
                yield
            finally:
                rest = min(3 * (time.thread_time() - began), LONGEST_REST_SECONDS)
                self._rested_at = time.monotonic() + rest

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        self._unsent += size
        try:
            yield
        finally:
            self._unsent -= size
            self._sent_some.set()

    @asynccontextmanager
    async def room(self) -> AsyncIterator[None]:
        """Render the next part of an answer inside this."""
        async with self._rendering:
            while not self.has_room:
                self._sent_some.clear()
                await self._sent_some.wait()
            yield


class Visit:
    """One request. Until its token is found good, it uses the share that all strangers have."""

    def __init__(self, connection: Connection, shares: defaultdict[str, Share]) -> None:
        self.connection = connection
        self.who: Principal | None = None
        self._shares = shares
        turns.caller.set(STRANGER)

    @staticmethod
    def of(request: Request) -> Visit:
        visit: Visit = request.scope["state"]["visit"]
        return visit

    @property
    def share(self) -> Share:
        return self._shares[self.who.name if self.who else STRANGER]

    def identify(self, who: Principal) -> None:
        self.who = who
        self.connection.claim(who.name)
        turns.caller.set(who.name)
