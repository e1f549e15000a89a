"""Reads what root has vouched for from the end of serial port 4. None of its other text is kept.

Any process on a VM can write its attributes, but only root and the group dialout can write to its
serial ports. docs/guest-script.md has the format of the lines.
"""

import base64
import hashlib
import re
from contextlib import suppress

from broker import pem
from broker.config import Source
from broker.instances.facts import Proof, Reading

PORT = 4
# A boot writes under 4 KiB.
TAIL_BYTES = 32 * 2**10

_LINE = re.compile(
    r"(bootstrap-proof:1 (minion-key|host-keys) ([0-9]{1,20}) ([!-~]+)) ([0-9a-f]{8})"
)


def parse(text: str, instance_id: str, source: Source, published: Reading) -> Proof:
    last, of_another_vm = {}, False
    for line in filter(None, map(_LINE.fullmatch, re.split(r"[\r\n]+", text))):
        checked, kind, whose, value, check = line.groups()
        if hashlib.sha256(checked.encode()).hexdigest().startswith(check):  # else it was garbled
            if whose == instance_id:
                last[kind] = value
            of_another_vm |= whose != instance_id
    key = host_keys = None
    with suppress(KeyError, ValueError):
        key = base64.b64decode(last["minion-key"], validate=True).decode()
    if "host-keys" in last:
        pairs = (entry.partition(":") for entry in last["host-keys"].split(","))
        host_keys = {kind: value for kind, _, value in pairs if value}

    if last:
        fault = _unproven(key, host_keys, source, published)
    elif of_another_vm:
        fault = "Serial port 4 has only lines for another instance id."
    elif text.strip():
        fault = "The end of serial port 4 has only other output. Something else writes to it."
    else:
        fault = "Root has written nothing to serial port 4."
    return Proof(key, host_keys, fault)


def last_signal(text: str) -> str:
    """A value that differs after each new `bootstrap-changed`. Empty if there is none."""
    before, signal, _ = text.rpartition("bootstrap-changed")
    return signal and hashlib.sha256(before.encode()).hexdigest()


def _unproven(
    key: str | None, host_keys: dict[str, str] | None, source: Source, published: Reading
) -> str | None:
    """A line can reach Compute later than its attribute, so each of these is read again."""
    attribute = published.values.get(source.key_attribute)
    if attribute is not None and key is None:
        return "Serial port 4 has no line for a minion key."
    if attribute is not None and key and pem.parse(attribute) != pem.parse(key):
        return "Root vouched for another key, so something else may have published this one."
    for kind, value in (host_keys or {}).items():
        if published.values.get(f"hostkeys/{kind}", value).strip() != value:
            return "Root vouched for other SSH host keys than those in its attributes."
    return None
