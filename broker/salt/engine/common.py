"""What all parts of the engine share."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

# Raise it with each change that masters need: `broker salt masters` then says to install again.
VERSION = 2

Json = dict[str, Any]
SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")  # Salt itself allows globs


class Problem(Exception):
    """An error whose message names the cause and the fix."""


class Outage(Problem):
    """The broker can't answer now. That passes by itself, so it is not reported as a problem."""


def read_text(path: Path) -> str:
    """A file's text without a byte-order mark, carriage returns or stray blanks."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return "\n".join(filter(None, map(str.strip, lines)))


def fingerprint(key: str) -> str:
    """Salt's: a hash of the lines between BEGIN and END."""
    lines = [line + "\n" for line in key.strip().splitlines() if line.strip()]
    return hashlib.sha256("".join(lines[1:-1]).encode(errors="replace")).digest().hex(":")
