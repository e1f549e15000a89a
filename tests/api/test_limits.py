"""Past a limit, the broker refuses clearly, stays within its memory, and goes on serving."""

import http.client
import json
import resource
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from itertools import repeat

import pytest

from broker.auth import tokens
from broker.keys import listing
from broker.store.database import Database
from tests.support.broker import KEY, STATUS, eventually, new_key, on_both_databases
from tests.support.memory import MIB, peak_memory

MOST_WAITS = 10_000


@pytest.fixture
def served(start_broker, boot):
    """`broker serve`, once it has loaded all that it needs to read a VM."""
    broker = start_broker(process=True)
    broker.await_key(boot("first", attributes={KEY: new_key()}), "approved")
    return broker


@pytest.fixture
def many_files():
    before = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20), most))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_huge_body_is_refused_without_being_kept(served):
    before = peak_memory(served)
    headers = {"Authorization": f"Bearer {served.token}", "Content-Type": "application/json"}

    # Not a byte of this one is sent, so the answer can't have waited for it.
    with closing(http.client.HTTPConnection("127.0.0.1", served.settings["port"])) as declared:
        declared.request("POST", "/v1/refresh", headers={**headers, "Content-Length": 2**40})
        answer = declared.getresponse()
        assert answer.status == 413
        assert "8 MiB" in json.load(answer)["detail"]

    streamed = served.http.post("/v1/refresh", content=repeat(b" " * MIB, 256), headers=headers)
    assert streamed.status_code == 413
    assert "8 MiB" in streamed.json()["detail"]

    assert peak_memory(served) - before < 40 * MIB
    assert served.get("/v1/keys")["keys"]


def test_a_huge_vm_is_flagged_and_holds_up_no_other(served, boot, cloud):
    before = peak_memory(served)
    bulk = {f"bulk/{number}": "x" * (MIB // 4) for number in range(240)}
    huge = boot("huge", attributes={**bulk, KEY: new_key(), STATUS: "ready"})
    healthy = boot("healthy", attributes={KEY: new_key()})

    served.await_key(healthy, "approved")
    served.await_key(huge, "approved")
    assert served.instance(huge)["flags"] == ["oversized"]
    assert served.instance(huge)["guest_attributes"].keys() == {"salt", "bootstrap"}

    cloud.publish(healthy, STATUS, "ready")
    assert served.wait("ready", healthy).status_code == 200
    assert served.instance(healthy)["flags"] == []
    assert peak_memory(served) - before < 40 * MIB


@pytest.mark.slow
def test_the_wait_after_the_last_is_refused_and_the_others_are_answered(
    many_files, served, boot, cloud
):
    vm = boot(attributes={KEY: new_key()})
    served.await_key(vm, "approved")
    before = peak_memory(served)
    path = f"/v1/wait?for=ready&project={vm.project}&zone={vm.zone}&name={vm.name}&timeout=280"

    with ExitStack() as connections:
        waits = []
        for _ in range(MOST_WAITS):
            wait = http.client.HTTPConnection("127.0.0.1", served.settings["port"])
            connections.callback(wait.close)
            wait.request("GET", path, headers={"Authorization": f"Bearer {served.token}"})
            waits.append(wait)
        full = f"broker_open_waits {MOST_WAITS}"
        # This request takes its turn behind all of them.
        eventually(lambda: full in served.http.get("/metrics", timeout=240).text, 240)

        refused = served.wait("ready", vm)
        assert refused.status_code == 503
        assert "wait" in refused.json()["detail"]

        cloud.publish(vm, STATUS, "ready")
        assert {wait.getresponse().status for wait in waits} == {200}

    assert served.wait("ready", vm).status_code == 200
    assert peak_memory(served) - before < 600 * MIB


@on_both_databases
def test_a_revoked_key_is_listed_for_ninety_days(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    broker.await_key(vm, "approved")
    cloud.delete(vm)
    revoked = broker.await_key(vm, "revoked")
    with broker.open_database() as database:
        settings = database.settings

    def listed_after(days):
        then = datetime.now(UTC) + timedelta(days=days)
        with Database(settings, lambda: then) as database, database.read() as db:
            found = listing.page(db, tokens.OWNER, listing.KeyListing(state=["revoked"]))
            return [key["fingerprint"] for key in found["keys"]]

    assert listed_after(89) == [revoked["fingerprint"]]
    assert listed_after(91) == []
