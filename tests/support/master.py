"""Plays a Salt master's engine over HTTP, for tests that need its reports and no Salt."""

import itertools
from datetime import UTC, datetime

from broker.salt.engine.common import VERSION

JIDS = map(str, itertools.count(1))


def now():
    return datetime.now(UTC).isoformat()


class PlayedMaster:
    def __init__(self, broker, name="salt-1", token=None, **always):
        self.broker, self.path = broker, f"/v1/masters/{name}"
        self.http = broker.client(token) if token else broker.http
        self.always = {"engine_version": VERSION, **always}

    def install(self, **said):
        """Report that every key approved so far is in place."""
        body = {"revision": self.broker.get("/v1/keys", limit=1)["revision"], **self.always, **said}
        answer = self.http.put(self.path, json=body)
        assert answer.status_code == 204, answer.text

    def report(self, vm, **seen):
        if "fingerprint" not in seen:
            seen["fingerprint"] = self.broker.await_key(vm, "approved")["fingerprint"]
        minion = {"project": vm.project, "zone": vm.zone, "instance_id": vm.instance_id, **seen}
        answer = self.http.post(f"{self.path}/minions", json={"minions": [minion]})
        assert answer.status_code == 204, answer.text

    def join(self, vm, **seen):
        """Install the VM's key, and report that its minion has signed in."""
        self.broker.await_key(vm, "approved")
        self.install()
        self.report(vm, joined_at=now(), **seen)

    def highstate(self, vm, failed=(), **fields):
        counts = {"succeeded": 3, "changed": 1, "failed": len(failed), "failed_states": failed}
        result = {"jid": next(JIDS), "at": now(), "ok": not failed, **counts, **fields}
        self.join(vm, highstates=[result])
