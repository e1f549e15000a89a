"""A metadata server that limits, refuses, drops or forgets."""

import itertools

import pytest

from tests.support.guest import Guest, in_both_shells
from tests.support.tools import tool


def test_a_boot_in_real_time_never_meets_the_rate_limit(cloud, shell):
    cloud.configure(guest_limit=True)
    vm = cloud.create(
        "acme-prod",
        "us-east1-b",
        "web-1",
        metadata={"bootstrap-salt-master": "salt"},
        attributes={"bootstrap/status": "failed: last time"},
    )
    with Guest(vm, shell) as guest:
        guest.boot()

    assert {call.status for call in cloud.calls(method="guest", name=vm.name)} == {200, 404}
    assert cloud.attributes(vm)["bootstrap/status"] == "ready"


@pytest.mark.parametrize("fault", [{"status": 429}, {"status": 503}, {"kind": "drop"}], ids=str)
@in_both_shells
def test_retries_keep_to_two_a_second_and_ten_a_minute(cloud, new_guest, fault):
    guest = new_guest(salt_master="salt")
    guest.stand_in(
        "curl",
        f"""case $* in *guest-attributes*) echo query >>sleep.log ;; esac
        exec {tool("curl")} "$@" """,
    )
    for method in ("guest.get", "guest.put", "guest.metadata"):
        cloud.fault(method=method, times=4, **fault)

    guest.boot()

    # Only its pauses advance this clock, so it is the worst case: a machine that takes no time.
    steps = guest.log("sleep")
    clock = itertools.accumulate(0 if step == "query" else int(step) for step in steps)
    times = [now for now, step in zip(clock, steps, strict=True) if step == "query"]
    assert len(times) > 10
    assert all(later - earlier >= 1 for earlier, later in zip(times, times[2:], strict=False))
    assert all(later - earlier >= 60 for earlier, later in zip(times, times[10:], strict=False))
    assert cloud.attributes(guest.vm)["salt/minion-pub"] == guest.public_key


def test_a_write_that_was_acknowledged_and_dropped_is_made_again(cloud, new_guest):
    guest = new_guest(salt_master="salt")
    guest.stand_in(
        "curl",
        f"""case $* in *PUT*minion-pub) mkdir dropped 2>/dev/null && printf 200 && exit ;; esac
        exec {tool("curl")} "$@" """,
    )
    guest.boot()
    assert (guest.root / "dropped").exists()
    assert cloud.attributes(guest.vm)["salt/minion-pub"] == guest.public_key


def test_a_boot_leaves_four_queries_of_the_first_ten_to_googles_agent(cloud, new_guest):
    guest = new_guest(salt_master="salt", vm={"attributes": {"hostkeys/ssh-ed25519": "AAAA"}})
    guest.write("etc/ssh/ssh_host_ed25519_key", "private")
    guest.write("etc/ssh/ssh_host_ed25519_key.pub", "ssh-ed25519 AAAA")

    guest.boot()

    calls = [call.method for call in cloud.calls(method="guest") if "metadata" not in call.method]
    assert calls[5:] == ["guest.put", "guest.get"]  # the status, and reading it back


def test_an_unreadable_setting_is_not_taken_for_an_absent_one(cloud, new_guest, failure):
    guest = new_guest(salt_master="salt")
    cloud.fault(method="guest.metadata", status=503)
    assert "answered 503 for instance/attributes/" in failure(guest)


def test_with_attributes_turned_off_the_vm_still_starts_and_the_log_has_the_cure(new_guest):
    guest = new_guest(salt_master="salt", script="echo ran", vm={"guest_attributes": False})

    done = guest.boot(check=False)

    assert (done.returncode, done.stdout) == (1, "ran\n")
    assert "Set enable-guest-attributes=TRUE" in done.stderr
    assert guest.log("systemctl")[-1] == "start"
