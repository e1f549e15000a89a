"""A second statement of the rules for SSH host keys, which checks each read in a history."""

from dataclasses import dataclass, field
from random import Random

from tests.support.broker import STATUS
from tests.support.ssh import ED25519, HOST_KEY, new_host_key

PINNED_WITHIN_SECONDS = 300


@dataclass
class Guest:
    """What a VM really publishes. Keys are bare base64."""

    published: str | None = None
    # The last that root wrote to the serial port.
    vouched: str | None = None
    ready: bool = False

    @property
    def attributes(self) -> dict[str, str]:
        status = {STATUS: "ready"} if self.ready else {}
        return status | ({HOST_KEY: self.published} if self.published else {})

    def change(self, chance: Random) -> None:
        self.ready |= chance.random() < 0.2
        if chance.random() < 0.5:
            self.published = chance.choice([None, new_host_key(), new_host_key()])
            if self.published and chance.random() < 0.5:
                self.vouched = self.published


@dataclass
class Host:
    """What the broker has read of one VM, and what it must serve for it."""

    ever_published: set[str | None] = field(default_factory=set)
    published: str | None = None
    vouched: str | None = None
    must_be_pinned: bool = False
    pinned: str | None = None

    def read(self, guest: Guest, age_seconds: float) -> None:
        self.ever_published.add(guest.published)
        self.published, self.vouched = guest.published, guest.vouched or self.vouched
        settled = guest.ready or age_seconds >= PINNED_WITHIN_SECONDS
        self.must_be_pinned |= bool(guest.published and settled)

    def check(self, shown: dict, *, demands_proof: bool) -> None:
        served = shown["host_keys"].get(ED25519, "").partition(" ")[2] or None
        if demands_proof:
            assert served == self.vouched, f"not the host key that root vouched for: {self}"
        elif shown["pinned_at"] is None:
            assert not (self.must_be_pinned or self.pinned), f"host keys left unpinned: {self}"
            assert served == self.published, f"not the published host key: {self}"
        else:
            self.pinned = self.pinned or served
            assert served == self.pinned, f"a pinned host key changed unattended: {self}"
            assert served in self.ever_published, f"another VM's host key: {self}"
            differs = self.published not in (None, self.pinned)
            assert differs == (shown["state"] == "changed"), f"a change is misreported: {self}"
