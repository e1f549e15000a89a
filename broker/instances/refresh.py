"""Refresh requests, which have the poller read one VM now."""

import re
import uuid

from sqlalchemy import bindparam, select

from broker.auth import visibility
from broker.config import Source
from broker.instances import minion_ids
from broker.model import MINION_ID_PATTERN, Principal
from broker.runtime import poll_requests
from broker.runtime.batcher import Batcher
from broker.runtime.poll_requests import PollRequest, Question
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

REFRESH_SECONDS = 60
# A minion tries again every ten seconds at most.
SIGN_IN_SECONDS = 15

_MAY = Instance.selected & (Instance.proof_demanded | ~Instance.keys.any(Key.pinned))
_WITH_MINION_ID = select(Instance.project, Instance.zone, Instance.name, _MAY.label("may")).where(
    Instance.minion_id == bindparam("minion_id"), Instance.gone_at.is_(None)
)


class Refresher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._posts = Batcher(runtime.write, poll_requests.post)

    async def by_name(self, who: Principal, project: str, zone: str, name: str) -> None:
        visibility.require_project(self._runtime.settings, who, project)
        await self._post(project, Question(zone, name, waiting=False), REFRESH_SECONDS)

    async def by_minion_id(self, who: Principal, minion_id: str) -> None:
        """Anyone can try to sign in under any id, so only a VM that may get a key is read."""
        if not re.fullmatch(MINION_ID_PATTERN, minion_id):
            return
        for project, zone, handle in await self._runtime.read(_may_get_a_key, minion_id):
            if who.sees(project) and project in self._runtime.settings.projects:
                question = Question(zone, handle, waiting=False, signing_in=True)
                await self._post(project, question, SIGN_IN_SECONDS)

    async def _post(self, project: str, question: Question, seconds: float) -> None:
        await self._posts.submit(PollRequest(uuid.uuid4().hex, project, question, seconds))


def locate(source: Source, minion_id: str) -> tuple[str, str] | None:
    """The zone, and the name or instance id, of the VM that a source would give this id."""
    parts = minion_ids.parts(source, minion_id)
    return (parts["zone"], parts.get("name") or parts["instance_id"]) if "zone" in parts else None


def _may_get_a_key(db: Snapshot, minion_id: str) -> set[tuple[str, str, str]]:
    """The known VMs with this id that may. If none has the id, the places that it names."""
    if known := db.connection.execute(_WITH_MINION_ID, {"minion_id": minion_id}).all():
        return {(vm.project, vm.zone, vm.name) for vm in known if vm.may}
    sources = (source for source in db.settings.sources if source.key_attribute)
    return {(s.project, *place) for s in sources if (place := locate(s, minion_id))}
