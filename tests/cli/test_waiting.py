"""`wait`, and `external` which waits for Terraform."""

import json

from broker.cli.failures import Exit
from tests.cli.shell import background, on_terminal
from tests.support.broker import COMMAND, KEY, PROJECT, SOURCE, STATUS, ZONE, eventually


def external(cli, query):
    return cli("external", stdin=query if isinstance(query, bytes) else json.dumps(query).encode())


def test_each_way_for_a_wait_to_end_has_its_exit_code(cli, minion):
    minion(attributes={STATUS: "failed: no disk"})
    assert "PUBLIC KEY" in cli("wait", "web-1", "--for", "key").ok()
    assert "no disk" in cli("wait", "web-1").error(Exit.HOPELESS)
    assert "no longer exists" in cli("wait", "web-1", "--instance-id", 1).error(Exit.HOPELESS)
    assert "0 of the 2" in cli("wait", "--count", 2, "--timeout", "0.2s").error(Exit.TIMEOUT)
    assert "no VM called" in cli("wait", "nobody", "--timeout", 0.2).error(Exit.TIMEOUT)
    cli("wait", "nobody", "--until", "2020-01-01T00:00:00Z").error(Exit.TIMEOUT)
    cli("wait", "elsewhere/zone/web-1").error(Exit.NOT_FOUND)
    cli("wait", "nobody", "--project", "elsewhere").error(Exit.NOT_FOUND)
    for wrong in (["--timeout", "soon"], ["--timeout", "2h"], ["--until", "2030-01-01"]):
        cli("wait", "web-1", *wrong).error(Exit.USAGE)
    cli("wait").error(Exit.USAGE)
    cli("wait", "web-1", "--count", 1).error(Exit.USAGE)
    cli("wait", "web-1", "--for", "nonsense").error(Exit.USAGE)


def test_a_terminal_sees_what_is_lacking_until_a_new_vm_publishes(broker, boot, cloud):
    with on_terminal("wait", "web-1", "--for", "app/version") as waiting:
        waiting.until("Waiting for app/version")
        vm = boot()
        waiting.until("has not published app/version")
        cloud.publish(vm, "app/version", "1.2.3")
        waiting.until(r"1\.2\.3")
        assert waiting.process.wait(30) == 0


def test_a_wait_outlasts_a_restart(broker, boot, cloud):
    vm = boot(labels={})  # so that only a wait makes the broker look it up
    cloud.fault("hang", method="get")
    with background([COMMAND, "wait", f"{PROJECT}/{ZONE}/web-1"]) as waiting:
        eventually(lambda: cloud.calls(method="get"))
        broker.stop()
        cloud.clear_faults()
        cloud.relabel(vm, SOURCE["labels"])
        cloud.publish(vm, STATUS, "ready")
        broker.start()
        assert (waiting.process.wait(60), waiting.read()) == (0, "ready")


def test_past_until_a_name_never_gives_a_predecessors_value(
    cli, start_broker, connect, boot, cloud
):
    old = boot(attributes={"app/id": "old"})
    connect(start_broker(compute={"list_seconds": 600}))
    assert cli("wait", "web-1", "--for", "app/id").ok().strip() == "old"
    cloud.fault("hang", method="aggregatedList")
    new = cloud.recreate(old)
    query = {"name": f"{PROJECT}/{ZONE}/web-1", "for": "app/id", "until": "2020-01-01T00:00:00Z"}
    external(cli, query).error(Exit.TIMEOUT)
    cloud.publish(new, "app/id", "new")
    assert cli("wait", query["name"], "--for", "app/id").ok().strip() == "new"
    assert external(cli, query).json()["value"] == "new"


def test_a_fleet_needs_its_project_only_among_several(cli, start_broker, connect):
    connect(start_broker(sources=[SOURCE, {**SOURCE, "project": "acme-lab"}]))
    assert "acme-lab, acme-prod" in cli("wait", "--count", 0).error(Exit.USAGE)
    assert cli("wait", "--count", 0, "--project", "acme-lab", "--json").json()["ready"]


def test_external_gives_only_strings(cli, minion):
    vm = minion(attributes={"app/greeting": "Hello\r\nworld"})
    assert external(cli, {"name": "web-1", "for": "app/greeting"}).json() == {
        "project": PROJECT,
        "zone": ZONE,
        "name": "web-1",
        "instance_id": vm.instance_id,
        "minion_id": f"web-1.{ZONE}.c.{PROJECT}.internal",
        "value": "Hello\r\nworld",
    }
    whole = external(
        cli, {"instance": "web-1", "query_path": "app", "include": "attributes"}
    ).json()
    assert json.loads(whole["value"]) == {"greeting": "Hello\r\nworld"}
    assert json.loads(whole["guest_attributes"])["bootstrap"] == {"status": "ready"}

    fleet = external(cli, {"count": "1", "label": "salt=minion, salt=*", "for": "ready"}).json()
    assert json.loads(fleet["value"]) == {f"{PROJECT}/{ZONE}/web-1": "ready"}
    assert json.loads(fleet["instances"])[0]["instance_id"] == vm.instance_id


def test_a_query_works_as_people_save_it(cli, minion):
    vm = minion()
    clean = external(cli, {"name": "web-1", "for": KEY}).json()
    saved = (
        f'{{\r\n "Instance ": " Web-1",\r\n "ZONE": "{ZONE.upper()}", "query_path": "{KEY} "}}\r\n'
    )
    for query in (
        saved.encode("utf-8-sig"),
        saved.encode("utf-16"),
        {"name": "Web-1", "project": PROJECT, "zone": ZONE, "for": KEY},
        {"name": "web-1", "for": KEY, "project": "", "zone": None, "timeout": 30},
        {"name": "web-1", "instance": "web-1", "for": KEY, "instance_id": int(vm.instance_id)},
    ):
        assert external(cli, query).json() == clean


def test_a_malformed_query_gets_one_line_at_once(cli, broker):
    for query, cause in (
        (b"", "one JSON object"),
        (b"\xff\xfe{", "one JSON object"),
        (b'[["for", "key"]]', "one JSON object"),
        (b"[" * 100_000, "one JSON object"),
        (b" " * 2**21, "over 1 MiB"),
        ({"name": "web-1"}, "needs `for`"),
        ({"for": "key"}, "a VM's name"),
        ({"name": "web-1", "for": "nonsense"}, "for"),
        ({"name": "web-1", "for": "key", "nmae\n": "x"}, "unknown key"),
        ({"name": "a", "instance": "b", "for": "key"}, "twice"),
        (b'{"name": "a", "name": "b", "for": "key"}', "twice"),
        ({"name": ["web-1"], "for": "key"}, "a string"),
        ({"name": "\ud800", "for": "key"}, "not a VM's name"),
        ({"count": "many", "for": "key"}, "count"),
        ({"name": "web-1", "for": "key", "timeout": "nan"}, "timeout"),
    ):
        assert cause in external(cli, query).error(Exit.USAGE)


def test_looking_for_a_bare_name_spends_no_calls(cli, broker, cloud):
    cli("wait", "nobody", "--project", PROJECT, "--timeout", 0.5).error(Exit.TIMEOUT)
    assert {call.method for call in eventually(cloud.calls)} == {"aggregatedList"}


def test_external_gives_a_missing_fact_as_empty_text(cli, minion):
    minion()
    found = json.loads(external(cli, {"name": "web-1", "for": "key", "include": "facts"}).ok())
    assert (found["group"], json.loads(found["labels"])) == ("", SOURCE["labels"])
