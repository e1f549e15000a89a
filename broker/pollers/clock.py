"""The pollers' time."""

import time
from datetime import UTC, datetime, timedelta

_EPOCH_OFFSET = time.time() - time.monotonic()


def clock() -> float:
    """Seconds since the epoch. It never steps, or a minute's budget could be spent twice."""
    return time.monotonic() + _EPOCH_OFFSET


def stepped() -> int:
    """By how many seconds the system's clock has been set forward since this process started."""
    return round(time.time() - clock())


def dated(moment: float) -> datetime:
    """The date and time of a reading of `clock`, by the system's clock as it is now."""
    return datetime.now(UTC) - timedelta(seconds=clock() - moment)
