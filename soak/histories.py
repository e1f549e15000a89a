"""Plays random histories of a small fleet through the broker's writes, checked by a model."""

import random
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from unittest import mock

import orjson
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import PublicFormat
from sqlalchemy import select

from broker import pem
from broker.auth.tokens import OWNER
from broker.config import Settings, Source
from broker.errors import Problem
from broker.instances import observations, source_health
from broker.instances.facts import Facts
from broker.instances.listing import Address
from broker.instances.observations import Observation
from broker.keys import actions, trust
from broker.keys.reasons import Reason, Refusal
from broker.model import Action, KeyState, instance_ref
from broker.pollers import readings
from broker.store import tables
from broker.store.database import Database
from broker.store.transaction import Transaction
from soak.history_model import Key, Model, Vm
from soak.result import Result
from tests.support.broker import KEY, LABELS, ZONE, new_key, pem_of

PROJECTS = ("prod", "test")
STEPS = 14
START = 1_800_000_000.0


@cache
def _keys() -> list[Key]:
    twice = rsa.generate_private_key(65537, 2048).public_key()
    texts = [(pem_of(twice), 0), (pem_of(twice, PublicFormat.PKCS1), 0), ("no key", None)]
    texts += [(new_key(), identity) for identity in (1, 2, 3)]
    return [Key(text, pem.parse(text).fingerprint, identity) for text, identity in texts]


class History:
    """It runs inside one transaction, which is rolled back to make way for the next."""

    def __init__(self, tx: Transaction, seed: int) -> None:
        self.tx, self.random, self.model = tx, random.Random(seed), Model(_keys())
        self.followed, self.approved = 0, set()
        self.tx.now = datetime.fromtimestamp(START, UTC)

    def play(self) -> None:
        self.restart()
        self.advance(0, polling=True)
        self.create()
        steps = {self.create: 5, self.publish: 4, self.recreate: 3, self.delete: 1, self.operate: 3}
        steps |= dict.fromkeys([self.stop, self.relabel, self.idle, self.outage, self.restart], 1)
        for step in self.random.choices(list(steps), list(steps.values()), k=STEPS):
            step()
            self.check()

    def create(self, like: Vm | None = None, *, observe: bool = True) -> None:
        project, name = self.random.choice(PROJECTS), self.random.choice("ab")
        project, name = (like.project, like.name) if like else (project, name)
        if any(v.exists and (v.project, v.name) == (project, name) for v in self.model.vms):
            return
        trusted = self.random.random() < 0.85
        vm = Vm(project, name, str(len(self.model.vms) + 1), True, trusted, self.tx.now.timestamp())
        kept_disk = like and self.random.random() < 0.5
        vm.published = like.published if kept_disk else self.random.choice([None, *_keys()])
        self.model.vms.append(vm)
        if observe:
            self.observe(vm)

    def publish(self) -> None:
        for vm in self.some_vm():
            vm.published = self.random.choice([None, *_keys()])
            self.observe(vm)

    def recreate(self) -> None:
        for vm in self.some_vm():
            vm.exists = False
            for step in self.random.sample(
                [self.create, self.observe], 2
            ):  # either may be seen first
                step(vm)

    def delete(self) -> None:
        for vm in self.some_vm():
            vm.exists = False
            self.observe(vm)

    def stop(self) -> None:
        for vm in self.some_vm():
            vm.status = "TERMINATED" if vm.status == "RUNNING" else "RUNNING"
            self.observe(vm)

    def relabel(self) -> None:
        for vm in self.some_vm():
            vm.labelled = not vm.labelled
            self.observe(vm)

    def idle(self) -> None:
        self.advance(self.random.choice([700, 2000]), polling=True)

    def outage(self) -> None:
        self.create(observe=False)
        self.advance(5000, polling=False)
        for vm in self.model.vms:
            if not vm.known:
                self.observe(vm)

    def restart(self) -> None:
        """With a new session, and sometimes new settings."""
        self.model.window = self.random.choice([1800, 1800, 600, 9000])
        self.model.any_account = self.random.random() < 0.2
        rules = {
            "labels": LABELS,
            "minion_id": "{name}",
            "service_accounts": ["*" if self.model.any_account else "minion@example.com"],
            "approve_within_seconds": self.model.window,
        }
        watched = tuple(Source(project=project, **rules) for project in PROJECTS)
        self.tx.settings = self.tx.settings.model_copy(update={"sources": watched})
        self.tx.session.flush()
        self.tx.session.expunge_all()
        for project in PROJECTS:
            source_health.open_project(self.tx, project)
        observations.record(self.tx, [Observation(_ref(vm)) for vm in self.model.vms])

    def operate(self) -> None:
        vm = self.random.choice(self.model.vms)
        key = self.random.choice([vm.published, vm.pinned, vm.approved]) or _keys()[0]
        action = self.random.choice([Action.APPROVE, *Action])
        with suppress(Problem, Refusal):
            actions.carry_out(
                self.tx, OWNER, Address(vm.project, ZONE, vm.instance_id), action, key.fingerprint
            )
            if action is Action.BAN:
                self.model.banned.add(key.identity)
            elif action is Action.UNBAN:
                self.model.banned.discard(key.identity)

    def some_vm(self) -> Iterable[Vm]:
        existing = [vm for vm in self.model.vms if vm.exists]
        return self.random.sample(existing, min(1, len(existing)))

    def advance(self, seconds: float, *, polling: bool) -> None:
        self.tx.now = datetime.fromtimestamp(self.tx.now.timestamp() + seconds, UTC)
        for vm in self.model.vms:
            vm.watched += seconds if polling else 0
        for project in PROJECTS:
            source_health.record_listing(self.tx, project, seconds if polling else 0, [])

    def observe(self, vm: Vm) -> None:
        seen = Observation(_ref(vm), gone=True)
        if vm.exists:
            raw = {KEY: vm.published.text} if vm.published else {}
            reading = readings.of(self.tx.settings.source(vm.project), raw)
            seen = Observation(_ref(vm), _facts(vm), read_at=self.tx.now, reading=reading)
            vm.known, vm.known_labelled = True, vm.labelled
            valid = vm.published and vm.published.identity is not None
            if vm.labelled and valid and vm.pinned is None:
                vm.pinned, vm.pinned_after = vm.published, vm.watched
        observations.record(self.tx, [seen])
        self.check()

    def check(self) -> None:
        events = self.tx._events[self.followed :]
        self.followed += len(events)
        for event in events:
            self.model.follow(orjson.loads(event["body"]))
        if events:
            query = select(tables.Key.ref, tables.Key.fingerprint).filter_by(
                state=KeyState.APPROVED
            )
            self.approved = {(ref.split("/")[2], fp) for ref, fp in self.tx.session.execute(query)}
        self.model.check_at_rest(self.approved)


