"""Outsiders that note what a broker tells them under faults, and the audit of it afterwards."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx
from standardwebhooks import Webhook, WebhookVerificationError

from broker.events.types import FOR_ADMINS
from soak.churn import ZONES, Churn
from tests.support.broker import KEY, Broker

ALLOW_LOOPBACK = {"allow_networks": ["127.0.0.0/8"]}

Event = dict[str, Any]


def within(seconds: float, check: Callable[[], object]) -> bool:
    deadline = time.monotonic() + seconds
    while not check():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


class Follower:
    """Reads the feed from each broker in turn, as a master behind a load balancer would."""

    def __init__(self, brokers: Sequence[Broker]) -> None:
        self._brokers = brokers
        self.events: list[Event] = []
        self.wrong_statuses: set[int] = set()

    def step(self) -> None:
        for broker in self._brokers:
            after = self.events[-1]["revision"] if self.events else 0
            with suppress(httpx.TransportError):
                answer = broker.http.get("/v1/events", params={"after": after}, timeout=1)
                if answer.is_success:
                    self.events += answer.json()["events"]
                elif answer.status_code != 503:
                    self.wrong_statuses.add(answer.status_code)


class Receiver(ThreadingHTTPServer):
    """A webhook endpoint, which is owed every event after the revision `since`."""

    def __init__(self, broker: Broker) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.deliveries: list[Event] = []
        self.badly_signed = 0
        url = f"http://127.0.0.1:{self.server_port}"
        endpoint = broker.http.post("/v1/webhooks", json={"url": url}).raise_for_status().json()
        self.webhook = Webhook(endpoint["secret"])
        self.since = endpoint["cursor"]
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A broker that is killed leaves its request unfinished."""

    def first_arrivals(self) -> list[Event]:
        return list({event["id"]: event for event in self.deliveries}.values())


class _Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        size = int(self.headers.get("content-length", -1))
        if size < 0 or len(body := self.rfile.read(size)) < size:
            return
        try:
            self.server.deliveries.append(self.server.webhook.verify(body, dict(self.headers)))
        except WebhookVerificationError:
            self.server.badly_signed += 1
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def audit(broker: Broker, churn: Churn, follower: Follower, receiver: Receiver) -> list[str]:
    """Once the faults and the churn are over. Returns what went wrong."""
    caught_up = within(90, lambda: _mirrors(broker, churn))
    feed = broker.events()
    served = follower.events
    owed = [event for event in feed[receiver.since :] if event["type"] not in FOR_ADMINS]
    within(90, lambda: len(receiver.first_arrivals()) >= len(owed))
    broken = {
        "the broker never caught up with the fleet": not caught_up,
        "the feed has a gap": [e["revision"] for e in feed] != list(range(1, len(feed) + 1)),
        "an event that was served is lost or moved": served != feed[: len(served)],
        f"the feed answered {follower.wrong_statuses}": follower.wrong_statuses,
        "an event is repeated": repeats(feed),
        "a webhook is missing or out of order": receiver.first_arrivals()[: len(owed)] != owed,
        "a webhook is badly signed": receiver.badly_signed,
    }
    return [fault for fault, seen in broken.items() if seen]


def repeats(feed: Sequence[Event]) -> list[object]:
    """Holds for fleets whose VMs never publish the same value twice."""
    told = Counter(
        (e["type"], e["data"]["instance_id"], e["data"].get("key"), e["data"].get("sha256"))
        for e in feed
        if "instance_id" in e["data"] and e["type"] not in ("instance.updated", "key.held")
    )
    return [event for event, times in told.items() if times > 1]


def _mirrors(broker: Broker, churn: Churn) -> bool:
    expected = {vm.instance_id: values for vm, values in churn.published.items()}
    attributes = {
        vm["instance_id"]: {
            f"{namespace}/{key}": value
            for namespace, values in vm["guest_attributes"].items()
            for key, value in values.items()
        }
        for vm in broker.get("/v1/instances")["instances"]
        if vm["zone"] in ZONES
    }
    approved = {k["instance_id"]: k["public_key"].strip() for k in broker.keys(state="approved")}
    return attributes == expected and approved == {vm: v[KEY] for vm, v in expected.items()}
