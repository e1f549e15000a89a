"""Sums up a series of decisions: how each key that they touched stood before, and stands after."""

from typing import Annotated, TypedDict

from pydantic import Field

from broker.instances.views import Identity
from broker.keys.case import Key
from broker.keys.reasons import Reason
from broker.model import KeyState


class Standing(TypedDict):
    state: KeyState
    reasons: list[Reason]
    source: str


class KeyChange(Identity):
    fingerprint: str
    before: Standing | None
    after: Annotated[Standing | None, Field(description="Null for a held key that is forgotten.")]
    side_effect: Annotated[bool, Field(description="It follows from what was asked for.")]


class KeyChanges:
    def __init__(self) -> None:
        self._by_id: dict[tuple[str, str], KeyChange] = {}

    def note(self, vm: Identity, was: Key | None, now: Key | None, side_effect: bool) -> None:
        if key := now or was:
            first = self._by_id.get(key.id)
            moved = was is None or now is None or was.state != now.state
            self._by_id[key.id] = {
                **vm,
                "fingerprint": key.fingerprint,
                "before": first["before"] if first else _standing(was),
                "after": _standing(now),
                "side_effect": side_effect and (first is None or first["side_effect"] or moved),
            }

    def net(self) -> list[KeyChange]:
        return [change for change in self._by_id.values() if change["before"] != change["after"]]


def _standing(key: Key | None) -> Standing | None:
    return {"state": key.state, "reasons": list(key.reasons), "source": key.source} if key else None
