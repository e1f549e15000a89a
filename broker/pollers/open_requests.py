"""The prompts and open waits of one project, and what has been learnt since each arrived."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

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
        self._asks: dict[str, OpenRequest] = {}
        self._by_vm: defaultdict[tuple[str, str], set[OpenRequest]] = defaultdict(set)
        self._lacking: Counter[str] = Counter()

    def __iter__(self) -> Iterator[OpenRequest]:
        return iter(list(self._asks.values()))

    def question(self, request_id: str) -> Question | None:
        return self._asks[request_id].question if request_id in self._asks else None

    def add(self, ask: PollRequest, now: float) -> None:
        old = self._asks.get(ask.id)
        self.remove(ask.id)
        arrived_at, answer = (old.arrived_at, old.answer) if old else (now, ask.answer)
        self._asks[ask.id] = new = OpenRequest(
            ask.id, ask.question, arrived_at, now + ask.seconds, answer
        )
        self._by_vm[ask.question.zone, ask.question.handle].add(new)
        self._lacking.update(ask.question.lacking)

    def remove(self, request_id: str) -> None:
        if ask := self._asks.pop(request_id, None):
            vm = ask.question.zone, ask.question.handle
            self._by_vm[vm].remove(ask)
            if not self._by_vm[vm]:
                del self._by_vm[vm]
            for ref in ask.question.lacking:
                self._lacking[ref] -= 1
                if not self._lacking[ref]:
                    del self._lacking[ref]

    def about(self, zone: str, *handles: str) -> list[OpenRequest]:
        return [ask for handle in handles for ask in self._by_vm.get((zone, handle), ())]

    def handles(self) -> set[str]:
        """The names and ids that are asked about, in any zone."""
        return {handle for _, handle in self._by_vm}

    def is_lacking(self, ref: str) -> bool:
        return ref in self._lacking

    def tell(self, asks: Iterable[OpenRequest], began: float, **learnt: Any) -> None:
        """Pass on what a call showed, to the waits that had arrived when it began."""
        for ask in asks:
            answer = ask.answer._replace(**learnt)
            if ask.question.waiting and ask.arrived_at <= began and answer != ask.answer:
                ask.answer = answer
                self._on_answer(ask.id, answer)
