"""How much memory a broker's process has needed."""

import re
from pathlib import Path

MIB = 2**20


def peak_memory(broker):
    status = Path(f"/proc/{broker.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024
