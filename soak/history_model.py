"""A second, independent statement of the trust rules, which checks each event of a history."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Key:
    """Two texts can wrap one `identity`, and an invalid text has none."""

    text: str
    fingerprint: str
    identity: int | None


@dataclass(eq=False)
class Vm:
    project: str
    name: str
    instance_id: str
    labelled: bool
    trusted_account: bool
    created: float
    status: str = "RUNNING"
    exists: bool = True
    published: Key | None = None
    # Seconds since its creation in which the broker could poll.
    watched: float = 0
    # What the broker has been told, and has decided.
    known: bool = False
    known_gone: bool = False
    known_labelled: bool = False
    pinned: Key | None = None
    pinned_after: float = 0
    approved: Key | None = None
    refused: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Approval:
    vm: Vm
    key: Key
    revoked_by_operator: bool = False


class Model:
    def __init__(self, keys: list[Key]) -> None:
        self.keys = {key.fingerprint: key for key in keys}
        self.vms: list[Vm] = []
        self.approvals: list[Approval] = []
        self.banned: set[int | None] = set()
        self.window = 1800.0
        self.any_account = False

    def objections(self, vm: Vm, key: Key, *, by_operator: bool) -> list[str]:
        """The minion id is the VM's name alone, so VMs of two projects can want the same."""
        others = [past for past in self.approvals if past.vm is not vm]
        same_id = [past for past in self.approvals if past.vm.name == vm.name]
        absolute = {
            "invalid": key.identity is None,
            "banned": key.identity in self.banned,
            "deleted": vm.known_gone,
            "id in use": any(v is not vm and v.name == vm.name and v.approved for v in self.vms),
        }
        waivable = {
            "not the first key": key is not vm.pinned,
            "refused by an operator": key.fingerprint in vm.refused,
            "not selected": not vm.known_labelled,
            "untrusted account": not (vm.trusted_account or self.any_account),
            "late": vm.pinned_after > self.window,
            "another source's id": bool(same_id) and same_id[-1].vm.project != vm.project,
            "another VM's key": any(
                past.key.identity == key.identity
                and not (
                    past.vm.known_gone and past.vm.name == vm.name and not past.revoked_by_operator
                )
                for past in others
            ),
        }
        found = absolute if by_operator else absolute | waivable
        return [objection for objection, applies in found.items() if applies]

    def follow(self, event: dict) -> None:
        kind, data, actor = event["type"], event["data"], event["actor"]
        vm = next(vm for vm in self.vms if vm.instance_id == data["instance_id"])
        key = self.keys.get(data.get("fingerprint"))
        if kind == "instance.deleted":
            assert not vm.exists, f"{vm} was taken for gone"
            vm.known_gone = True
        elif kind == "key.approved":
            objections = self.objections(vm, key, by_operator=bool(actor))
            assert not objections, f"approved though {objections}: {vm}"
            assert vm.approved is None, f"a second approved key: {vm}"
            vm.approved = vm.pinned = key
            vm.refused.discard(key.fingerprint)
            self.approvals = [p for p in self.approvals if (p.vm, p.key) != (vm, key)]
            self.approvals.append(Approval(vm, key))
        elif kind == "key.revoked":
            assert actor or not vm.exists, f"revoked while the VM exists: {vm}"
            vm.approved = None if vm.approved is key else vm.approved
            for past in self.approvals:
                past.revoked_by_operator |= bool(actor) and past.vm is vm and past.key is key
        if kind in ("key.rejected", "key.revoked") and actor:
            vm.refused.add(key.fingerprint)

    def check_at_rest(self, approved: set[tuple[str, str]]) -> None:
        """`approved` holds the instance id and fingerprint of each key that the broker lists."""
        assert approved == {(v.instance_id, v.approved.fingerprint) for v in self.vms if v.approved}
        for vm in self.vms:
            assert not (vm.approved and vm.known_gone), f"a deleted VM's key stands: {vm}"
            assert not (vm.approved and vm.approved.identity in self.banned), f"banned: {vm}"
            if vm.pinned and not vm.approved:
                assert self.objections(vm, vm.pinned, by_operator=False), f"held for nothing: {vm}"
