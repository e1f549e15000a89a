"""The approved keys of a group, a label, a service account or a project."""

from pydantic import BaseModel

from broker.errors import Problem
from broker.keys import actions, listing, views
from broker.model import Principal
from broker.runtime import queries
from broker.store.transaction import Snapshot


class Selection(BaseModel):
    project: queries.Project | None = None
    group: queries.Name | None = None
    label: queries.Label | None = None
    service_account: queries.Text | None = None

    @property
    def given(self) -> dict[str, str]:
        return self.model_dump(include=set(Selection.model_fields), exclude_none=True)


def approved_keys(db: Snapshot, who: Principal, chosen: Selection) -> list[views.Key]:
    """None, if nothing is chosen."""
    if not chosen.given:
        return []
    wanted = {**chosen.given, "label": [chosen.label] if chosen.label else []}
    found = listing.page(db, who, listing.KeyListing(**wanted, limit=actions.MAX_KEYS))
    if found["next"]:
        detail = f"One step takes at most {actions.MAX_KEYS:,} keys. Add a filter."
        raise Problem(422, "too_many_keys", detail)
    return found["keys"]
