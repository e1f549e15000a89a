"""One project's refresh requests and open waits, and what was learnt since each arrived."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from broker.instances.facts import Facts
from broker.instances.tracking import Tracked
from broker.runtime.poll_requests import Answer, PollRequest, Question


@dataclass(slots=True, eq=False)
class OpenRequest:
    id: str
    question: Question
    arrived_at: float
    expires_at: float
    answer: Answer


class OpenRequests:
    def __init__(self, on_answer: Callable[[str, Answer], object]) -> None:
        self._on_answer = on_answer
        self._by_id: dict[str, OpenRequest] = {}
        self._by_vm: defaultdict[tuple[str, str], set[OpenRequest]] = defaultdict(set)
        self._lacking: Counter[str] = Counter()

    def __iter__(self) -> Iterator[OpenRequest]:
        return iter(list(self._by_id.values()))

    def question(self, request_id: str) -> Question | None:
        return self._by_id[request_id].question if request_id in self._by_id else None

    def add(self, request: PollRequest, now: float) -> None:
        old = self._by_id.get(request.id)
        self.remove(request.id)
        arrived_at, answer = (old.arrived_at, old.answer) if old else (now, request.answer)
        self._by_id[request.id] = new = OpenRequest(
            request.id, request.question, arrived_at, now + request.seconds, answer
        )
        self._by_vm[request.question.zone, request.question.handle].add(new)
        self._lacking.update(request.question.lacking)

    def remove(self, request_id: str) -> None:
        if request := self._by_id.pop(request_id, None):
            vm = request.question.zone, request.question.handle
            self._by_vm[vm].remove(request)
            if not self._by_vm[vm]:
                del self._by_vm[vm]
            for ref in request.question.lacking:
                self._lacking[ref] -= 1
                if not self._lacking[ref]:
                    del self._lacking[ref]

    def about(self, zone: str, *handles: str) -> list[OpenRequest]:
        return [request for handle in handles for request in self._by_vm.get((zone, handle), ())]

    def about_vm(self, vm: Tracked | Facts) -> list[OpenRequest]:
        return self.about(vm.zone, vm.name, vm.instance_id)

    def handles(self) -> set[str]:
        """The names and ids that are requested, in any zone."""
        return {handle for _, handle in self._by_vm}

    def is_waited_for(self, vm: Tracked) -> bool:
        """Whether a wait for this VM alone needs its attributes."""
        return any(each.question.waiting and each.question.read for each in self.about_vm(vm))

    def is_lacking(self, ref: str) -> bool:
        return ref in self._lacking

    def tell(self, requests: Iterable[OpenRequest], began: float, **learnt: Any) -> None:
        """Pass on what a call showed, to the waits that had arrived when it began."""
        for request in requests:
            answer = request.answer._replace(**learnt)
            if (
                request.question.waiting
                and request.arrived_at <= began
                and answer != request.answer
            ):
                request.answer = answer
                self._on_answer(request.id, answer)

    def tell_found(self, vm: Tracked | Facts, began: float, *, selected: bool) -> None:
        self.tell(self.about_vm(vm), began, found=vm.instance_id, selected=selected)

    def tell_read(self, vm: Tracked, began: float) -> None:
        self.tell(self.about_vm(vm), began, read=vm.instance_id, fault=None)
