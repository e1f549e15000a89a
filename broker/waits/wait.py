"""What a wait for one VM and a wait for a fleet have in common."""

import asyncio
import math
import time
import uuid
from abc import ABC, abstractmethod

from broker.runtime.poll_requests import Answer, Question
from broker.store.transaction import ChangedVm
from broker.waits.request import WaitRequest
from broker.waits.result import Pending, Result


class Wait(ABC):
    def __init__(self, request: WaitRequest) -> None:
        self.request = request
        self.id = uuid.uuid4().hex
        self.woken = asyncio.Event()
        self._wake_at = math.inf
        # What the project's poller was last asked, and what it has learnt since the wait began.
        self.posted: Question | None = None
        self.answer = Answer()

    @abstractmethod
    async def judge(self) -> Result:
        """From one snapshot of the database."""

    @abstractmethod
    def question(self, pending: Pending) -> Question:
        """What the poller should do for this wait now."""

    def vm_changed(self, vm: ChangedVm) -> None:
        self.woken.set()

    def wake_in(self, seconds: float) -> None:
        """Does nothing if it is to be woken sooner."""
        if (wake_at := time.monotonic() + seconds) < self._wake_at:
            self._wake_at = wake_at
            asyncio.get_running_loop().call_later(seconds, self._wake)

    def _wake(self) -> None:
        self._wake_at = math.inf
        self.woken.set()
