"""Plays random histories of a small fleet through the broker's writes, checked by a model."""

import copy
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from unittest import mock

import orjson
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import PublicFormat
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from broker import config, pem
from broker.auth.tokens import OWNER
from broker.errors import Problem
from broker.instances import listing, observations, source_health
from broker.instances.facts import Facts, Proof
from broker.instances.observations import Observation
from broker.keys import actions, pauses, renames, trust
from broker.keys.case import Case
from broker.keys.decisions import Decisions
from broker.keys.reasons import WAIVED_BY_DEFAULT, Reason
from broker.model import Action, KeyState, instance_ref
from broker.pollers import readings
from broker.ssh import hosts, pins
from broker.ssh import rules as ssh_rules
from broker.store import source_names, tables
from broker.store.database import Database
from broker.store.transaction import Transaction
from soak.history_model import LISTED, UNLISTED, Key, Model, Source, Vm
from soak.host_key_model import Host
from soak.result import Result
from tests.support.broker import KEY, ZONE, new_key, pem_of
from tests.support.ssh import ED25519

PROJECTS = ("prod", "test")
STEPS = 16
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
        places = [("prod", "a"), ("prod", "b"), ("test", "a")]
        self.model = Model(_keys(), [Source(*place, "-".join(place)) for place in places])
        self.tx, self.random, self.followed = tx, random.Random(seed), 0
        self.backup = None
        # Apart, so that what happens to host keys doesn't change a seed's other steps.
        self.ssh_random = random.Random(-seed)
        self.tx.now = datetime.fromtimestamp(START, UTC)

    def play(self) -> None:
        self.restart()
        self.advance(0, polling=True)
        self.create()
        for _ in range(STEPS):
            self.step()

    def step(self) -> None:
        steps = {self.create: 5, self.publish: 4, self.recreate: 4, self.operate: 4}
        steps |= {self.relabel: 2, self.change_sources: 4, self.back_up_or_restore: 2}
        rare = [self.delete, self.stop, self.change_account, self.idle, self.outage]
        steps |= dict.fromkeys(
            [*rare, self.pause_or_resume, self.step_the_clock, self.hand_over], 1
        )
        self.random.choices(list(steps), list(steps.values()))[0]()
        self.check()

    # What happens to VMs

    def create(self, like: Vm | None = None, *, observe: bool = True) -> None:
        project, name = self.random.choice(PROJECTS), self.random.choice("ab")
        project, name = (like.project, like.name) if like else (project, name)
        if any(v.exists and (v.project, v.name) == (project, name) for v in self.model.vms):
            return
        env = self.random.choice([s.env for s in self.model.sources if s.project == project])
        account = LISTED if self.random.random() < 0.8 else UNLISTED
        vm = Vm(project, name, str(len(self.model.vms) + 1), env, account, self.tx.now.timestamp())
        kept_disk = like and self.random.random() < 0.5
        vm.published = like.published if kept_disk else self.random.choice([None, *_keys()])
        vm.demands_proof = self.random.random() < 0.3
        vm.vouched = vm.published if self.random.random() < 0.7 else None
        self.model.vms.append(vm)
        self.model.record(vm)
        if observe:
            self.observe(vm)

    def recreate(self) -> None:
        for vm in self.some_vm():
            vm.exists = False
            for step in self.random.sample([self.create, self.observe], 2):  # in either order
                step(vm)

    def publish(self) -> None:
        """Root writes to the serial port too. Any other process can only write the attribute."""
        key = self.random.choice([None, *_keys()])
        by_root = key and self.random.random() < 0.6
        self.change_a_vm(published=key, **({"vouched": key} if by_root else {}))

    def delete(self) -> None:
        self.change_a_vm(exists=False)

    def stop(self) -> None:
        self.change_a_vm(status=self.random.choice(["RUNNING", "TERMINATED"]))

    def relabel(self) -> None:
        self.change_a_vm(env=self.random.choice([None, "a", "b"]))

    def change_account(self) -> None:
        self.change_a_vm(account=self.random.choice([LISTED, UNLISTED, UNLISTED]))

    def change_a_vm(self, **changes: object) -> None:
        for vm in self.some_vm():
            vars(vm).update(changes)
            self.observe(vm)

    # What happens to the broker

    def idle(self) -> None:
        self.create(observe=False)  # and it may publish only afterwards
        self.advance(self.random.choice([700, 2000]), polling=True)
        self.catch_up()

    def outage(self) -> None:
        self.create(observe=False)
        self.advance(5000, polling=False)
        self.catch_up()

    def step_the_clock(self) -> None:
        self.tx.now += timedelta(hours=self.random.choice([-24, -1, 1]))
        self.advance(0, polling=True)
        self.lose_count_of_ages()

    def change_sources(self) -> None:
        source = self.random.choice(self.model.sources)
        change = self.random.choice(["rename", "remove", "accounts", "accounts", "window"])
        if change == "rename" or not source.configured:
            source.name, source.configured = source.name + "x", True
            self.model.by_any_name[source.name] = source
        elif change == "remove":
            source.configured = False
        elif change == "accounts":
            source.accounts = self.random.choice([(), (LISTED,), (UNLISTED,), ("*",)])
        else:
            source.window = self.random.choice([600, 9000])
        self.restart()
        self.catch_up()

    def hand_over(self) -> None:
        """Remove a VM's source, and label the VM for another."""
        for vm in self.some_vm():
            if source := self.model.selecting(vm.project, vm.env):
                source.configured = False
                self.restart()
            vm.env = "b" if vm.env == "a" else "a"
            vm.account = self.random.choice([vm.account, UNLISTED])
            self.observe(vm)

    def back_up_or_restore(self) -> None:
        self.tx.session.flush()
        if self.backup is None:
            self.tx.session.connection().exec_driver_sql("SAVEPOINT backup")
            self.backup = copy.deepcopy(self.model.memory)
            return
        self.tx.session.connection().exec_driver_sql("ROLLBACK TO backup")
        self.model.memory, self.backup = self.backup, None
        self.restart()
        self.lose_count_of_ages()
        self.catch_up()

    def restart(self) -> None:
        sources = tuple(
            config.Source(
                project=source.project,
                name=source.name,
                labels={"env": source.env},
                minion_id="{name}",
                service_accounts=source.accounts,
                approve_within_seconds=source.window,
            )
            for source in self.model.sources
            if source.configured
        )
        if [s.name for s in sources] != [s.name for s in self.tx.settings.sources]:
            self.lose_count_of_ages()
        self.tx.settings = self.tx.settings.model_copy(update={"sources": sources})
        self.tx.session.flush()
        self.tx.session.expunge_all()
        source_names.record(self.tx)
        for project in PROJECTS:
            source_health.open_project(self.tx, project)
            renames.apply(self.tx, project)
        observations.record(self.tx, [Observation(ref_of(vm)) for vm in self.model.vms])
        self.check()
        self.advance(0, polling=True)

    # What operators do

    def operate(self) -> None:
        batch = self.some_keys(self.random.choice([1, 1, 2]))
        for action in self.random.choices([Action.APPROVE, *Action], k=self.random.randint(1, 3)):
            result = actions.carry_out_at_once(self.tx, OWNER, action, batch)
            for key in result["keys"]:
                if action is Action.APPROVE and key["done"] and key["was"] != KeyState.APPROVED:
                    latest = self.model.memory.records[key["instance_id"]].latest
                    is_latest = latest == self.model.keys[key["fingerprint"]]
                    # An unproven key can be newer than the latest that counts.
                    knowingly = Reason.SUPERSEDED in batch.waive or "unproven" in key["overruled"]
                    assert is_latest or knowingly, f"an old key: {key}"
            self.note_bans(action, result)
            self.check()

    def some_keys(self, count: int) -> actions.Batch:
        keys = []
        for vm in self.random.choices(self.model.vms, k=count):
            record = self.model.record(vm)
            key = self.random.choice([vm.published, record.pinned]) or _keys()[0]
            place = {"project": vm.project, "zone": ZONE, "instance_id": vm.instance_id}
            keys.append(actions.KeyAddress(**place, fingerprint=key.fingerprint))
        waive = self.random.choice([WAIVED_BY_DEFAULT, frozenset(Reason)])
        return actions.Batch(keys=keys, waive=waive)

    def note_bans(self, action: Action, result: actions.Result) -> None:
        done = {
            self.model.keys[key["fingerprint"]].identity for key in result["keys"] if key["done"]
        }
        if action is Action.BAN:
            self.model.memory.banned |= done
        elif action is Action.UNBAN:
            self.model.memory.banned -= done

    def pause_or_resume(self) -> None:
        source = self.random.choice(self.model.sources)
        if source.configured:
            self.model.memory.paused ^= {(source.project, source.env)}
            paused = (source.project, source.env) in self.model.memory.paused
            pauses.store(self.tx, OWNER, source.name, paused, None)
            decisions = Decisions()
            decisions.begin(self.tx)
            decisions.review_affected(pauses.waiting_vms(self.tx, source.name))

    # Telling the broker, and checking what it does

    def some_vm(self) -> Iterable[Vm]:
        existing = [vm for vm in self.model.vms if vm.exists]
        return self.random.sample(existing, min(1, len(existing)))

    def advance(self, seconds: float, *, polling: bool) -> None:
        self.tx.now += timedelta(seconds=seconds)
        for record in self.model.memory.records.values():
            if polling and record.watched is not None:
                record.watched += seconds
        for project in PROJECTS:
            source_health.record_listing(self.tx, project, seconds if polling else 0, [])

    def lose_count_of_ages(self) -> None:
        for vm in self.model.vms:
            self.model.record(vm).watched = None

    def catch_up(self) -> None:
        for vm in self.model.vms:
            if not self.model.record(vm).gone:
                self.observe(vm)

    def observe(self, vm: Vm) -> None:
        seen, record = Observation(ref_of(vm), gone=True), self.model.record(vm)
        if vm.exists:
            vm.ssh.change(self.ssh_random)
            raw = vm.ssh.attributes | ({KEY: vm.published.text} if vm.published else {})
            reading = readings.of(config.Source(project="any", labels={"env": "*"}), raw)
            counted = vm.vouched if vm.demands_proof else vm.published
            if vm.demands_proof:
                host_keys = vm.ssh.vouched and {ED25519: vm.ssh.vouched}
                reading = replace(reading, proof=Proof(counted and counted.text, host_keys))
            seen = Observation(ref_of(vm), _facts(vm), read_at=self.tx.now, reading=reading)
            if (
                counted
                and counted.identity is not None
                and self.model.selecting(vm.project, vm.env)
            ):
                record.latest = counted
                record.proven |= {counted} if vm.demands_proof else set()
                if record.pinned is None:
                    record.pinned, record.pinned_after = counted, record.watched
        observations.record(self.tx, [seen])
        self.check()
        if not vm.exists:
            with suppress(Problem):
                listing.find(self.tx, OWNER, address_of(vm))
                raise AssertionError(f"a deleted VM is shown as if it lived: {vm}")
        elif self.model.selecting(vm.project, vm.env):
            record.host.read(vm.ssh, self.tx.now.timestamp() - vm.created)
            self.check_host_keys(vm, record.host)

    def check_host_keys(self, vm: Vm, host: Host) -> None:
        """An operator accepts some of the changes."""
        shown = hosts.get(self.tx, OWNER, address_of(vm))
        host.check(shown, demands_proof=vm.demands_proof)
        if shown["changed"] and self.ssh_random.random() < 0.3:
            named = pins.Acceptance(fingerprints=list(shown["changed"]["fingerprints"].values()))
            shown, host.pinned = pins.accept(self.tx, OWNER, address_of(vm), named), host.published
            host.check(shown, demands_proof=vm.demands_proof)

    def check(self) -> None:
        events = self.tx._events[self.followed :]
        self.followed += len(events)
        for event in events:
            self.model.follow(orjson.loads(event["body"]))
        key = tables.Key
        query = select(key.ref, key.fingerprint, key.source).filter_by(state=KeyState.APPROVED)
        rows = self.tx.session.execute(query)
        self.model.check_at_rest({(ref.split("/")[2], *rest) for ref, *rest in rows})


