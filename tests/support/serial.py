"""Serial port 4: a pseudo-terminal that feeds the emulator, and the guest script's lines."""

import base64
import hashlib
import os
import select
import threading
from contextlib import suppress

from broker.emulator import Control, ControlError

CHANGED = "\nbootstrap-changed\n"


def minion_key_line(vm, public_key):
    return _proof_line("minion-key", vm, base64.b64encode(public_key.strip().encode()).decode())


def host_keys_line(vm, keys):
    """`keys` maps each type, such as ssh-ed25519, to its bare base64."""
    listed = ",".join(f"{kind}:{key}" for kind, key in sorted(keys.items()))
    return _proof_line("host-keys", vm, listed or "-")


def _proof_line(kind, vm, value):
    text = f"bootstrap-proof:1 {kind} {vm.instance_id} {value}"
    return f"\n{text} {hashlib.sha256(text.encode()).hexdigest()[:8]}\n"


class SerialPort:
    """What is written to the device at `path` reaches port 4 of the emulated VM."""

    def __init__(self, vm):
        self._vm = vm
        self._cloud = Control(f"http://{vm.metadata_host.partition('/')[0]}")
        self._outside, self._inside = os.openpty()
        self.path = os.ttyname(self._inside)
        self._lock = threading.Lock()
        self._closing, self._close = os.pipe()
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._thread.start()

    def flush(self):
        """Returns once all that was written has reached the emulator."""
        with self._lock:
            while select.select([self._outside], [], [], 0)[0]:
                with suppress(ControlError):  # the VM has been deleted
                    self._cloud.write_serial(self._vm, os.read(self._outside, 65536))

    def close(self):
        os.close(self._close)
        self._thread.join()
        for descriptor in (self._outside, self._inside, self._closing):
            os.close(descriptor)
        self._cloud.close()

    def _forward(self):
        while self._closing not in select.select([self._outside, self._closing], [], [])[0]:
            self.flush()
