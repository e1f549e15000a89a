"""Turns a guest's raw attributes into a reading that is safe to store."""

import hashlib
from collections.abc import Mapping

import orjson

from broker import pem
from broker.config import Source
from broker.instances.facts import Reading
from broker.model import STATUS_ATTRIBUTE, Flag

MAX_VALUES = 1000
MAX_BYTES = 4 * 2**20
MAX_PATH = 257


def essentials(source: Source) -> list[str]:
    """What is still read from an oversized VM."""
    return [path for path in (source.key_attribute, STATUS_ATTRIBUTE) if path]


def of(source: Source, raw: Mapping[str, str], *, oversized: bool = False) -> Reading:
    needed = essentials(source)
    wanted = {
        path: value
        for path, value in raw.items()
        if path in needed or path.partition("/")[0] not in source.ignore_namespaces
    }
    values = {path: v for path, v in wanted.items() if path.isprintable() and len(path) <= MAX_PATH}
    size = sum(len(value.encode()) for value in values.values())
    oversized = oversized or len(values) > MAX_VALUES or size > MAX_BYTES
    flagged = {
        Flag.INVALID_NAME: len(values) < len(wanted),
        Flag.OVERSIZED: oversized,
        Flag.PRIVATE_KEY: any(map(pem.holds_private_key, values.values())),
    }
    flags = sorted(flag for flag, applies in flagged.items() if applies)
    if oversized:  # the others can't be kept up to date, so they are not kept at all
        values = {path: values[path] for path in needed if path in values}
    # With the key's place in the digest, a change to that setting makes every VM look new.
    content = orjson.dumps([source.key_attribute, flags, sorted(values.items())])
    return Reading(values, hashlib.sha256(content).hexdigest()[:32], frozenset(flags))
