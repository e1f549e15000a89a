"""Carries out an operator's actions: approve, reject, ban and unban, on one key or many."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, TypedDict

from pydantic import Field
from sqlalchemy import func, select

from broker.instances import listing
from broker.keys import facts, rows, trust, views
from broker.keys.case import NEVER, Case, Key, Operator
from broker.keys.changes import KeyChange
from broker.keys.decisions import AT_ONCE, Decisions
from broker.keys.reasons import WAIVED_BY_DEFAULT, Reason, Refusal
from broker.model import Action, KeyState, Principal, instance_ref
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store import tables
from broker.store.transaction import Snapshot, Transaction

MAX_KEYS = 10_000


class KeyAddress(queries.Request):
    project: queries.Project
    zone: queries.Name
    instance_id: queries.InstanceId
    fingerprint: queries.Fingerprint

    @property
    def ref(self) -> str:
        return instance_ref(self.project, self.zone, self.instance_id)


class NamedKey(queries.Noted):
    fingerprint: queries.Fingerprint
    """The key that you saw. If the guest has swapped in another, that one is left alone."""
    waive: frozenset[Reason] = WAIVED_BY_DEFAULT
    """When approving: the reasons to overrule. Without it, all that can be but `superseded`."""


class Batch(queries.Noted):
    keys: list[KeyAddress] = Field(max_length=MAX_KEYS)
    waive: frozenset[Reason] = frozenset()
    """When approving: a key that is held for any other reason is skipped."""


class Outcome(TypedDict):
    project: str
    zone: str
    instance_id: str
    fingerprint: str
    name: Annotated[str | None, Field(description="Null for an unknown VM, as are the next two.")]
    minion_id: str | None
    service_account: str | None
    was: Annotated[KeyState | None, Field(description="The key's state before the action.")]
    done: bool
    overruled: list[Reason]
    newer_facts: Annotated[
        dict[str, Any], Field(description="What an approval changes in the pillar: `from`, `to`.")
    ]
    code: Annotated[str | None, Field(description="Why it was skipped.", examples=["not_waived"])]
    detail: str | None


class Result(TypedDict):
    keys: Annotated[list[Outcome], Field(description="One for each key named, in order.")]
    changes: Annotated[list[KeyChange], Field(description="Every key that changes, named or not.")]
    unseen_changes: Annotated[int, Field(description="Those outside the token's projects.")]


class Run:
    """One action, taken key by key. Each key is judged as the earlier ones have left things."""

    def __init__(
        self,
        who: Principal,
        action: Action,
        waive: Collection[Reason],
        note: str | None,
        keys: Sequence[KeyAddress] = (),
    ) -> None:
        self.decisions = Decisions()
        self._who, self._action, self._waive, self._note = who, action, waive, note
        self._batch = {(key.ref, key.fingerprint) for key in keys if who.sees(key.project)}
        self._outcomes: list[Outcome] = []
        self._unseen_copies: dict[str | None, list[Key]] = {}
        self._unbanned: set[str | None] = set()

    def begin(self, db: Snapshot) -> None:
        self.decisions.begin(db)
        self._unseen_copies.clear()

    def act(self, vm: tables.Instance, case: Case, fingerprint: str) -> None:
        """Raises a `Refusal`, having changed nothing, if the rules forbid it."""
        self._apply(vm, *self._judge(case, fingerprint))

    def act_on_each(self, keys: Sequence[KeyAddress], shown: Sequence[Outcome] | None) -> None:
        """Skips each key that the rules refuse, or whose outcome is not the one that was shown."""
        vms = self.decisions.load({key.ref for key in keys if self._who.sees(key.project)})
        for key in keys:
            vm = vms.get(key.ref)
            outcome, decided = self._outcome(vm, key)
            if shown and outcome != shown[len(self._outcomes)]:
                outcome = _skipped(outcome, changed_since_preview())
            elif vm and decided:
                self._apply(vm, *decided)
            self._outcomes.append(outcome)

    def result(self) -> Result:
        changes = self.decisions.changes.net()
        seen = [change for change in changes if self._who.sees(change["project"])]
        return {"keys": self._outcomes, "changes": seen, "unseen_changes": len(changes) - len(seen)}

    def _outcome(
        self, vm: tables.Instance | None, key: KeyAddress
    ) -> tuple[Outcome, tuple[Case, rows.Audit] | None]:
        outcome: Outcome = {
            "project": key.project,
            "zone": key.zone,
            "instance_id": key.instance_id,
            "fingerprint": key.fingerprint,
            "name": vm.name if vm else None,
            "minion_id": vm.minion_id if vm else None,
            "service_account": vm.service_account if vm else None,
            "was": None,
            "done": True,
            "overruled": [],
            "newer_facts": {},
            "code": None,
            "detail": None,
        }
        if vm is None:
            return _skipped(
                outcome, Refusal("unknown_instance", f"No VM {key.ref} is known.")
            ), None
        case = self.decisions.case(vm)
        try:
            outcome["was"] = trust.find(case, key.fingerprint).state
            decided, audit = self._judge(case, key.fingerprint)
        except Refusal as refusal:
            return _skipped(outcome, refusal), None
        outcome["newer_facts"] = facts.differences(case.approved_facts, decided.approved_facts)
        return {**outcome, "overruled": list(audit.overruled)}, (decided, audit)

    def _judge(self, case: Case, fingerprint: str) -> tuple[Case, rows.Audit]:
        key = trust.find(case, fingerprint)
        by = Operator(self._who, self._waive, self._batch, self._copies_outside_limits(key))
        audit = rows.Audit(self._who.name, fingerprint, self._note, ())
        match self._action:
            case Action.APPROVE:
                overruled = trust.objections(case, key)
                return trust.approve(case, fingerprint, by), audit._replace(overruled=overruled)
            case Action.REJECT:
                return trust.reject(case, fingerprint, by), audit
            case Action.BAN:
                return trust.ban(case, fingerprint, by), audit
            case Action.UNBAN if key.digest in self._unbanned:  # through another copy
                return case, audit
            case Action.UNBAN:
                last = select(func.max(tables.Key.decided_at)).filter_by(digest=key.digest)
                last_shown = self.decisions.db.session.scalar(last) or NEVER
                return trust.unban(case, fingerprint, by, last_shown), audit

    def _apply(self, vm: tables.Instance, case: Case, audit: rows.Audit) -> None:
        if self._action is Action.UNBAN:
            self._unbanned.add(trust.find(self.decisions.case(vm), audit.fingerprint).digest)
        self.decisions.apply(vm, case, audit)

    def _copies_outside_limits(self, key: Key) -> list[Key]:
        if self._who.projects is None or key.digest is None:
            return []
        if key.digest not in self._unseen_copies:
            vm = tables.Instance
            unseen = select(vm).where(
                vm.ref == tables.Key.ref, ~queries.seen_by(self._who, vm.project)
            )
            same = tables.Key.digest == key.digest
            self._unseen_copies[key.digest] = rows.load_keys(
                self.decisions.db, same, unseen.exists()
            )
        return self._unseen_copies[key.digest]


async def carry_out_one(
    runtime: Runtime, who: Principal, address: listing.Address, action: Action, named: NamedKey
) -> views.Key:
    run = Run(who, action, named.waive, named.note)

    def act(tx: Transaction) -> views.Key:
        run.begin(tx)
        vm = listing.find(tx, who, address, or_gone=True)
        before = dict(vm.keys)
        run.act(vm, run.decisions.case(vm), named.fingerprint)
        return views.key(vm, before[named.fingerprint])

    key = await runtime.write(act)
    await run.decisions.review_affected_in_steps(runtime)
    return key


async def carry_out(
    runtime: Runtime,
    who: Principal,
    action: Action,
    batch: Batch,
    shown: Sequence[Outcome] | None = None,
) -> Result:
    """In short transactions. `shown` holds the outcomes that a preview promised."""
    run = Run(who, action, batch.waive, batch.note, batch.keys)

    def act(tx: Transaction, keys: Sequence[KeyAddress], is_last: bool) -> Sequence[str]:
        run.begin(tx)
        run.act_on_each(keys, shown)
        return run.decisions.review_affected(room=AT_ONCE) if is_last else ()

    steps = list(queries.chunks(batch.keys, AT_ONCE))
    left: Sequence[str] = ()
    for some in steps:
        left = await runtime.write(act, some, some is steps[-1])
    await run.decisions.review_affected_in_steps(runtime, left)
    return run.result()


def carry_out_at_once(db: Snapshot, who: Principal, action: Action, batch: Batch) -> Result:
    """On a snapshot, this stores nothing and says what would happen."""
    run = Run(who, action, batch.waive, batch.note, batch.keys)
    run.begin(db)
    for some in queries.chunks(batch.keys):
        run.act_on_each(some, None)
    run.decisions.review_affected()
    return run.result()


def changed_since_preview() -> Refusal:
    return Refusal("state_changed", "Something has changed since the preview. Look again.")


def _skipped(outcome: Outcome, refusal: Refusal) -> Outcome:
    return {
        **outcome,
        "done": False,
        "overruled": [],
        "newer_facts": {},
        "code": refusal.code,
        "detail": refusal.detail,
    }
