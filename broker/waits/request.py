"""What a wait asks for."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from broker.config import Settings, labels_match
from broker.errors import Problem
from broker.instances.listing import InstanceFilter
from broker.model import instance_ref
from broker.runtime import queries
from broker.store.transaction import ChangedVm
from broker.waits import targets

MAX_SECONDS = 3600

_PATH = r"[^/\x00-\x1f]{1,256}/[^\x00-\x1f]{0,256}"
_CHOICES = f"{', '.join(targets.NAMED)}, NAMESPACE/KEY or NAMESPACE/"
_What = Annotated[str, queries.shaped(f"({'|'.join(targets.NAMED)}|{_PATH})", _CHOICES, "ready")]


class WaitRequest(queries.Request):
    what: _What = Field(alias="for", description=f"{_CHOICES}.")
    equals: str | None = None
    """The value that `NAMESPACE/KEY` must have."""
    project: queries.Project
    zone: queries.Name | None = None
    name: queries.Name | None = None
    """With `zone`, wait for this one VM."""
    instance_id: queries.InstanceId | None = None
    """Answer for this VM only, never for another of its name."""
    count: int | None = Field(None, ge=0, le=1_000_000)
    """Wait for at least this many VMs of a fleet."""
    label: tuple[queries.Label, ...] = Field((), max_length=64)
    """`key=value`. Repeatable."""
    group: queries.Name | None = None
    template: queries.Name | None = None
    timeout: float = Field(300, ge=0, le=MAX_SECONDS)
    """In seconds. 0 answers from what is known."""
    until: AwareDatetime | None = None
    """Ends the wait sooner."""
    max_failed: int | None = Field(None, ge=0, le=1_000_000)
    """End a fleet wait once more than this many members have failed."""
    gate: queries.Text | None = None
    """Any id. Once a fleet wait has succeeded with it, the same wait needs no `count` any more."""
    include: tuple[Literal["attributes", "facts"], ...] = Field((), max_length=2)
    """`facts` adds addresses, labels, group and template. Repeatable."""
    brief: bool = False
    """Give only each VM's `name` and `value`, which Terraform handles and stores faster."""

    @model_validator(mode="after")
    def _is_one_vm_or_a_fleet(self) -> Self:
        if self.count is None and not (self.zone and self.name):
            raise ValueError("give `zone` and `name` for one VM, or `count` for a fleet")
        if self.count is None and (self.label or self.group or self.template):
            raise ValueError(
                "`label`, `group` and `template` select a fleet; give `count`, not `name`"
            )
        if self.count is not None and (self.name or self.instance_id):
            raise ValueError("`count` is for a fleet, and `name` for one VM; give only one")
        if self.count is None and (self.max_failed is not None or self.gate):
            raise ValueError("`max_failed` and `gate` are for a fleet; give `count`, not `name`")
        if self.equals is not None and not self.what.partition("/")[2]:
            raise ValueError("`equals` needs for=NAMESPACE/KEY")
        if self.brief and self.include:
            raise ValueError("`brief` leaves out what `include` adds; give only one")
        return self

    @cached_property
    def target(self) -> targets.Target:
        return targets.NAMED.get(self.what) or targets.attribute(self.what, self.equals)

    @cached_property
    def selector(self) -> InstanceFilter:
        fields = self.model_dump(include={"project", "zone", "name", "label", "group", "template"})
        return InstanceFilter(**fields)

    @cached_property
    def handle(self) -> str:
        """What names the one VM. Empty for a fleet."""
        return self.instance_id or self.name or ""

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {key: value for key, _, value in (label.partition("=") for label in self.label)}

    def require_stored(self, settings: Settings) -> None:
        """Refuse a wait for what the settings keep the broker from ever seeing."""
        sources = [source for source in settings.sources if source.project == self.project]
        namespace = self.what.partition("/")[0]
        if self.target.needs_key and not any(source.key_attribute for source in sources):
            raise Problem(422, "never_stored", f"No source of {self.project} has a key_attribute.")
        if all(namespace in source.ignore_namespaces for source in sources) and "/" in self.what:
            detail = f"The setting ignore_namespaces keeps {namespace}/ from being stored."
            raise Problem(422, "never_stored", detail)

    def ref(self, instance_id: str) -> str:
        return instance_ref(self.project, self.zone or "", instance_id)

    def may_include(self, vm: ChangedVm) -> bool:
        """Spares most fleet waits a query when some VM changes. `selector` has the last word."""
        return (
            self.group in (None, vm.group)
            and self.template in (None, vm.template)
            and labels_match(self._labels, vm.labels)
        )
