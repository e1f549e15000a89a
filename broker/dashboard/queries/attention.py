"""Which VMs need an operator's attention. To add a kind of trouble, add it to `troubles`."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, Text, and_, case, cast, func, or_, select, text

from broker.dashboard import wording
from broker.instances.advice import BOOT_TAKES
from broker.model import RUNNING, Flag, KeyState, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.tables.instances import SUSPECT
from broker.store.transaction import Snapshot

# Far longer than a master takes to install a key, and a minion to try again.
JOIN_TAKES = timedelta(minutes=2)
SCRIPT_TAKES = timedelta(hours=1)
NAMES_SHOWN = 3


class Trouble(NamedTuple):
    # It is only tested on the VMs that `SUSPECT` selects, so a new one may have to widen that.
    condition: ColumnElement[bool]
    tone: wording.Tone
    # Follows the VM's name, or "3 VMs".
    headline: str
    # What more to say of the first such VM.
    detail: Callable[[Instance], str | None] = lambda _: None


class Item(NamedTuple):
    name: str
    trouble: Trouble
    total: int
    examples: list[Instance]


def find(db: Snapshot, who: Principal) -> Iterator[Item]:
    """Each kind of trouble that some VM has, the most serious first."""
    kinds = troubles(db.now)
    suspects = text(SUSPECT), queries.seen_by(who, Instance.project)
    counts = select(*(func.count().filter(trouble.condition) for trouble in kinds.values()))
    totals = db.session.execute(counts.select_from(Instance).where(*suspects)).one()
    for (name, trouble), total in zip(kinds.items(), totals, strict=True):
        if total:
            first = select(Instance).where(*suspects, trouble.condition).order_by(Instance.name)
            yield Item(name, trouble, total, list(db.session.scalars(first.limit(NAMES_SHOWN))))


def urgency(now: datetime) -> ColumnElement[int]:
    """Sorts troubled VMs first, and ready ones last."""
    any_trouble = or_(*(trouble.condition for trouble in troubles(now).values()))
    troubled = select(Instance.ref).where(text(SUSPECT), any_trouble).correlate(None)
    held = select(Key.ref).where(Key.state == KeyState.HELD)
    return case(
        (Instance.ref.in_(troubled.union_all(held)), 0),
        (Instance.stage == Stage.READY, 3),
        ((Instance.stage == Stage.NO_KEY) & (Instance.status == RUNNING), 1),
        else_=2,
    )


def _has_flag(flag: Flag) -> ColumnElement[bool]:
    among_read_flags = cast(Instance.read_flags, Text).contains(f'"{flag}"')
    return among_read_flags | (Instance.source_flag == flag) | (Instance.key_flag == flag)


def troubles(now: datetime) -> dict[str, Trouble]:
    """By the name under which the fleet page lists their VMs."""

    def stuck(stage: Stage, patience: timedelta = BOOT_TAKES) -> ColumnElement[bool]:
        was_read = Instance.read_at.is_not(None) & Instance.read_fault.is_(None)
        runs = (Instance.status == RUNNING) & (Instance.started_at < now - patience)
        return and_(Instance.stage == stage, runs, was_read)

    approved_a_while_ago = Instance.keys.any(
        (Key.state == KeyState.APPROVED) & (Key.decided_at < now - JOIN_TAKES)
    )
    return {
        "failed": Trouble(
            Instance.stage == Stage.FAILED,
            "bad",
            "failed to start",
            lambda vm: (vm.guest_status or "").partition(":")[2],
        ),
        "highstate_failed": Trouble(
            Instance.highstate_failed.is_(True),
            "bad",
            "failed the last highstate",
            lambda vm: ", ".join(vm.highstate["failed_states"]) if vm.highstate else None,
        ),
        "attributes_disabled": Trouble(
            Instance.stage == Stage.ATTRIBUTES_DISABLED,
            "bad",
            "can't publish",
            lambda _: "Guest attributes are turned off.",
        ),
        "unreadable": Trouble(
            Instance.read_fault.is_not(None) & Instance.selected,
            "bad",
            "can't be read",
            lambda vm: vm.read_fault,
        ),
        "wrong_id": Trouble(
            (Instance.claimed_minion_id != Instance.minion_id) & Instance.selected,
            "bad",
            "took the wrong minion id",
            lambda vm: f"It calls itself {vm.claimed_minion_id}.",
        ),
        **{
            str(flag): Trouble(_has_flag(flag), wording.FLAGS[flag].tone, headline)
            for flag, headline in wording.FLAG_TROUBLES.items()
        },
        "boot_error": Trouble(
            Instance.guest_error.is_not(None) & Instance.selected,
            "warn",
            "had an error at the last boot",
            lambda vm: vm.guest_error,
        ),
        "no_key": Trouble(stuck(Stage.NO_KEY), "warn", "published no key"),
        "not_installed": Trouble(
            stuck(Stage.NOT_INSTALLED, JOIN_TAKES) & approved_a_while_ago,
            "warn",
            "got no key onto a master",
        ),
        "not_joined": Trouble(
            stuck(Stage.NOT_JOINED) & approved_a_while_ago, "warn", "never joined a master"
        ),
        "not_ready": Trouble(
            stuck(Stage.NOT_READY, SCRIPT_TAKES) & (Instance.startup_script == "guest"),
            "warn",
            "never finished starting up",
        ),
    }
