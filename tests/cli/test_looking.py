"""`instances`, `get`, `why`, `refresh`, `sources` and `events`, and completion."""

import json
import re

from hypothesis import given
from hypothesis import strategies as st

from broker.cli import terminal
from broker.cli.failures import Exit
from tests.cli.shell import background, on_terminal
from tests.support.broker import COMMAND, LABELS, PROJECT, STATUS, ZONE, eventually

HOSTILE = "\x1b]0;pwned\x07\x1b[2J\x9b1m[bold red]x[/]\u202eevil\u2028\r\n\x00\x7f日本"


def test_instances_are_filtered_and_shown_as_a_table_or_json(cli, minion):
    minion("web-1", labels={**LABELS, "role": "web"})
    minion("old", age_seconds=86_400)

    head, row = cli("instances", "--label", "role = web").ok().splitlines()
    assert head.split()[:5] == ["NAME", "PROJECT", "ZONE", "STATUS", "STAGE"]
    assert row.split()[:5] == ["web-1", PROJECT, ZONE, "RUNNING", "not_installed"]
    [held] = cli("instances", "--stage", "NOT_APPROVED", "--json").json()["instances"]
    assert held["name"] == "old"
    assert cli("instances", "--group", "none").ok() == ""
    assert "KEY=VALUE" in cli("instances", "--label", "role").error(Exit.USAGE)
    assert "Did you mean 'instances'" in cli("instance").error(Exit.USAGE)


def test_a_vm_answers_to_each_of_its_names(cli, minion):
    vm = minion(attributes={"app/greeting": "Hello world"})
    for typed in (
        "web-1",
        " WEB-1 ",
        f"web-1.{ZONE}.c.{PROJECT}.internal",
        f"{PROJECT}/{ZONE}/web-1",
        f"{PROJECT}/{ZONE}/{vm.instance_id}",
    ):
        assert cli("get", typed, "app/greeting").ok() == "Hello world"
        assert cli("wait", typed).ok() == "ready"
        assert cli("why", typed, "--json").json()["instance"]["instance_id"] == vm.instance_id
        assert cli("keys", "list", typed, "--json").json()["keys"][0]["name"] == "web-1"
        assert "will be read" in cli("refresh", typed).err
    assert cli("get", "web-1", "app/").json() == {"greeting": "Hello world"}


def test_an_ambiguous_unknown_or_malformed_name_is_explained(cli, minion):
    minion()
    minion(zone="europe-west1-d")
    for verb in (["get"], ["why"], ["wait"], ["refresh"], ["keys", "reject"]):
        error = cli(*verb, "web-1").error(Exit.USAGE)
        assert f"{PROJECT}/{ZONE}/web-1, {PROJECT}/europe-west1-d/web-1" in error
        for typed in ("", "a/b", "../../tokens", "a/b/c?x=1", "\x1b[2J", "a/b/\udcff", "x" * 9999):
            cli(*verb, typed).error(Exit.USAGE)
    assert "broker why nobody" in cli("get", "nobody").error(Exit.NOT_FOUND)
    assert "broker wait" in cli("get", f"{PROJECT}/{ZONE}/web-1", "a/b").error(Exit.NOT_FOUND)


def test_a_pipe_gets_a_value_byte_for_byte(cli, minion):
    values = {"app/empty": "", "app/hostile": HOSTILE, "app/large": "é" * 2**17}
    minion(attributes=values)
    for path, value in values.items():
        assert cli("get", "web-1", path).ok() == value
        assert cli("wait", "web-1", "--for", path).ok() == value
        assert cli("get", "web-1", path, "--json").json() == value


def test_guest_text_cannot_drive_a_terminal(cli, minion):
    minion(attributes={"app/hostile": HOSTILE, STATUS: f"failed: {HOSTILE}"})
    for command in (
        ["get", "web-1"],
        ["get", "web-1", "app/hostile"],
        ["get", "web-1", "app/"],
        ["why", "web-1"],
        ["wait", "web-1"],
        ["wait", "--count", "1", "--for", "app/hostile"],
        ["wait", "--count", "1", "--timeout", "2"],
        ["events", "--json"],
    ):
        with on_terminal(*command) as shown:
            shown.process.wait(60)
            # Colours, and the progress line's own ways of redrawing itself
            text = re.sub(r"\x1b\[(\d*m|\?25[lh]|2K|1A)|\r|\n", "", shown.read())
        assert "[bold red]x[/]" in text, command
        assert text.isprintable(), command


@given(st.text(st.characters()))
def test_any_text_is_made_printable_and_printable_text_is_left_alone(text):
    assert terminal.safe(text).isprintable()
    assert (terminal.safe(text) == text) == text.isprintable()


def test_why_gives_the_command_that_fixes_the_first_broken_link(cli, minion):
    minion("old", age_seconds=86_400)
    chain = cli("why", "old").ok()
    assert re.findall(r"(?m)^broken +(\w+)", chain) == ["approved"]
    cli(*chain.partition("Next: broker ")[2].split()).ok()
    assert "old: not_installed" in cli("why", "old").ok()
    assert "nobody: not_selected" in cli("why", "nobody").ok()


def test_sources_show_their_faults(cli, broker, cloud):
    cloud.fault("no_permission", method="aggregatedList")
    shown = eventually(lambda: "failing" in (out := cli("sources").ok()) and out)
    assert "Grant the broker's service account compute.instances.list" in shown
    assert "compute.instances.list" in cli("events", "--type", "source.failing").ok()


def test_events_are_printed_whole_and_in_order(cli, broker, cloud, minion):
    vm = minion(attributes={f"app/key-{n}": "x" for n in range(600)})
    cloud.delete(minion("web-2", attributes={f"app/key-{n}": "x" for n in range(600)}))
    cloud.unpublish(vm, "app/key-0")
    eventually(lambda: len(broker.events(types=["key.revoked", "attribute.deleted"])) == 2)

    printed = [json.loads(line) for line in cli("events", "--json").ok().splitlines()]
    assert len(printed) > 1000 and printed == broker.events()
    assert len(cli("events").ok().splitlines()) == len(printed)
    assert cli("events", "--type", "key.revoked").ok().split()[2:] == [
        "key.revoked",
        f"{PROJECT}/{ZONE}/web-2",
        "gone",
    ]
    assert "history" in cli("events", "--after", 10**6).error(Exit.HOPELESS)


def test_following_starts_now_and_outlasts_a_restart(broker, minion):
    minion("before")
    with background([COMMAND, "events", "--follow", "--type", "key.approved"]) as following:
        following.until("Following")
        minion("first")
        following.until("/first")
        broker.stop()
        following.until("Trying again")
        broker.start()
        minion("second")
        following.until("/second")
        assert following.stop() == Exit.INTERRUPTED
        assert re.findall(r"key.approved .*/(\w+)", following.read()) == ["first", "second"]


def test_commands_options_and_vms_are_completed(cli, minion, monkeypatch):
    minion()
    monkeypatch.setenv("_BROKER_COMPLETE", "bash_complete")
    for typed, completed in (
        ("gu", "guest-script"),
        ("wait --ti", "--timeout"),
        ("why w", "web-1"),
    ):
        monkeypatch.setenv("COMP_WORDS", f"broker {typed}")
        monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
        assert cli().ok().split() == [f"plain,{completed}"]
    monkeypatch.delenv("BROKER_TOKEN")
    assert cli().ok().split() == []