def ref_of(vm: Vm) -> str:
    return instance_ref(vm.project, ZONE, vm.instance_id)


def address_of(vm: Vm) -> listing.Address:
    return listing.Address(vm.project, ZONE, vm.instance_id)


def _facts(vm: Vm) -> Facts:
    created = datetime.fromtimestamp(vm.created, UTC)
    facts = dict.fromkeys(field.name for field in fields(Facts))
    facts |= {"project": vm.project, "zone": ZONE, "instance_id": vm.instance_id, "name": vm.name}
    facts |= {"status": vm.status, "created_at": created, "started_at": created}
    facts |= {"labels": {"env": vm.env} if vm.env else {}, "service_account": vm.account}
    facts["metadata_demands_proof"] = vm.demands_proof
    return Facts(**facts | {"etag": "", "disks": [], "attributes_enabled": True})


class _Discard(Exception):
    pass


def first_fault(seeds: Iterable[int], kind: type[History] = History) -> str | None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Database(config.Settings(database=f"sqlite:///{folder}/broker.db")) as database,
    ):
        for seed in seeds:
            try:
                with suppress(_Discard), database.write() as tx:
                    kind(tx, seed).play()
                    raise _Discard
            except AssertionError as fault:
                return f"seed {seed}: {fault!r:.400}"
            except IntegrityError as fault:  # the database's constraints are a check too
                return f"seed {seed}: {fault.orig}"
    return None


