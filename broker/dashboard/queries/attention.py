"""Which VMs need an operator's attention. To add a kind of trouble, add it to `_troubles`."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, Text, case, cast, func, select, text

from broker.dashboard import wording
from broker.keys.reasons import KEY_FLAGS
from broker.model import RUNNING, Flag, KeyState, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.tables.instances import FLAGGED
from broker.store.transaction import Snapshot

# Far longer than a VM takes to boot and publish.
KEY_OVERDUE_MINUTES = 10
NAMES_SHOWN = 3

_RUNS_WITHOUT_KEY = (Instance.stage == Stage.NO_KEY) & (Instance.status == RUNNING)


class Trouble(NamedTuple):
    condition: ColumnElement[bool]
    tone: wording.Tone
    # Follows the VM's name, or "3 VMs".
    headline: str
    # The query string of the fleet page that lists these VMs.
    filter: str
    advice: str = ""


class Item(NamedTuple):
    trouble: Trouble
    total: int
    examples: list[Instance]


def find(db: Snapshot, who: Principal) -> Iterator[Item]:
    """Each kind of trouble that some VM has, the most serious first."""
    existing = Instance.gone_at.is_(None) & queries.seen_by(who, Instance.project)
    for trouble in _troubles(db.now):
        if total := db.session.scalar(select(func.count()).where(existing, trouble.condition)):
            first = select(Instance).where(existing, trouble.condition).order_by(Instance.name)
            yield Item(trouble, total, list(db.session.scalars(first.limit(NAMES_SHOWN))))


def urgency() -> ColumnElement[int]:
    """Sorts troubled VMs first, and ready ones last."""
    broken = Instance.stage.in_((Stage.FAILED, Stage.ATTRIBUTES_DISABLED))
    flagged = select(Instance.ref).where(text(FLAGGED)).correlate(None)
    doubtful = select(Instance.ref).where(Instance.key_flag.is_not(None)).correlate(None)
    held = select(Key.ref).where(Key.state == KeyState.HELD)
    return case(
        (broken | Instance.ref.in_(flagged.union_all(held, doubtful)), 0),
        (Instance.stage == Stage.READY, 3),
        (_RUNS_WITHOUT_KEY, 1),
        else_=2,
    )


def has_held_key(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return Instance.ref.in_(select(Key.ref).where(Key.state == KeyState.HELD, *conditions))


def has_flag(flag: Flag) -> ColumnElement[bool]:
    if flag in KEY_FLAGS:
        return Instance.key_flag == flag
    return cast(Instance.read_flags, Text).contains(f'"{flag}"') & text(FLAGGED)


def _troubles(now: datetime) -> Iterator[Trouble]:
    yield Trouble(Instance.stage == Stage.FAILED, "bad", "failed to start", "stage=failed")
    yield Trouble(
        Instance.stage == Stage.ATTRIBUTES_DISABLED,
        "bad",
        "can't publish",
        "stage=attributes_disabled",
        "Guest attributes are turned off.",
    )
    for flag, headline in wording.FLAG_TROUBLES.items():
        yield Trouble(has_flag(flag), wording.FLAGS[flag].tone, headline, f"flag={flag}")
    yield Trouble(
        _RUNS_WITHOUT_KEY & (Instance.status_since < now - timedelta(minutes=KEY_OVERDUE_MINUTES)),
        "warn",
        "published no key",
        "stage=no_key",
        f"Running for over {KEY_OVERDUE_MINUTES} min; the guest script may be missing.",
    )
