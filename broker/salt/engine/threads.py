"""Background work that carries on after any error."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from broker.salt.engine.common import Outage, Problem, log


def forever(step: Callable[[], object], failed: Callable[[str], None] | None = None) -> NoReturn:
    """Repeat `step` whatever happens, and log a lasting fault once a minute."""
    logged, logged_at, pause = "", 0.0, 0.0
    while True:
        began = time.monotonic()
        try:
            step()
            pause = 0
        except Exception as error:
            expected = isinstance(error, Problem | OSError)
            message = str(error) if expected else repr(error)
            if message != logged or time.monotonic() > logged_at + 60:
                log.error("bootstrap_broker: %s", message, exc_info=not expected)
                logged, logged_at = message, time.monotonic()
            if failed and not isinstance(error, Outage):
                failed(message)
            pause = 0.25 if time.monotonic() > began + 5 else min(2 * pause + 0.25, 3)
            time.sleep(pause)


def background(step: Callable[[], object]) -> None:
    threading.Thread(target=forever, args=(step,), daemon=True).start()


class WorkQueue:
    """Minion ids waiting for one kind of work. Adding never blocks; past `size` it drops.

    If `work` fails, the ids that it left in its batch wait again.
    """

    def __init__(self, work: Callable[[deque[str]], None], pause: float, size: int = 0) -> None:
        self.work, self.pause = work, pause
        self.waiting: queue.Queue[str] = queue.Queue(size)

    def add(self, minion_id: str) -> None:
        with suppress(queue.Full):
            self.waiting.put_nowait(minion_id)

    def step(self) -> None:
        taken = [self.waiting.get()]
        taken += [self.waiting.get() for _ in range(self.waiting.qsize())]
        batch = deque(dict.fromkeys(taken))
        try:
            self.work(batch)
        except Exception:
            for minion_id in batch:
                self.add(minion_id)
            raise
        time.sleep(self.pause)
