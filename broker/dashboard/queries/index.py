"""A sorted list that is quick to change and to search for text."""

import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

from broker.runtime import queries

RUN_LENGTH = 200


class Worded(Protocol):
    @property
    def words(self) -> str: ...

    def __lt__(self, other: Any, /) -> bool: ...


T = TypeVar("T", bound=Worded)


class Index(Generic[T]):
    """Kept in short runs. One scan of a run's joined words rules out all of its entries."""

    def __init__(self, in_order: Sequence[T] = ()) -> None:
        self._runs = [_Run(list(some)) for some in queries.chunks(in_order, RUN_LENGTH)]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(run.entries for run in self._runs)

    def containing(self, term: str) -> list[T]:
        runs = (run for run in self._runs if term in run.words)
        return [entry for run in runs for entry in run.entries if term in entry.words]

    def add(self, entry: T) -> None:
        place = self._place(entry)
        entries = [each for run in self._runs[place] for each in run.entries]
        bisect.insort(entries, entry)
        self._rewrite(place, entries)

    def remove(self, entry: T) -> None:
        place = self._place(entry)
        [run] = self._runs[place]
        self._rewrite(place, [each for each in run.entries if each is not entry])

    def _place(self, entry: T) -> slice:
        after = max(1, bisect.bisect(self._runs, entry, key=lambda run: run.entries[0]))
        return slice(after - 1, after)

    def _rewrite(self, place: slice, entries: list[T]) -> None:
        length = RUN_LENGTH if len(entries) >= 2 * RUN_LENGTH else 2 * RUN_LENGTH
        self._runs[place] = [_Run(list(some)) for some in queries.chunks(entries, length)]


class _Run(Generic[T]):
    def __init__(self, entries: list[T]) -> None:
        self.entries = entries

    @cached_property
    def words(self) -> str:
        return "".join([entry.words for entry in self.entries])
