"""What a guest has written to one of its serial ports."""

import time
from collections import deque

KEPT_BYTES = 1024 * 1024


class SerialPort:
    """Keeps the last megabyte. A position counts from the first byte that was ever written."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._end = 0
        self._on_the_way: deque[tuple[float, bytes]] = deque()

    def write(self, data: bytes, delay: float) -> None:
        self._on_the_way.append((time.monotonic() + delay, data))
        self._take_arrivals()

    def read(self, start: int) -> tuple[bytes, int, int]:
        """The output from `start` on, and its two ends. A negative start counts from the end."""
        self._take_arrivals()
        oldest = self._end - len(self._kept)
        start = min(max(start if start >= 0 else self._end + start, oldest), self._end)
        return bytes(self._kept[start - oldest :]), start, self._end

    def _take_arrivals(self) -> None:
        while self._on_the_way and self._on_the_way[0][0] <= time.monotonic():
            _, data = self._on_the_way.popleft()
            self._kept += data
            self._end += len(data)
        del self._kept[:-KEPT_BYTES]
