"""`keys`, and `salt` which adopts them."""

from pathlib import Path

from broker.cli.failures import Exit
from broker.salt import bundle
from tests.cli.shell import on_terminal
from tests.support.broker import KEY, LABELS, PROJECT, ZONE, eventually, new_key
from tests.support.master import PlayedMaster
from tests.support.serial import minion_key_line

OLD = {"age_seconds": 86_400}
ROOT = Path(__file__).parents[2]


def states(broker):
    return {key["name"]: key["state"] for key in broker.keys()}


def test_keys_are_listed_whatever_their_state(cli, broker, minion):
    minion()
    [held] = broker.keys(minion("old", **OLD))
    assert len(cli("keys").ok().splitlines()) == 3
    assert cli("keys", "--json").json()["keys"] == broker.keys()
    for narrowed in (
        ["--state", "held"],
        ["--reason", "too_late"],
        ["--minion-id", held["minion_id"]],
    ):
        _, row = cli("keys", "list", *narrowed).ok().splitlines()
        assert row.split() == [f"{PROJECT}/{ZONE}/old", "held", "too_late", held["fingerprint"]]


def test_one_key_is_approved_rejected_banned_and_unbanned(cli, broker, minion):
    [key] = broker.keys(minion(**OLD))
    cli("keys", "approve", "web-1", "--fingerprint", "00:" * 31 + "00").error(Exit.NOT_FOUND)
    for wrong in ("", "45:de"):
        cli("keys", "approve", "web-1", "--fingerprint", wrong).error(Exit.USAGE)
    assert cli("keys", "approve", "web-1").code == Exit.FAILED
    assert states(broker) == {"web-1": "held"}

    named = ["web-1", "--fingerprint", f" {key['fingerprint'].upper()}"]
    assert cli("keys", "approve", *named, "--json").json()["state"] == "approved"
    assert "It is revoked" in cli("keys", "reject", "--minion-id", key["minion_id"], "--yes").ok()
    cli("keys", "ban", "--fingerprint", key["fingerprint"], "--yes").ok()
    assert "ban" in cli("keys", "approve", *named).error(Exit.REFUSED)
    cli("keys", "unban", "web-1", "--yes").ok()
    cli("keys", "approve", *named).ok()
    assert states(broker) == {"web-1": "approved"}


def test_a_vm_with_two_keys_needs_a_fingerprint(cli, broker, cloud, minion):
    vm = minion()
    cloud.publish(vm, KEY, new_key())
    swapped = broker.await_key(vm, "held")
    assert swapped["fingerprint"] in cli("keys", "reject", "web-1", "--yes").error(Exit.USAGE)


def test_the_key_of_a_deleted_vm_can_be_banned(cli, broker, cloud, minion):
    vm = minion()
    cloud.delete(vm)
    broker.await_key(vm, "revoked")
    cli("keys", "ban", "web-1", "--yes").ok()
    assert len(broker.events(types="key.banned")) == 1


def test_many_keys_are_approved_only_for_the_reasons_waived(cli, broker, minion):
    taken = new_key()
    minion("first", attributes={KEY: taken})
    minion("copy", attributes={KEY: taken}, **OLD)
    minion("old-1", **OLD)
    minion("old-2", **OLD)
    before = states(broker)

    cli("keys", "approve").error(Exit.USAGE)
    assert "--waive" in cli("keys", "approve", "--all", "--yes").error(Exit.USAGE)
    preview = cli("keys", "approve", "--waive", "too_late")
    assert preview.code == Exit.FAILED and len(preview.out.splitlines()) == 3
    assert "duplicate_key" in preview.err and states(broker) == before

    assert "Left out 1 key" in cli("keys", "approve", "copy", "--waive", "too_late", "--yes").err
    assert "Approved 2 keys" in cli("keys", "approve", "--waive", "too_late", "--yes").ok()
    assert "Rejected 1 key" in cli("keys", "reject", "--all", "--yes").ok()
    assert states(broker) == {**dict.fromkeys(before, "approved"), "copy": "rejected"}


def test_only_the_keys_that_were_shown_are_acted_on(broker, minion):
    minion("shown", **OLD)
    for answer, code, state in (("n", Exit.FAILED, "held"), ("y", 0, "approved")):
        with on_terminal("keys", "approve", "--waive", "too_late") as asking:
            asking.until(r"Approve 1 key\?")
            if answer == "y":
                minion("latecomer", **OLD)
            asking.type(f"{answer}\n")
            assert asking.process.wait(30) == code
        assert states(broker)["shown"] == state
    assert states(broker)["latecomer"] == "held"


