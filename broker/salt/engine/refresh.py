"""Asks the broker to read a VM at once when its minion tries to sign in."""

import time
from collections import deque

from broker.salt.engine.client import Broker
from broker.salt.engine.common import Outage
from broker.salt.engine.threads import WorkQueue


class Refresher:
    """Anyone can try to sign in under any id, so a flood of invented ids must delay no real VM.

    The ids of VMs that the broker knows have a queue of their own. All others share ten a second.
    """

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.expected: dict[str, float] = {}  # each known VM's id, and when it was last queued
        self.known = WorkQueue(self.request, pause=0)
        self.unknown = WorkQueue(lambda ids: self.request(ids, pause=0.1), pause=0, size=10)

    def expect(self, minion_id: str) -> None:
        self.expected.setdefault(minion_id, 0)

    def add(self, minion_id: str) -> None:
        last = self.expected.get(minion_id)
        if last is None:
            self.unknown.add(minion_id)
        elif time.monotonic() > last + 0.5:
            self.expected[minion_id] = time.monotonic()
            self.known.add(minion_id)

    def request(self, minion_ids: deque[str], pause: float = 0) -> None:
        while minion_ids:
            minion_id = minion_ids.popleft()
            try:
                self.broker.call("POST", "refresh", {"minion_id": minion_id})
            except Outage:
                minion_ids.append(minion_id)  # last, so that it can hold up no other
                raise
            time.sleep(pause)
