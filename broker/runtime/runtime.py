"""One process's way to the database: it runs reads and writes, and follows what others commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Concatenate

import structlog

from broker.config import Settings
from broker.errors import Unavailable
from broker.runtime import changes
from broker.runtime.changes import Changes
from broker.runtime.turns import Turns
from broker.store.database import Database, unavailable
from broker.store.engines import READERS
from broker.store.transaction import Snapshot, Transaction

POLL_SECONDS = 0.25
# Remembered tokens count for this long after the last look at the changes, and no longer.
FRESH_SECONDS = 0.9
# A database that has answered nothing for this long counts as down, though no call has failed.
SILENT_SECONDS = 10

log = structlog.get_logger()


class Runtime:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.revision = 0
        # Of the last change that this process has seen.
        self.serial: int | None = None
        self.stopping = False
        self._looked_at = float("-inf")
        self._listeners: list[Callable[[Changes], None]] = []
        self._looking = asyncio.Lock()
        self._advanced = asyncio.Event()
        self.turns = Turns()
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._writer = ThreadPoolExecutor(1, "writer")
        # Its own thread, so that no slow query delays the listeners.
        self._follower = ThreadPoolExecutor(1, "follower")

    async def read[**P, R](
        self, query: Callable[Concatenate[Snapshot, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        reading = partial(_run, self._readers, self.database.read, query, *args, **kwargs)
        return await self._in_turn(reading)

    async def write[**P, R](
        self, change: Callable[Concatenate[Transaction, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Returns once the change is committed, and this process's listeners know of it."""
        writing = partial(_run, self._writer, self.database.write, change, *args, **kwargs)
        result: R = await self._in_turn(writing)
        with suppress(Unavailable):
            await self.catch_up()
        return result

    @property
    def settings(self) -> Settings:
        """They can change while the broker runs, so only a leased job may keep a copy."""
        return self.database.settings

    def change_settings(self, settings: Settings) -> None:
        self.database.settings = settings
        self._wake_all()

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self._looked_at < FRESH_SECONDS

    @contextmanager
    def listening(self, listener: Callable[[Changes], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def catch_up(self) -> None:
        called_at = time.monotonic()
        try:
            async with asyncio.timeout(SILENT_SECONDS), self._looking:
                if self._looked_at > called_at:
                    return
                began = time.monotonic()
                latest = await _run(self._follower, self.database.read, changes.since, self.serial)
                self._looked_at = began
                if latest is not None:
                    self._spread(latest)
        except TimeoutError:
            raise unavailable("it does not answer") from None

    async def pass_revision(self, revision: int, seconds: float) -> None:
        """Returns when there is a later event, the time is up, or the broker is stopping."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.revision <= revision and not self.stopping:
                    await self._advanced.wait()

    def begin_stopping(self) -> None:
        """Wakes all who wait, so that they can answer before their connections close."""
        self.stopping = True
        self._advanced.set()
        self._wake_all()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.catch_up()
        notified = asyncio.Event()
        tasks = [
            asyncio.create_task(self._follow(notified)),
            asyncio.create_task(self.database.backend.listen(notified.set)),
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for threads in (self._readers, self._writer, self._follower):
                threads.shutdown(cancel_futures=True)

    async def _in_turn[R](self, start: Callable[[], asyncio.Future[R]]) -> R:
        async with self.turns.take() as queued:
            if queued:
                self._require_answers()  # or each in the queue would wait out the silence anew
            return await self._outcome(start())

    def _require_answers(self) -> None:
        if time.monotonic() - self._looked_at > SILENT_SECONDS:
            raise unavailable("it does not answer")

    async def _outcome[R](self, work: asyncio.Future[R]) -> R:
        """Slow work may take its time, for as long as the database answers the follower."""
        try:
            while not work.done():
                await asyncio.wait([work], timeout=SILENT_SECONDS)
                if not work.done():
                    self._require_answers()
            return work.result()
        finally:
            work.cancel()

    def _wake_all(self) -> None:
        for listener in tuple(self._listeners):
            listener(Changes(self.serial or 0, self.revision, everything=True))

    def _spread(self, latest: Changes) -> None:
        if latest.revision != self.revision:
            self._advanced.set()
            self._advanced = asyncio.Event()
        self.serial, self.revision = latest.serial, latest.revision
        for listener in tuple(self._listeners):
            listener(latest)

    async def _follow(self, notified: asyncio.Event) -> None:
        failing = False
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await notified.wait()
            notified.clear()
            try:
                await self.catch_up()
            except Exception as error:
                if not failing:
                    log.error("database unavailable", cause=str(error))
                # It may come back restored from a backup.
                failing, self.serial = True, None
            else:
                if failing:
                    log.info("database recovered")
                failing = False


def _run[S, **P, R](
    threads: ThreadPoolExecutor,
    begin: Callable[[], AbstractContextManager[S]],
    work: Callable[Concatenate[S, P], R],
    *args: P.args,
    **kwargs: P.kwargs,
) -> asyncio.Future[R]:
    def inside() -> R:
        with begin() as db:
            return work(db, *args, **kwargs)

    return asyncio.get_running_loop().run_in_executor(threads, inside)