def test_adopting_approves_what_matches_and_lists_the_rest(cli, broker, minion, tmp_path):
    keys = {name: new_key() for name in ("same", "renamed", "differs")}
    for name, key in keys.items():
        minion(name, attributes={KEY: key}, **OLD)
    domain = f".{ZONE}.c.{PROJECT}.internal"
    (tmp_path / "minions").mkdir()
    for name, text in {
        f"same{domain}": "\ufeff" + keys["same"].replace("\n", "\r\n"),
        "short-name": keys["renamed"],
        f"differs{domain}": new_key(),
        "on-premises": new_key(),
        "odd *\x1b": new_key(),
        "huge": "x" * 100_000,
        ".key_cache": "",
    }.items():
        (tmp_path / "minions" / name).write_bytes(text.encode())

    compared = cli("salt", "adopt", tmp_path, "--json").json()["keys"]
    assert {each["minion_id"].removesuffix(domain): each["outcome"] for each in compared} == {
        "same": "matches",
        "short-name": "other_id",
        "differs": "differs",
        "on-premises": "no_vm",
        "odd *\x1b": "invalid_id",
        "huge": "refused",
    }
    preview = cli("salt", "adopt", tmp_path)
    assert preview.code == Exit.FAILED and r"odd *\x1b" in preview.out
    assert set(states(broker).values()) == {"held"}

    assert "Adopted 1 key" in cli("salt", "adopt", tmp_path, "--yes").ok()
    assert states(broker) == {"same": "approved", "renamed": "held", "differs": "held"}
    cli("salt", "adopt", tmp_path, "--yes", "--keep-ids").ok()
    assert cli("get", "short-name", "--json").json()["name"] == "renamed"
    assert "pki_dir" in cli("salt", "adopt", tmp_path / "nowhere").error(Exit.FAILED)


def test_masters_are_shown_with_their_conflicts_and_can_be_forgotten(cli, broker, boot):
    minion_id = broker.await_key(boot(attributes={KEY: new_key()}), "approved")["minion_id"]
    conflict = {"minion_id": minion_id, "detail": "Accepted by hand.\x1b[2J"}
    broker.http.put("/v1/masters/salt-1", json={"revision": 0, "conflicts": [conflict]})
    _, row, outdated, trouble = eventually(lambda: cli("salt", "masters").ok().splitlines())
    assert row.split()[:2] == ["salt-1", "outdated"]
    assert "Its engine is version 1" in outdated and "Install it again" in outdated
    assert trouble == rf"salt-1: {minion_id}: Accepted by hand.\x1b[2J"
    PlayedMaster(broker).install()
    [_, row] = cli("salt", "masters").ok().splitlines()
    assert row.split()[:2] == ["salt-1", "ok"]
    cli("salt", "forget", "salt-1").ok()
    cli("salt", "forget", "salt-1").error(Exit.NOT_FOUND)


def test_the_engine_and_the_guest_script_are_printed_unchanged(cli):
    assert cli("salt", "engine").ok() == bundle.engine()
    assert cli("guest-script").ok() == (ROOT / "terraform/modules/guest/guest.sh").read_text()


def test_approved_keys_are_revoked_by_group_label_account_or_project(cli, broker, minion):
    minion("by-group", group="web")
    minion("by-label", labels={**LABELS, "role": "db"})
    minion("by-account", service_account="ci@example.com")
    minion("other")
    assert "Left out 1 approved key" in cli("keys", "reject", "--group", "web", "--yes").err
    cli("keys", "revoke", "--all", "--service-account", "", "--yes").error(Exit.USAGE)
    asked = cli("keys", "revoke", "--group", "web")
    assert asked.code == Exit.FAILED and "Masters will remove 1 key" in asked.err
    assert set(states(broker).values()) == {"approved"}

    for chosen, name in (
        (["--group", "web"], "by-group"),
        (["--label", "role=db"], "by-label"),
        (["--service-account", "CI@example.com"], "by-account"),
        (["--project", PROJECT], "other"),
    ):
        assert "Revoked 1 key" in cli("keys", "revoke", *chosen, "--note", name, "--yes").ok()
        event = broker.events(types="key.revoked")[-1]
        assert event["data"]["name"] == event["note"] == name
    assert "Approved 4 keys" in cli("keys", "approve", "--all", "--state", "revoked", "--yes").ok()


def test_an_answer_to_an_outdated_question_changes_nothing(broker, minion):
    [key] = broker.keys(vm := minion(**OLD))
    with on_terminal("keys", "reject", "web-1") as asking:
        asking.until(r"Reject this key\?")
        broker.act(vm, "approve", key["fingerprint"])
        asking.type("y\n")
        assert asking.process.wait(30) == Exit.REFUSED
    assert states(broker) == {"web-1": "approved"}


def test_a_vms_name_never_stands_for_an_unproven_key(cli, broker, boot):
    vm = boot("web-1", metadata={"bootstrap-proof": "serial"}, attributes={KEY: new_key()})
    forged = broker.await_key(vm, "held")
    assert "unproven" in cli("keys", "approve", "web-1", "--yes").error(Exit.REFUSED)
    assert states(broker) == {"web-1": "held"}
    cli("keys", "approve", "web-1", "--fingerprint", forged["fingerprint"]).ok()
    assert states(broker) == {"web-1": "approved"}


def test_approving_revoked_keys_leaves_out_those_that_were_replaced(cli, broker, boot, cloud):
    vm = boot(metadata={"bootstrap-proof": "serial"}, group="web")
    for key in new_key(), new_key():
        cloud.write_serial(vm, minion_key_line(vm, key))
        cloud.publish(vm, KEY, key)
        eventually(lambda key=key: broker.wait("key", vm).json()["value"] == key)
    cli("keys", "revoke", "--group", "web", "--yes").ok()
    again = cli("keys", "approve", "--group", "web", "--state", "revoked", "--yes").ok()
    assert "Approved 1 key" in again and "rejected" not in again
    assert broker.wait("key", vm).json()["value"] == key