def broken_rules() -> dict[str, object]:
    """For each rule, a patch that breaks it."""
    reasons, review, by_attributes = trust.reasons_to_hold, trust.review, ssh_rules._by_attributes

    def without(reason: Reason) -> object:
        def fewer(case, key):
            return tuple(found for found in reasons(case, key) if found is not reason)

        return mock.patch.object(trust, "reasons_to_hold", fewer)

    def rule(name: str, broken: Callable) -> object:
        return mock.patch.object(trust, name, broken)

    def forgetting_the_pin(_, seen):
        return by_attributes(ssh_rules.State(), seen)

    def by_name_alone(case, key):
        return key.source == case.source_name

    def by_project_alone(case, key):
        return key.project == case.project

    return {
        **{str(reason): without(reason) for reason in Reason},
        "rotating after a rejection": rule("_was_turned_away", lambda _: False),
        "inheriting": rule("_is_inherited", lambda *_: False),
        "revoking": rule("review", lambda case: case if case.gone else review(case)),
        "outages": mock.patch("broker.instances.outages.is_gap", lambda *_: False),
        "any move": rule("_following_its_vm", lambda case, k: replace(k, source=case.source_name)),
        "no move": rule("_following_its_vm", lambda _, key: key),
        "a renamed source is another": rule("_has_source", by_name_alone),
        "a project is one source": rule("_has_source", by_project_alone),
        "flags": rule("review", lambda case: replace(review(case), flag=None)),
        "trusting the clock": rule("_next_moment", lambda case: case.now),
        "facts at a rotation": mock.patch.object(Case, "approved_facts", None),
        "proof of host keys": mock.patch.object(ssh_rules, "_by_proof", ssh_rules._by_attributes),
        "pinning host keys": mock.patch.object(ssh_rules, "PIN_AFTER", timedelta(days=9)),
        "keeping a pin": mock.patch.object(ssh_rules, "_by_attributes", forgetting_the_pin),
        "deleted VMs": mock.patch.object(listing, "find", partial(listing.find, or_gone=True)),
    }


def played(kind: type[History], count: int) -> str:
    """The faults in so many histories, or ""."""
    with ProcessPoolExecutor(2) as workers:
        halves = [range(0, count, 2), range(1, count, 2)]
        return "; ".join(filter(None, workers.map(first_fault, halves, [kind, kind])))


def with_each_fault(trial: str, kind: type[History], patches: dict[str, object]) -> Result:
    unnoticed = []
    for name, patch in patches.items():
        with patch:
            unnoticed += [] if first_fault(range(1000), kind) else [name]
    seen = f"unnoticed: {', '.join(unnoticed)}" if unnoticed else f"all {len(patches)} caught"
    return Result(trial, seen, not unnoticed)


def run(quick: bool) -> Iterator[Result]:
    count = 60 if quick else 10_000
    faults = played(History, count)
    yield Result(f"{count:,} generated histories", faults or "no fault", not faults)
    yield with_each_fault("The same with each trust rule broken in turn", History, broken_rules())
