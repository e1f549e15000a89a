"""A second, independent statement of the trust rules, which checks each event of a history."""

from dataclasses import dataclass, field

from soak.host_key_model import Guest, Host

LISTED, UNLISTED = "minion@example.com", "other@example.com"


@dataclass(frozen=True)
class Key:
    """Two texts can wrap one `identity`, and an invalid text has none."""

    text: str = field(repr=False)
    fingerprint: str = field(repr=False)
    identity: int | None


@dataclass(eq=False)
class Source:
    """It selects the label `env`, and stays the same source whatever it is called."""

    project: str
    env: str
    name: str
    configured: bool = True
    accounts: tuple[str, ...] = (LISTED,)
    window: float = 1800

    def allows(self, account: str) -> bool:
        return self.configured and bool({"*", account} & set(self.accounts))


@dataclass(eq=False)
class Vm:
    """A VM as it really is."""

    project: str
    name: str
    instance_id: str
    env: str | None
    account: str
    created: float
    status: str = "RUNNING"
    exists: bool = True
    published: Key | None = None
    demands_proof: bool = False
    # The last key that root wrote to the serial port.
    vouched: Key | None = None
    ssh: Guest = field(default_factory=Guest)


@dataclass(eq=False)
class Record:
    """What the broker has been told about a VM, and has decided."""

    instance_id: str
    name: str
    # Seconds since its creation in which the broker could poll. None if that can't be told.
    watched: float | None = 0
    # The data of its last instance event.
    described: dict = field(default_factory=dict)
    gone: bool = False
    latest: Key | None = None
    pinned: Key | None = None
    pinned_after: float | None = 0
    approved: Approval | None = None
    refused: set[str] = field(default_factory=set)
    demands_proof: bool = False
    proven: set[Key] = field(default_factory=set)
    # An operator has rejected one of its keys, and has approved none since.
    turned_away: bool = False
    # The labels and the service account that masters are to serve as its pillar.
    facts: tuple[dict, str] | None = None
    host: Host = field(default_factory=Host, repr=False)


@dataclass(eq=False)
class Approval:
    vm: Record = field(repr=False)
    key: Key
    at: str
    source: str
    # The service account that an operator saw, if one approved it.
    vouched_for: str | None
    withdrawn: bool = False


@dataclass
class Memory:
    """All that a restore takes back to an earlier time."""

    records: dict[str, Record] = field(default_factory=dict)
    approvals: list[Approval] = field(default_factory=list)
    banned: set[int | None] = field(default_factory=set)
    paused: set[tuple[str, str]] = field(default_factory=set)


