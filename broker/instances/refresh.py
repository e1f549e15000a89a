"""Refresh requests, which have the poller read one VM now."""

import re
import uuid

from sqlalchemy import select

from broker.auth import visibility
from broker.model import MINION_ID_PATTERN, Principal
from broker.runtime import poll_requests
from broker.runtime.batcher import Batcher
from broker.runtime.poll_requests import PollRequest, Question
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

REFRESH_SECONDS = 60


class Refresher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._posts = Batcher(runtime.write, poll_requests.post)

    async def by_name(self, who: Principal, project: str, zone: str, name: str) -> None:
        visibility.require_project(self._runtime.settings, who, project)
        await self._post(project, Question(zone, name, waiting=False))

    async def by_minion_id(self, who: Principal, minion_id: str) -> None:
        """Anyone can try to sign in under any id, so only a VM that may get a key is read."""
        if not re.fullmatch(MINION_ID_PATTERN, minion_id):
            return
        for project, zone, name in await self._runtime.read(_may_get_a_key, minion_id):
            if who.sees(project) and project in self._runtime.settings.projects:
                await self._post(project, Question(zone, name, waiting=False, signing_in=True))

    async def _post(self, project: str, question: Question) -> None:
        await self._posts.submit(PollRequest(uuid.uuid4().hex, project, question, REFRESH_SECONDS))


def _may_get_a_key(db: Snapshot, minion_id: str) -> list[tuple[str, str, str]]:
    query = select(Instance.project, Instance.zone, Instance.name).where(
        Instance.minion_id == minion_id,
        Instance.gone_at.is_(None),
        Instance.selected,
        Instance.proof_demanded | ~Instance.keys.any(Key.pinned),
    )
    return [(project, zone, name) for project, zone, name in db.session.execute(query)]
