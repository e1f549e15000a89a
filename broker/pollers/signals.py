"""Watches the serial ports of VMs that are waited for, to learn at once when to read them.

Google limits how often a VM's attributes are read, but not its port. A signal proves nothing, and
a VM that never gives one is still read at its usual pace.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from broker.instances.tracking import Tracked
from broker.model import RUNNING
from broker.pollers import serial_port
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError, NoSuchInstance

LOOKS_A_MINUTE = 60
# More would share the budget so thinly that their usual reads came first.
MAX_WATCHED = 10


@dataclass(eq=False)
class _Watch:
    vm: Tracked
    # Stands for the last signal that was seen. None until the port has been read.
    signal: str | None = None


@dataclass
class Signals:
    calls: Calls
    minute: float
    on_signal: Callable[[Tracked], None]
    _watches: dict[str, _Watch] = field(default_factory=dict)

    def plan(self, vm: Tracked, *, awaited: bool) -> None:
        # Only a VM that demands proof is sure to have the port, and we the permission to read it.
        if not (awaited and vm.proof_demanded and vm.selected and vm.status == RUNNING):
            if self._watches.pop(vm.ref, None):
                self.calls.queue(vm.zone).cancel(("signal", vm.ref))
        elif vm.ref not in self._watches and len(self._watches) < MAX_WATCHED:
            self._watches[vm.ref] = watch = _Watch(vm)
            self._schedule(watch, self.minute / LOOKS_A_MINUTE)

    def start_from(self, vm: Tracked, text: str) -> None:
        """The port was read along with the attributes, so its signals so far need no other read."""
        if (watch := self._watches.get(vm.ref)) and watch.signal is None:
            watch.signal = serial_port.last_signal(text)

    def _schedule(self, watch: _Watch, pause: float) -> None:
        vm, call = watch.vm, partial(self._look, watch)
        queue = self.calls.queue(vm.zone)
        queue.schedule(("signal", vm.ref), vm.zone, Priority.SIGNAL, clock() + pause, call)

    async def _look(self, watch: _Watch, _: Priority) -> None:
        try:
            signal = serial_port.last_signal(await self.calls.read_port(watch.vm))
            pause = self.minute / LOOKS_A_MINUTE
        except ComputeError, NoSuchInstance:  # the usual reads report it
            signal, pause = "", self.minute / 6
        if self._watches.get(watch.vm.ref) is watch:
            self._schedule(watch, pause)
            if signal and signal != watch.signal:
                watch.signal = signal
                self.on_signal(watch.vm)