class Model:
    def __init__(self, keys: list[Key], sources: list[Source]) -> None:
        self.keys = {key.fingerprint: key for key in keys}
        self.sources = sources
        self.by_any_name = {source.name: source for source in sources}
        self.vms: list[Vm] = []
        self.memory = Memory()

    def record(self, vm: Vm) -> Record:
        return self.memory.records.setdefault(
            vm.instance_id, Record(vm.instance_id, vm.name, demands_proof=vm.demands_proof)
        )

    def selecting(self, project: str, env: str | None) -> Source | None:
        matches = (s for s in self.sources if s.configured and (s.project, s.env) == (project, env))
        return next(matches, None)

    def against_entering(self, vm: Record, source: Source) -> dict[str, bool]:
        return {
            "unlisted account": not source.allows(vm.described["service_account"]),
            "late": (vm.pinned_after or 0) > source.window,
            "paused": (source.project, source.env) in self.memory.paused,
        }

    def objections(self, vm: Record, key: Key, *, by_operator: bool) -> list[str]:
        """The minion id is the VM's name alone, so VMs of two sources can want the same."""
        memory, source = self.memory, self.by_any_name[vm.described["source"]]
        others = [past for past in memory.approvals if past.vm is not vm]
        same_id = [past for past in memory.approvals if past.vm.name == vm.name]
        absolute = {
            "invalid": key.identity is None,
            "banned": key.identity in memory.banned,
            "deleted": vm.gone,
            "id in use": any(past.vm.name == vm.name and past.vm.approved for past in others),
        }
        by_root = key in vm.proven and not vm.turned_away
        waivable = {
            **self.against_entering(vm, source),
            **({"late": False} if by_root and key != vm.pinned else {}),
            "root never vouched for it": vm.demands_proof and key not in vm.proven,
            "not the first key": key != vm.pinned and not by_root,
            "not the last key": key != vm.latest,
            "refused by an operator": key.fingerprint in vm.refused,
            "not selected": not self.selecting(source.project, vm.described["labels"].get("env")),
            "another source's id": bool(same_id)
            and self.by_any_name[same_id[-1].source] is not source,
            "another VM's key": any(
                past.key.identity == key.identity
                and not (past.vm.gone and past.vm.name == vm.name and not past.withdrawn)
                for past in others
            ),
        }
        return _that_apply(absolute if by_operator else absolute | waivable)

    def follow(self, event: dict) -> None:
        kind, data, actor = event["type"], event["data"], event["actor"]
        if "instance_id" not in data:
            return
        real = next(vm for vm in self.vms if vm.instance_id == data["instance_id"])
        vm, key = self.record(real), self.keys.get(data.get("fingerprint"))
        if kind == "instance.deleted":
            assert not real.exists, f"{vm} was taken for gone"
            vm.gone = True
        elif kind.startswith("instance."):
            vm.described = data
        elif kind == "key.approved" and vm.approved and vm.approved.at == data["decided_at"]:
            old, new = self.by_any_name[vm.approved.source], self.by_any_name[data["source"]]
            against = [] if old is new else _that_apply(self.against_entering(vm, new))
            assert not against, f"moved to {new} though {against}: {vm}"
            vm.approved.source = data["source"]
        elif kind == "key.approved":
            self._approve(vm, key, data, actor)
        elif kind == "key.revoked":
            rotated = data["revoked_because"] == "replaced" and vm.latest in vm.proven - {key}
            assert actor or rotated or not real.exists, f"revoked while the VM exists: {vm}"
            for past in self.memory.approvals:
                if past.vm is vm and past.key == key:
                    assert data["decided_at"] > past.at, f"revoked before its approval: {vm}"
                    past.withdrawn |= bool(actor) or rotated
                    vm.approved = None if vm.approved is past else vm.approved
            if rotated:
                vm.refused.add(key.fingerprint)
        if kind == "key.approved":
            self._check_facts(vm, data["facts"], actor)
        if kind in ("key.rejected", "key.revoked") and actor:
            vm.refused.add(key.fingerprint)
            vm.turned_away |= data["revoked_because"] != "replaced"
        elif kind == "key.approved" and actor:
            vm.turned_away = False

    def _approve(self, vm: Record, key: Key, data: dict, actor: str | None) -> None:
        objections = self.objections(vm, key, by_operator=bool(actor))
        assert not objections, f"approved though {objections}: {vm}"
        assert vm.approved is None or vm.approved.key == key, f"a second approved key: {vm}"
        earlier = [past.at for past in self.memory.approvals if past.vm.name == vm.name]
        assert max(earlier, default="") < data["decided_at"], f"masters would ignore it: {vm}"
        vouched_for = vm.described["service_account"] if actor else None
        vm.approved = Approval(vm, key, data["decided_at"], data["source"], vouched_for)
        if key != vm.pinned:
            vm.pinned, vm.pinned_after = key, None
        vm.refused.discard(key.fingerprint)
        kept = [past for past in self.memory.approvals if (past.vm, past.key) != (vm, key)]
        self.memory.approvals = [*kept, vm.approved]

    def _check_facts(self, vm: Record, facts: dict, actor: str | None) -> None:
        if actor or vm.facts is None:
            vm.facts = vm.described["labels"], vm.described["service_account"]
        assert (facts["labels"], facts["service_account"]) == vm.facts, f"other facts: {vm}"

    def check_at_rest(self, approved: set[tuple[str, str, str]]) -> None:
        """`approved` holds the instance id, fingerprint and source of each key in force."""
        records = self.memory.records.values()
        in_force = [vm.approved for vm in records if vm.approved]
        assert approved == {(a.vm.instance_id, a.key.fingerprint, a.source) for a in in_force}
        for approval in in_force:
            self._check_in_force(approval.vm, approval)
        for vm in records:
            if vm.pinned and vm.pinned_after is not None and not vm.approved:
                assert self.objections(vm, vm.pinned, by_operator=False), f"held for nothing: {vm}"

    def _check_in_force(self, vm: Record, approval: Approval) -> None:
        assert not vm.gone, f"a deleted VM's key stands: {vm}"
        assert approval.key.identity not in self.memory.banned, f"banned: {vm}"
        source, account = self.by_any_name[approval.source], vm.described["service_account"]
        if source.allows(account):
            assert approval.source == source.name, f"left behind by a renaming: {vm}"
        elif source.configured and approval.vouched_for != account:
            flagged = {"unlisted_account", "not_admitted"} & set(vm.described["flags"])
            assert flagged, f"its source would refuse it, and nobody is told: {vm}"


def _that_apply(objections: dict[str, bool]) -> list[str]:
    return [objection for objection, applies in objections.items() if applies]
