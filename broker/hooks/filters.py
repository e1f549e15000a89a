"""Which events an endpoint gets."""

from sqlalchemy import ColumnElement, and_, or_

from broker.events import feed
from broker.events.types import EventType
from broker.model import Principal, Scope
from broker.store import source_names
from broker.store.tables import Endpoint, Event
from broker.store.transaction import Snapshot


def matches(db: Snapshot, endpoint: Endpoint) -> ColumnElement[bool]:
    # The admins' events go only to an endpoint that names their types.
    scope = Scope.ADMIN if endpoint.types else Scope.READ
    projects = None if endpoint.projects is None else frozenset(endpoint.projects)
    reader = Principal(endpoint.id, scope, projects)
    chosen = feed.EventFilter(types=endpoint.types, source=endpoint.sources).matches(db, reader)
    removed = [source_names.last_known(db, name) for name in removed_sources(db, endpoint)]
    if not removed:
        return chosen
    # A removed source's VMs may belong to any other now, and their revocations must still arrive.
    revocations = [
        feed.EventFilter(types=endpoint.types).matches(db, reader),
        Event.type == EventType.KEY_REVOKED,
    ]
    if all(removed):
        revocations.append(Event.project.in_({source.project for source in removed if source}))
    return or_(chosen, and_(*revocations))


def removed_sources(db: Snapshot, endpoint: Endpoint) -> list[str]:
    return [name for name in endpoint.sources if source_names.present(db, name) is None]
