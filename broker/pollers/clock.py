"""The pollers' time."""

import time
from collections.abc import Mapping
from typing import Any

from broker.store.leases import ABANDONED_AT

_EPOCH_OFFSET = time.time() - time.monotonic()


def clock() -> float:
    """Seconds since the epoch. It never steps, or a minute's budget could be spent twice."""
    return time.monotonic() + _EPOCH_OFFSET


def stepped() -> int:
    """By how many seconds the system's clock has been set forward since this process started."""
    return round(time.time() - clock())


def moved(handover: Mapping[str, Any], seconds: int) -> dict[str, Any]:
    """A handover with its times moved. It is stored by the system's clock, which replicas share."""
    result = dict(handover)
    if seconds and "reads" in handover:
        minutes = round(seconds / 60) * 60
        result[ABANDONED_AT] = handover[ABANDONED_AT] + seconds
        result["reads"] = {ref: [t + seconds for t in ts] for ref, ts in handover["reads"].items()}
        result["recent"] = {
            region: [(t + seconds, n) for t, n in calls]
            for region, calls in handover["recent"].items()
        }
        result["spending"] = {
            region: {**spent, "by_minute": [(t + minutes, n) for t, n in spent["by_minute"]]}
            for region, spent in handover["spending"].items()
        }
    return result
