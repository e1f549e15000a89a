"""Snapshots to read from, and transactions that commit a change together with its events."""

import uuid
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, cast

import orjson
from sqlalchemy import Connection, insert, inspect, select, update
from sqlalchemy.event import listen
from sqlalchemy.orm import PassiveFlag, Session
from sqlalchemy.orm.attributes import History, get_history

from broker.config import Settings
from broker.store.columns import Base
from broker.store.tables import Change, Event, Head, Instance

_REVISION = select(Head.revision)
_NAMES_OF_A_VM = ("name", "minion_id", "instance_id")


def iso(time: datetime) -> str:
    """Fixed in width, so that times also sort as text."""
    return time.isoformat(timespec="microseconds").replace("+00:00", "Z")


class ChangedVm(NamedTuple):
    """Enough about a changed VM to tell which waits it may concern."""

    ref: str
    name: str
    group: str | None
    template: str | None
    labels: dict[str, str]


class Snapshot:
    """The database as it stood at one moment."""

    def __init__(self, session: Session, settings: Settings, now: datetime) -> None:
        self.session = session
        # For plain rows, which come much faster than mapped objects.
        self.connection = cast(Connection, session.bind)
        self.settings = settings
        self.now = now

    @cached_property
    def revision(self) -> int:
        return self.connection.scalars(_REVISION).one()


class Transaction(Snapshot):
    """The only writer there is, across all replicas, until it commits.

    To say that something changed, change its row through `session`. The transaction notes every
    such row by itself, and each process learns of it through `runtime.changes`. A bulk statement
    is not noted, so use one only for rows that nothing follows. `emit` adds an event for users.
    """

    def __init__(
        self, session: Session, settings: Settings, now: datetime, revision: int, change_serial: int
    ) -> None:
        super().__init__(session, settings, now)
        self.revision = revision
        self._change_serial = change_serial
        self._events: list[dict[str, Any]] = []
        self._rows: defaultdict[str, set[Any]] = defaultdict(set)
        self._vms: dict[tuple[str, str], ChangedVm] = {}
        self.log_entries: list[tuple[str, dict[str, object]]] = []
        listen(session, "after_flush", self._note_changes)

    def emit(
        self,
        kind: str,
        data: Mapping[str, object],
        ref: str | None = None,
        actor: str | None = None,
        note: str | None = None,
    ) -> None:
        self.revision += 1
        event = {"id": uuid.uuid4().hex, "revision": self.revision, "type": kind}
        body = {**event, "timestamp": iso(self.now), "actor": actor, "note": note, "data": data}
        self._events.append(
            {
                **event,
                **{field: data.get(field) or "" for field in ("project", "source")},
                **{field: data.get(field) if ref else None for field in _NAMES_OF_A_VM},
                "ref": ref,
                "actor": actor,
                "timestamp": self.now,
                "body": orjson.dumps(body),
            }
        )

    def log(self, message: str, **fields: object) -> None:
        """Logged once the transaction has committed, and so only if it does."""
        self.log_entries.append((str(message), fields))

    def finish(self) -> bool:
        """Write the events, and the record of what changed. Returns whether anything did."""
        if self._events:
            self.connection.execute(insert(Event), self._events)
        elif not self._rows:
            return False
        rows = {table: list(keys) for table, keys in self._rows.items()}
        body = {"rows": rows, "vms": list(map(list, self._vms.values()))}
        serial = self._change_serial + 1
        self.connection.execute(insert(Change), {"serial": serial, "body": body})
        self.connection.execute(update(Head), {"revision": self.revision, "change_serial": serial})
        return True

    def _note_changes(self, session: Session, _: object) -> None:
        modified = (row for row in session.dirty if not row.is_routine(_modified_columns(row)))
        for row in (*session.new, *session.deleted, *modified):
            key, *_ = inspect(row).mapper.primary_key_from_instance(row)
            self._rows[row.__tablename__].add(key)
            if isinstance(row, Instance):
                self._note_vm(row)
            elif hasattr(row, "ref") and (vm := session.get(Instance, row.ref)):
                self._note_vm(vm)

    def _note_vm(self, vm: Instance) -> None:
        # A wait may still know a renamed VM by its old name.
        for name in (vm.name, *_history(vm, "name").deleted):
            self._vms[vm.ref, name] = ChangedVm(vm.ref, name, vm.group, vm.template, vm.labels)


def _modified_columns(row: Base) -> set[str]:
    return {name for name in inspect(row).committed_state if _history(row, name).has_changes()}


def _history(row: Base, column: str) -> History:
    """`inspect(row).attrs` gives the same, but first builds an object for every column."""
    return get_history(row, column, PassiveFlag.PASSIVE_NO_INITIALIZE)
