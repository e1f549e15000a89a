"""Events about tokens and webhooks, which only admins see."""

from collections.abc import Mapping, Sequence

from broker.events.types import EventType
from broker.model import Principal
from broker.store.transaction import Transaction


def emit(
    tx: Transaction,
    kind: EventType,
    who: Principal,
    projects: Sequence[str] | None,
    data: Mapping[str, object],
    note: str | None,
) -> None:
    """An admin who is limited to projects sees it only if it concerns just one of them."""
    project = projects[0] if projects and len(projects) == 1 else None
    tx.emit(kind, {"project": project, **data}, actor=who.name, note=note)
