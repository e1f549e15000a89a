"""Holds the open waits of one process. A wait runs no query until a VM that it matches changes."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from broker.auth import visibility
from broker.errors import Problem, Unavailable
from broker.model import Principal
from broker.runtime import poll_requests
from broker.runtime.batcher import Batcher
from broker.runtime.changes import Changes
from broker.runtime.runtime import Runtime
from broker.waits import result
from broker.waits.request import WaitRequest

MAX_OPEN = 10_000
# A fleet wait tells the poller whom it still lacks at most this often.
UPDATE_SECONDS = 2
# Even past `until`, a stored value is given once Compute confirms which VM has the name.
CONFIRM_SECONDS = 15


@dataclass(eq=False, slots=True)
class _Wait:
    request: WaitRequest
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    answer: poll_requests.Answer = field(default_factory=poll_requests.Answer)
    posted: poll_requests.Question | None = None

    @property
    def topic(self) -> str:
        request = self.request
        return request.ref(request.handle) if request.handle else request.project


class OpenWaits:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._open: dict[str, _Wait] = {}
        self._by_topic: defaultdict[str, set[_Wait]] = defaultdict(set)
        self._results = Batcher(runtime.read, result.judge_each)
        self._posts = Batcher(runtime.write, poll_requests.post)

    def __len__(self) -> int:
        return len(self._open)

    async def wait(self, who: Principal, request: WaitRequest) -> result.Ready:
        visibility.require_project(self._runtime.settings, who, request.project)
        request.require_stored(self._runtime.settings)
        seconds = request.timeout
        if request.until:
            seconds = min(seconds, (request.until - self._runtime.database.clock()).total_seconds())
        deadline = time.monotonic() + seconds
        confirm_by = max(deadline, time.monotonic() + min(request.timeout, CONFIRM_SECONDS))
        next_update = 0.0
        with self._admitted(request) as wait:
            while not self._runtime.stopping:
                wait.woken.clear()
                found = await self._results.submit((request, wait.answer))
                if isinstance(found, Problem):
                    raise found
                if not isinstance(found, result.Pending):
                    return found
                now, wake_at = time.monotonic(), deadline if found.question.read else confirm_by
                if now >= wake_at:
                    raise found.timed_out(request)
                if found.question != wait.posted:
                    if request.handle or now >= next_update:
                        next_update = now + UPDATE_SECONDS
                        await self._post(wait, found.question, wake_at - now)
                    else:
                        wake_at = min(deadline, next_update)
                with suppress(TimeoutError):
                    await asyncio.wait_for(wait.woken.wait(), wake_at - time.monotonic())
        raise Unavailable("stopping", "The broker is stopping. Try again shortly.")

    async def drain(self) -> None:
        await self._posts.drain()

    def on_changes(self, changes: Changes) -> None:
        for wait in self._open.values() if changes.everything else ():
            wait.woken.set()
        for vm in changes.vms:
            zone_path, project = vm.ref.rpartition("/")[0], vm.ref.partition("/")[0]
            for topic in (vm.ref, f"{zone_path}/{vm.name}", project):
                for wait in self._by_topic.get(topic, ()):
                    if wait.request.may_include(vm):
                        wait.woken.set()
        for request_id, saved in changes.requests.items():
            if (
                saved
                and (answered := self._open.get(request_id))
                and answered.answer != saved.answer
            ):
                answered.answer = saved.answer
                answered.woken.set()

    @contextmanager
    def _admitted(self, request: WaitRequest) -> Iterator[_Wait]:
        if len(self._open) >= MAX_OPEN:
            raise Unavailable("full", f"{MAX_OPEN} waits are open already. Try again shortly.")
        wait = _Wait(request)
        self._open[wait.id] = wait
        self._by_topic[wait.topic].add(wait)
        try:
            yield wait
        finally:
            del self._open[wait.id]
            self._by_topic[wait.topic].remove(wait)
            if not self._by_topic[wait.topic]:
                del self._by_topic[wait.topic]
            if wait.posted is not None:
                self._post(wait, wait.posted, seconds=0)

    def _post(
        self, wait: _Wait, question: poll_requests.Question, seconds: float
    ) -> asyncio.Future[None]:
        wait.posted = question
        return self._posts.submit(
            poll_requests.PollRequest(wait.id, wait.request.project, question, seconds)
        )
