"""Lets many callers share one trip to the database. A caller that is alone goes at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from broker.runtime import turns

BATCH_SIZE = 250


class Batcher[Item, Result]:
    """Items that arrive while one batch is under way make up the next, in order."""

    def __init__(
        self,
        run: Callable[..., Awaitable[Any]],
        work: Callable[[Any, Sequence[Item]], Sequence[Result]],
    ) -> None:
        """`run` is such as `Runtime.read`; `work` gives a result for each item."""
        self._handle = partial(run, work)
        self._queue: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return future

    async def drain(self) -> None:
        if self._worker is not None:
            await self._worker

    async def _work(self) -> None:
        if turns.caller.get() != turns.JOBS:
            turns.caller.set(turns.BATCH)  # it serves more than the caller who came first
        while batch := self._queue[:BATCH_SIZE]:
            del self._queue[:BATCH_SIZE]
            try:
                results = await self._handle([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
                        future.exception()  # a caller is free not to wait for its result
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
