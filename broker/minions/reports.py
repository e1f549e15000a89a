"""Records what a master has seen of its minions: joins, highstates and hints.

An engine repeats all that it knows at each full check, so a repeat must change nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AwareDatetime, ConfigDict, Field, model_validator
from sqlalchemy import select

from broker.events.types import EventType
from broker.instances import views
from broker.minions import marks, masters
from broker.model import Principal, instance_ref
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key, Minion
from broker.store.transaction import Snapshot, Transaction, iso

Count = Annotated[int, Field(ge=0, le=10**9)]
# By the master's clock.
Time = Annotated[
    AwareDatetime,
    Field(gt=datetime(2000, 1, 1, tzinfo=UTC), lt=datetime(3000, 1, 1, tzinfo=UTC)),
    AfterValidator(lambda time: time.astimezone(UTC)),
]


class Highstate(queries.Request):
    jid: queries.Text
    at: Time
    ok: bool
    succeeded: Count = 0
    changed: Count = 0
    failed: Count = 0
    failed_states: tuple[queries.Text, ...] = Field((), max_length=50)
    """Their ids."""
    error: Literal["not_rendered", "no_states"] | None = None
    """Why no state ran: the states or the pillar didn't render, or the top file matched none."""


class Hint(queries.Request):
    """A refused sign-in with this VM's key or its id, but not both. Anyone could have made it."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"at": "2027-01-02T10:00:00Z", "other_id": "web-1"}]}
    )

    at: Time
    other_id: queries.MinionId | None = None
    other_key: queries.Fingerprint | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if bool(self.other_id) == bool(self.other_key):
            raise ValueError("give either other_id or other_key")
        return self


class MinionReport(queries.Request):
    project: queries.Project
    zone: queries.Name
    instance_id: queries.InstanceId
    fingerprint: queries.Fingerprint
    """Of the approved key."""
    joined_at: Time | None = None
    """When the minion first proved that it has that key's private half."""
    highstates: tuple[Highstate, ...] = Field((), max_length=10)
    """The latest ones, oldest first."""
    hint: Hint | None = None

    @property
    def ref(self) -> str:
        return instance_ref(self.project, self.zone, self.instance_id)


class Report(queries.Request):
    minions: tuple[MinionReport, ...] = Field(max_length=200)
    """One is ignored unless its key was approved for one of the master's sources."""


async def record(runtime: Runtime, who: Principal, name: str, said: Report) -> None:
    reports = list({report.ref: report for report in said.minions}.values())
    if new := await runtime.read(lambda db: [r for r, _ in _new(db, who, name, reports)]):
        await runtime.write(_save, who, name, new)


def _new(
    db: Snapshot, who: Principal, name: str, reports: Sequence[MinionReport]
) -> Iterator[tuple[MinionReport, list[Minion]]]:
    """The reports that count and say something new, each with all masters' rows for its VM."""
    sources = masters.own(db, who, name).sources
    refs = [report.ref for report in reports]
    keys = select(Key.ref, Key.fingerprint).join(Instance).where(Key.ref.in_(refs))
    keys = keys.where(Key.approved_at.is_not(None), Key.source.in_(sources))
    keys = keys.where(Instance.gone_at.is_(None), queries.seen_by(who, Instance.project))
    approved = set(map(tuple, db.session.execute(keys)))
    rows = defaultdict(list)
    for row in db.session.scalars(select(Minion).where(Minion.ref.in_(refs))):
        rows[row.ref].append(row)
    for report in reports:
        own = _row_for(report, name, rows[report.ref])
        if (report.ref, report.fingerprint) in approved and (
            (report.joined_at and not own.joined_at)
            or any(highstate.jid not in own.jids for highstate in report.highstates)
            or (report.hint and report.hint.model_dump(mode="json") != own.hint)
        ):
            yield report, rows[report.ref]


def _row_for(report: MinionReport, name: str, rows: Sequence[Minion]) -> Minion:
    found = (row for row in rows if (row.master, row.fingerprint) == (name, report.fingerprint))
    return next(found, None) or Minion(
        ref=report.ref, fingerprint=report.fingerprint, master=name, jids=[]
    )


def _save(tx: Transaction, who: Principal, name: str, reports: Sequence[MinionReport]) -> None:
    refs = [report.ref for report in reports]
    vms = {vm.ref: vm for vm in tx.session.scalars(select(Instance).where(Instance.ref.in_(refs)))}
    for report, rows in list(_new(tx, who, name, reports)):
        vm, own = vms[report.ref], _row_for(report, name, rows)
        tx.session.add(own)
        about = {**views.identity(vm), "source": vm.source, "master": name}
        if report.joined_at and not own.joined_at:
            own.joined_at = min(report.joined_at, tx.now)
            joined = {"fingerprint": own.fingerprint, "joined_at": iso(own.joined_at)}
            tx.emit(EventType.MINION_JOINED, about | joined, vm.ref)
        # Every master of a cluster reports the same job.
        known = {jid for row in rows for jid in row.jids}
        for highstate in report.highstates:
            if highstate.jid not in known:
                result = _note_highstate(tx, vm, name, highstate)
                tx.emit(EventType.MINION_HIGHSTATE, about | result, vm.ref)
        own.jids = [highstate.jid for highstate in report.highstates] or own.jids
        if report.hint:
            own.hint = report.hint.model_dump(mode="json")
    tx.session.flush()
    marks.mark(tx, refs)


def _note_highstate(tx: Transaction, vm: Instance, name: str, new: Highstate) -> dict[str, Any]:
    at = min(new.at, tx.now)
    result = {**new.model_dump(mode="json"), "at": iso(at), "master": name}
    # One master reports in order, whatever its clock does. Another may be catching up.
    if not vm.highstate or vm.highstate["master"] == name or vm.highstate["at"] <= result["at"]:
        vm.highstate, vm.highstate_failed = result, not new.ok
    if new.ok:
        vm.highstate_succeeded_at = max(at, vm.highstate_succeeded_at or at)
    return result
