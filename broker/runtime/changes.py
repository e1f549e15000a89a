"""What has been committed since a process last looked, by itself or by any other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import select

from broker.runtime import poll_requests
from broker.store.tables import Change, Head
from broker.store.transaction import Snapshot

# Further behind than this, starting afresh is cheaper than catching up.
KEPT_CHANGES = 2000


class ChangedVm(NamedTuple):
    """Just enough of a VM to tell whose waits it may concern."""

    ref: str
    name: str
    group: str | None
    template: str | None
    labels: dict[str, str]


@dataclass(slots=True)
class Changes:
    serial: int
    revision: int
    # Notices were missed, so anything may have changed.
    everything: bool = False
    changed: list[ChangedVm] = field(default_factory=list)
    touched: set[str] = field(default_factory=set)
    # None for an ask that was withdrawn.
    asked: dict[str, poll_requests.PollRequest | None] = field(default_factory=dict)
    topics: set[str] = field(default_factory=set)

    def concerns(self, topic: str) -> bool:
        return self.everything or topic in self.topics


def since(db: Snapshot, seen: int | None) -> Changes | None:
    connection = db.session.connection()
    news = Changes(*connection.execute(select(Head.change_serial, Head.revision)).one())
    if news.serial == seen:
        return None
    if seen is None or not 0 < news.serial - seen <= KEPT_CHANGES:
        news.everything = True
        news.asked.update(poll_requests.load(db))
        return news
    for body in connection.scalars(select(Change.body).where(Change.serial > seen)):
        news.changed += (ChangedVm(*entry) for entry in body["changed"])
        news.touched.update(body["touched"])
        news.asked.update(dict.fromkeys(body["asks"]))
        news.topics.update(body["topics"])
    if news.asked:
        news.asked.update(poll_requests.load(db, ids=list(news.asked)))
    return news