def _ref(vm: Vm) -> str:
    return instance_ref(vm.project, ZONE, vm.instance_id)


def _facts(vm: Vm) -> Facts:
    created = datetime.fromtimestamp(vm.created, UTC)
    account = "minion@example.com" if vm.trusted_account else "other@example.com"
    identity = (vm.project, ZONE, vm.instance_id, vm.name, vm.status, "")
    labels = LABELS if vm.labelled else {}
    return Facts(*identity, labels, created, created, account, True, None, None, None, None, [])


class _Discard(Exception):
    pass


def first_fault(seeds: Iterable[int]) -> str | None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Database(Settings(database=f"sqlite:///{folder}/broker.db")) as database,
    ):
        for seed in seeds:
            try:
                with suppress(_Discard), database.write() as tx:
                    History(tx, seed).play()
                    raise _Discard
            except Exception as fault:
                return f"seed {seed}: {fault!r:.200}"
    return None


def broken_rules() -> dict[str, object]:
    """For each rule, a patch that breaks it."""
    reasons, review = trust.reasons_to_hold, trust.review

    def without(reason: Reason) -> object:
        def fewer(case, key):
            return tuple(found for found in reasons(case, key) if found is not reason)

        return mock.patch.object(trust, "reasons_to_hold", fewer)

    return {
        **{str(reason): without(reason) for reason in Reason},
        "inheriting": mock.patch.object(trust, "_is_inherited", lambda *_: False),
        "revoking": mock.patch.object(trust, "review", lambda c: c.keys if c.gone else review(c)),
        "outages": mock.patch("broker.instances.outages.is_gap", lambda *_: False),
    }


def run(quick: bool) -> Iterator[Result]:
    count = 150 if quick else 10_000
    with ProcessPoolExecutor(2) as workers:
        halves = [range(0, count, 2), range(1, count, 2)]
        faults = list(filter(None, workers.map(first_fault, halves)))
    yield Result(f"{count:,} generated histories", "; ".join(faults) or "no fault", not faults)

    patches, unnoticed = broken_rules(), []
    for rule, patch in patches.items():
        with patch:
            unnoticed += [] if first_fault(range(1000)) else [rule]
    seen = f"unnoticed: {', '.join(unnoticed)}" if unnoticed else f"all {len(patches)} caught"
    yield Result("The same with each trust rule broken in turn", seen, not unnoticed)
