"""Has the pollers read some VMs now, and waits until what they found is stored."""

import asyncio
import uuid
from collections.abc import Collection
from contextlib import suppress

from sqlalchemy import select

from broker.errors import Unavailable
from broker.model import RUNNING
from broker.runtime import poll_requests
from broker.runtime.poll_requests import PollRequest, Question
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance
from broker.store.transaction import Snapshot

# A VM that was read a moment ago must wait ten seconds for its next turn.
PATIENCE_SECONDS = 30
CHECK_SECONDS = 0.05


async def read_now(runtime: Runtime, refs: Collection[str]) -> None:
    """Raises `Unavailable` if one can't be read."""
    if unread := await try_to_read(runtime, refs):
        names = ", ".join(sorted(vm.name for vm, _ in unread))
        raise Unavailable(
            "unreadable",
            f"Nothing was done, because {names} could not be read to check for a newer key. "
            f"{unread[0][1]} To approve without that check, run "
            "`broker keys approve VM --fingerprint FINGERPRINT`.",
        )


async def try_to_read(runtime: Runtime, refs: Collection[str]) -> list[tuple[Instance, str]]:
    """Returns each VM that could not be read, and why. It skips any that can't have published."""
    vms = {uuid.uuid4().hex: vm for vm in await runtime.read(_readable, refs)}
    requests = [
        PollRequest(request_id, vm.project, Question(vm.zone, vm.instance_id), PATIENCE_SECONDS)
        for request_id, vm in vms.items()
    ]
    await runtime.write(poll_requests.post, requests)
    causes = dict.fromkeys(vms, "Compute did not answer in time.")
    waiting = set(vms)
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while waiting and not runtime.stopping:
                await asyncio.sleep(CHECK_SECONDS)
                answered = await runtime.read(poll_requests.load, ids=list(waiting))
                for request_id, request in answered.items():
                    answer = request.answer
                    if answer.read or answer.found == "":
                        del causes[request_id]
                    elif answer.fault:
                        causes[request_id] = answer.fault.detail
                    if request_id not in causes or (answer.fault and answer.fault.lasting):
                        waiting.remove(request_id)
    await runtime.write(poll_requests.post, [each._replace(seconds=0) for each in requests])
    return [(vms[request_id], cause) for request_id, cause in causes.items()]


def _readable(db: Snapshot, refs: Collection[str]) -> list[Instance]:
    query = select(Instance).where(Instance.ref.in_(refs), Instance.selected)
    return [
        vm
        for vm in db.session.scalars(query)
        if vm.status == RUNNING or not vm.read_at or vm.read_at < vm.status_since
    ]
