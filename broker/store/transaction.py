"""What reading and writing code is handed. A change and its event commit together or not at all."""

import uuid
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

import orjson
from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from broker.config import Settings
from broker.model import EventType
from broker.store.tables import Change, Event, Head, Instance


def iso(time: datetime) -> str:
    """Fixed in width, so that times also sort as text."""
    return time.isoformat(timespec="microseconds").replace("+00:00", "Z")


class Snapshot:
    """The database as it stood at one moment."""

    def __init__(self, session: Session, settings: Settings, now: datetime) -> None:
        self.session = session
        self.settings = settings
        self.now = now

    @cached_property
    def revision(self) -> int:
        return self.session.scalars(select(Head.revision)).one()


class Transaction(Snapshot):
    """The only writer there is, across all replicas, until it commits."""

    def __init__(
        self, session: Session, settings: Settings, now: datetime, revision: int, change_serial: int
    ) -> None:
        super().__init__(session, settings, now)
        self.revision = revision
        self._change_serial = change_serial
        self._events: list[dict[str, Any]] = []
        self._changed: dict[tuple[str, str], list[object]] = {}
        self._touched: set[str] = set()
        self._asks: set[str] = set()
        self._topics: set[str] = set()

    def emit(
        self,
        kind: EventType,
        data: Mapping[str, object],
        ref: str | None = None,
        actor: str | None = None,
    ) -> None:
        self.revision += 1
        event = {"id": uuid.uuid4().hex, "revision": self.revision, "type": kind}
        body = orjson.dumps({**event, "timestamp": iso(self.now), "actor": actor, "data": data})
        where = {"project": data["project"], "source": data["source"], "ref": ref}
        self._events.append({**event, **where, "timestamp": self.now, "body": body})

    def changed(self, vm: Instance) -> None:
        """Have every process wake the waits that this VM may concern."""
        self._changed[vm.ref, vm.name] = [vm.ref, vm.name, vm.group, vm.template, vm.labels]
        self._touched.add(vm.ref)

    def touched(self, ref: str) -> None:
        """Have every process forget what it cached of this VM."""
        self._touched.add(ref)

    def asked(self, request_id: str) -> None:
        self._asks.add(request_id)

    def announce(self, topic: str) -> None:
        """Tell every process that something else changed, such as "tokens"."""
        self._topics.add(topic)

    def finish(self) -> bool:
        """Write the log. Returns whether there is any news."""
        if self._events:
            self.session.connection().execute(insert(Event), self._events)
        elif not (self._touched or self._asks or self._topics):
            return False
        body = {
            "changed": list(self._changed.values()),
            "touched": list(self._touched),
            "asks": list(self._asks),
            "topics": list(self._topics),
        }
        serial = self._change_serial + 1
        connection = self.session.connection()
        connection.execute(insert(Change), {"serial": serial, "body": body})
        connection.execute(update(Head), {"revision": self.revision, "change_serial": serial})
        return True
