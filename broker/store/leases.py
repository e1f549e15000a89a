"""Leases give each job, such as polling one project, to one replica at a time.

They run on the database's clock. A replica's lease is checked inside each of its writes, so one
that froze, and woke after another took over, writes nothing.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from sqlalchemy import delete, select, update

from broker.store.tables import Lease
from broker.store.transaction import Snapshot, Transaction

TERM = timedelta(seconds=8)
# In a handover: the Unix time of the last report by a replica that then died or froze.
ABANDONED_AT = "abandoned_at"
_PRESENCE = "replica:"
_POLLING = "project:"


class LeaseLost(Exception):
    """Another replica has the job now."""


@dataclass(frozen=True, slots=True)
class Claim:
    name: str
    epoch: int
    handover: Mapping[str, Any] = field(default_factory=dict, compare=False)


def check(tx: Transaction, claim: Claim) -> None:
    if tx.session.scalar(select(Lease.epoch).where(Lease.name == claim.name)) != claim.epoch:
        raise LeaseLost(claim.name)


def renew(
    tx: Transaction, replica: str, jobs: Sequence[str], handovers: Mapping[str, dict[str, Any]]
) -> list[Claim]:
    """Keep, take or give up leases until `replica` has its fair share of `jobs`."""
    tx.session.execute(
        delete(Lease).where(Lease.name.like(f"{_PRESENCE}%"), Lease.expires_at <= tx.now)
    )
    leases = {lease.name: lease for lease in tx.session.scalars(select(Lease))}
    for name in (*jobs, _PRESENCE + replica):
        if name not in leases:
            leases[name] = Lease(name=name, replica="", epoch=0, expires_at=tx.now, handover={})
            tx.session.add(leases[name])
    presence = leases[_PRESENCE + replica]
    presence.expires_at, presence.replica = tx.now + TERM, replica
    presence.handover = {"jobs": list(jobs)}

    for name, handover in handovers.items():
        if leases[name].replica == replica:
            leases[name].handover = handover
    offers = _offers(leases.values())
    # Apart, or one replica could poll every project while the others had only the light chores.
    projects = [leases[name] for name in jobs if name.startswith(_POLLING)]
    chores = [leases[name] for name in jobs if not name.startswith(_POLLING)]
    held = _take_share(tx, replica, projects, offers) + _take_share(tx, replica, chores, offers)
    return [Claim(lease.name, lease.epoch, lease.handover) for lease in held]


def _take_share(
    tx: Transaction, replica: str, leases: Sequence[Lease], offers: Sequence[set[str]]
) -> list[Lease]:
    # Settings may differ during a rollout, so a job is shared among those that know it.
    rivals = {lease.name: sum(lease.name in offer for offer in offers) for lease in leases}
    share = math.ceil(round(sum(1 / count for count in rivals.values()), 6))
    wanted = sorted(
        (lease for lease in leases if lease.replica == replica or lease.expires_at <= tx.now),
        key=lambda lease: (rivals[lease.name] > 1, lease.replica != replica),
    )
    for lease in wanted[share:]:
        if lease.replica == replica:
            _give_up(tx, lease)
    for lease in wanted[:share]:
        if lease.replica != replica:
            _note_if_abandoned(lease)
            lease.replica, lease.epoch = replica, lease.epoch + 1
        lease.expires_at = tx.now + TERM
    return wanted[:share]


def _give_up(tx: Transaction, lease: Lease) -> None:
    lease.replica, lease.epoch, lease.expires_at = "", lease.epoch + 1, tx.now


def _note_if_abandoned(lease: Lease) -> None:
    if lease.replica:
        lease.handover = {**lease.handover, ABANDONED_AT: (lease.expires_at - TERM).timestamp()}


def _offers(leases: Iterable[Lease]) -> list[set[str]]:
    return [set(lease.handover["jobs"]) for lease in leases if lease.name.startswith(_PRESENCE)]


def offered(db: Snapshot) -> set[str]:
    """The jobs that some live replica has in its settings."""
    live = db.session.scalars(select(Lease).where(Lease.expires_at > db.now))
    return {job for offer in _offers(live) for job in offer}


def excuse_outage(tx: Transaction) -> None:
    """After a database outage, give each replica time to report its calls and keep its jobs."""
    until = tx.now + TERM / 2
    lapsing = update(Lease).where(Lease.replica != "", Lease.expires_at < until)
    tx.session.execute(lapsing.values(expires_at=until))


def release(tx: Transaction, replica: str, handovers: Mapping[str, dict[str, Any]]) -> None:
    for lease in tx.session.scalars(select(Lease).where(Lease.replica == replica)):
        if lease.name.startswith(_PRESENCE):
            tx.session.delete(lease)
        else:
            lease.handover = handovers.get(lease.name, lease.handover)
            _give_up(tx, lease)


def release_all(tx: Transaction) -> None:
    """For a process that knows it is alone."""
    tx.session.execute(delete(Lease).where(Lease.name.like(f"{_PRESENCE}%")))
    for lease in tx.session.scalars(select(Lease)):
        _note_if_abandoned(lease)
        _give_up(tx, lease)


def polling(project: str) -> str:
    """The name of a project's lease."""
    return _POLLING + project
