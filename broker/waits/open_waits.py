"""Holds the open waits of one process. A wait runs no query until a VM that it matches changes."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from broker.auth import visibility
from broker.errors import Problem, Unavailable
from broker.model import Principal
from broker.runtime import poll_requests
from broker.runtime.batcher import Batcher
from broker.runtime.changes import Changes
from broker.runtime.poll_requests import PollRequest, Question
from broker.runtime.runtime import Runtime
from broker.waits import gates, one_vm
from broker.waits.fleet import FleetWait
from broker.waits.lacking import LackingMembers
from broker.waits.request import WaitRequest
from broker.waits.result import Pending, Ready
from broker.waits.wait import Wait

MAX_OPEN = 10_000
# Even past `until`, a stored value is given once Compute confirms that its VM exists.
CONFIRM_SECONDS = 15


class OpenWaits:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._open: dict[str, Wait] = {}
        # By what wakes them: one VM's ref or project/zone/name, or for a fleet its project.
        self._by_topic: defaultdict[str, set[Wait]] = defaultdict(set)
        self._judging = Batcher(runtime.read, one_vm.judge_each)
        self._posts = Batcher(runtime.write, poll_requests.post)
        self._lacking = LackingMembers(self._posts.submit)
        # A project's fleets are judged one at a time, which leaves room for every other request.
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(asyncio.Semaphore)

    def __len__(self) -> int:
        return len(self._open)

    async def wait(self, who: Principal, request: WaitRequest) -> Ready:
        self._require_watched(who, request)
        if request.gate and await gates.has_passed(self._runtime, request):
            return await self._hold(who, request.model_copy(update={"count": 0}))
        ready = await self._hold(who, request)
        # An answer from memory may count deleted VMs, so it passes no gate.
        if request.gate and request.timeout:
            await self._runtime.write(gates.record, request)
        return ready

    def _require_watched(self, who: Principal, request: WaitRequest) -> None:
        visibility.require_project(self._runtime.settings, who, request.project)
        request.require_stored(self._runtime.settings)

    async def _hold(self, who: Principal, request: WaitRequest) -> Ready:
        seconds = request.timeout
        if request.until:
            seconds = min(seconds, (request.until - self._runtime.database.clock()).total_seconds())
        deadline = time.monotonic() + seconds
        confirm_by = max(deadline, time.monotonic() + min(request.timeout, CONFIRM_SECONDS))
        with self._opened(request) as wait:
            while not self._runtime.stopping:
                self._require_watched(who, request)  # the settings may have been reloaded
                outcome = await self._step(wait, deadline, confirm_by)
                if not isinstance(outcome, float):
                    return outcome
                with suppress(TimeoutError):
                    await asyncio.wait_for(wait.woken.wait(), outcome - time.monotonic())
        raise Unavailable("stopping", "The broker is stopping. Try again shortly.")

    async def drain(self) -> None:
        self._lacking.withdraw_all()
        await self._posts.drain()

    def on_changes(self, changes: Changes) -> None:
        for wait in self._open.values() if changes.everything else ():
            wait.woken.set()
        for vm in changes.vms:
            zone_path, project = vm.ref.rpartition("/")[0], vm.ref.partition("/")[0]
            for topic in (vm.ref, f"{zone_path}/{vm.name}", project):
                for wait in self._by_topic.get(topic, ()):
                    wait.vm_changed(vm)
        for request_id, saved in changes.requests.items():
            if saved and (asker := self._open.get(request_id)) and asker.answer != saved.answer:
                asker.answer = saved.answer
                asker.woken.set()

    async def _step(self, wait: Wait, deadline: float, confirm_by: float) -> Ready | float:
        """Returns the answer, or else the time until which the wait may sleep."""
        wait.woken.clear()
        result = await wait.judge()
        if isinstance(result, Problem):
            raise result
        if not isinstance(result, Pending):
            return result
        if wait.answer.fault and wait.answer.fault.lasting:
            raise Problem(424, "source_failing", wait.answer.fault.detail)
        ends_at = confirm_by if result.confirming else deadline
        if time.monotonic() >= ends_at:
            raise result.timed_out(wait.request)
        question = wait.question(result)
        del result  # it holds every member, and the write below may take a while
        if question != wait.posted:
            await self._post(wait, question, confirm_by - time.monotonic())
        return ends_at

    @contextmanager
    def _opened(self, request: WaitRequest) -> Iterator[Wait]:
        if len(self._open) >= MAX_OPEN:
            raise Unavailable("full", f"{MAX_OPEN} waits are open already. Try again shortly.")
        wait: Wait
        if request.handle:
            wait, topic = one_vm.VmWait(request, self._judging), request.ref(request.handle)
        else:
            topic = request.project
            wait = FleetWait(request, self._runtime, self._turns[topic], self._lacking)
        self._open[wait.id] = wait
        self._by_topic[topic].add(wait)
        try:
            yield wait
        finally:
            del self._open[wait.id]
            self._by_topic[topic].remove(wait)
            if not self._by_topic[topic]:
                del self._by_topic[topic]
            self._lacking.update(request.project, wait.id, ())
            if wait.posted is not None:
                self._post(wait, wait.posted, seconds=0)

    def _post(self, wait: Wait, question: Question, seconds: float) -> asyncio.Future[None]:
        wait.posted = question
        return self._posts.submit(PollRequest(wait.id, wait.request.project, question, seconds))
