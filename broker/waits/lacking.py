"""Tells each project's poller which members this process's fleet waits lack, in one request."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, islice, zip_longest

from broker.runtime.poll_requests import PollRequest, Question
from broker.waits.request import MAX_SECONDS

# More than a poller could read in minutes. As these become ready, others take their place.
MAX_REFS = 2000
POST_EVERY_SECONDS = 1


class LackingMembers:
    def __init__(self, post: Callable[[PollRequest], object]) -> None:
        self._post = post
        self._id = uuid.uuid4().hex
        # By project, then by wait.
        self._refs: defaultdict[str, dict[str, Sequence[str]]] = defaultdict(dict)
        # The projects that were just posted, and whether they have changed since.
        self._resting: dict[str, bool] = {}

    @property
    def update_seconds(self) -> float:
        """How stale a wait may let its list get. With many waits open, each updates less often."""
        return max(2, sum(map(len, self._refs.values())) / 10)

    def update(self, project: str, wait_id: str, refs: Sequence[str]) -> None:
        if refs:
            self._refs[project][wait_id] = refs[:MAX_REFS]
        elif self._refs[project].pop(wait_id, None) is None:
            return
        if project in self._resting:
            self._resting[project] = True
        else:
            self._send(project)

    def withdraw_all(self) -> None:
        for project in self._refs:
            self._resting[project] = False
            self._post(PollRequest(f"{self._id}/{project}", project, Question(), seconds=0))

    def _send(self, project: str) -> None:
        # One from each wait in turn, so that a large fleet can't crowd out a small one.
        in_turn = chain.from_iterable(zip_longest(*self._refs[project].values()))
        refs = sorted(islice(filter(None, dict.fromkeys(in_turn)), MAX_REFS))
        question = Question(waiting=False, lacking=refs)
        self._post(
            PollRequest(f"{self._id}/{project}", project, question, MAX_SECONDS if refs else 0)
        )
        self._resting[project] = False
        asyncio.get_running_loop().call_later(POST_EVERY_SECONDS, self._end_rest, project)

    def _end_rest(self, project: str) -> None:
        if self._resting.pop(project):
            self._send(project)
