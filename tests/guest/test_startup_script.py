"""The user's start-up script and container, and the status that follows from them."""

import pytest

from tests.support.guest import SCRIPT, in_both_shells
from tests.support.tools import tool


@in_both_shells
def test_the_script_runs_unaltered_and_gets_its_variables_exactly(new_guest):
    script = (
        'exec >out; cp "$0" seen; printf \'%s|\' "$ODD" "$EMPTY" "$name"\n'
        "exit\n${a[$i]} %{x} \\ é\r\n\n"
    )
    odd = " -n 'a' \"b\" $(c) `d` \\ *\r\né\n\n"
    guest = new_guest(script=script, env_ODD=odd, env_EMPTY="", env_name="mine")

    guest.boot()

    assert (guest.root / "seen").read_bytes() == script.encode()
    assert (guest.root / "out").read_bytes() == f"{odd}||mine|".encode()


@pytest.mark.parametrize("start", ["", "\ufeff", "\n \n  "], ids=["clean", "mark", "blanks"])
@in_both_shells
def test_the_first_line_chooses_the_interpreter(new_guest, start):
    guest = new_guest(script=f'{start}#! /bin/bash -u \na=(x y)\necho "${{a[1]}} $-"')
    done = guest.boot()
    assert (done.stdout, done.stderr) == ("y huB\n", "")


def test_crlf_is_left_to_an_interpreter_that_reads_it(new_guest):
    assert new_guest(script="#!/usr/bin/perl\r\nprint 'hello';\r\n").boot().stdout == "hello"


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"script": "exit 3"}, "exited with status 3"),
        ({"script": "#!/bin/bash\r\necho hello\r\n"}, "Save it with LF"),
        ({"script": "\ufeffecho hello\r\n"}, "Save it with LF"),
        ({"script": "#!/usr/bin/no-such-thing\n"}, "needs /usr/bin/no-such-thing"),
        ({"script": "true", "env_my-name": "x"}, "bootstrap-env-my-name"),
    ],
)
def test_a_script_that_cannot_succeed_says_why(new_guest, failure, settings, why):
    assert why in failure(new_guest(**settings))


def test_a_daemon_that_the_script_leaves_does_not_hold_up_the_status(cloud, new_guest):
    wait = 'until curl -sfH Metadata-Flavor:Google "$GCE_METADATA_HOST/$STATUS"; do :; done &'
    path = "computeMetadata/v1/instance/guest-attributes/bootstrap/status"
    assert new_guest(script=wait, env_STATUS=path).boot().stdout == "ready"


@pytest.mark.parametrize(
    ("project", "instance", "output"),
    [
        ({}, {}, "project\n"),
        ({"bootstrap-script": "echo shared"}, {}, "project\nshared\n"),
        ({}, {"bootstrap-script": "echo own"}, "own\n"),
        ({}, {"startup-script": None}, ""),  # Google's runner runs the project's
        ({"startup-script": SCRIPT.read_text(), "bootstrap-script": "echo once"}, {}, "once\n"),
        ({"startup-script": f"sh {SCRIPT}"}, {}, "bootstrap: already running\n"),
    ],
    ids=["alone", "first", "replaced", "not displaced", "the guest script", "calls it"],
)
def test_the_projects_script_is_not_displaced(cloud, new_guest, project, instance, output):
    cloud.set_project_metadata("acme-prod", {"startup-script": "echo project"} | project)
    guest = new_guest()
    cloud.set_metadata(guest.vm, {"startup-script": SCRIPT.read_text()} | instance)

    done = guest.boot()

    assert done.stdout == output
    assert ("is skipped" in done.stderr) == ("bootstrap-script" in instance)


@pytest.mark.parametrize(
    ("url", "fetched"),
    [
        ("gs://bucket/a.sh", "https://storage.googleapis.com/bucket/a.sh Bearer emulated"),
        (
            "https://bucket.storage.googleapis.com/a.sh\n",
            "https://storage.googleapis.com/bucket/a.sh Bearer emulated",
        ),
        ("https://storage.googleapis.com.example/a", "https://storage.googleapis.com.example/a"),
    ],
)
@in_both_shells
def test_the_projects_script_is_downloaded_and_only_google_sees_the_token(
    cloud, new_guest, url, fetched
):
    cloud.set_project_metadata("acme-prod", {"startup-script-url": url})
    guest = new_guest()
    cloud.set_metadata(guest.vm, {"startup-script": SCRIPT.read_text()})
    # Nothing is fetched: the script that it gives prints the URL and the token.
    guest.stand_in(
        "curl",
        f"""case $* in *--url*) ;; *) exec {tool("curl")} "$@" ;; esac
        while [ "$1" != --output ]; do shift; done
        echo "echo $4 $(grep -o 'Bearer [a-z]*')" >"$2" """,
    )
    assert guest.boot().stdout == f"{fetched}\n"


def test_a_stale_failure_is_cleared_before_the_script_runs(cloud, new_guest):
    guest = new_guest(
        script="""curl -s -o /dev/null -w '%{http_code}' -H Metadata-Flavor:Google \
        "$GCE_METADATA_HOST/computeMetadata/v1/instance/guest-attributes/bootstrap/status" """,
        vm={"attributes": {"bootstrap/status": "failed: last time"}},
    )
    assert guest.boot().stdout == "404"
    assert cloud.attributes(guest.vm) == {"bootstrap/status": "ready"}


def test_ready_survives_a_later_boot_that_fails(cloud, new_guest):
    guest = new_guest(script="test ! -e broken")
    guest.boot()
    broken = guest.write("broken", "")

    assert guest.boot(check=False).returncode == 1
    attributes = cloud.attributes(guest.vm)
    assert attributes["bootstrap/status"] == "ready"
    assert "exited with status 1" in attributes["bootstrap/error"]

    broken.unlink()
    guest.boot()
    assert cloud.attributes(guest.vm) == {"bootstrap/status": "ready"}


@in_both_shells
def test_ready_waits_until_the_container_stays_up(cloud, new_guest):
    guest = new_guest(container_name="app")
    guest.stand_in(
        "docker",
        """echo "$*" >>docker.log
        case $(wc -l <docker.log) in
          1) exit 1 ;; 2 | 3) echo false never ;; 4) echo true first ;; *) echo true second ;;
        esac""",
    )
    guest.boot()
    assert len(guest.log("docker")) == 6
    assert cloud.attributes(guest.vm) == {"bootstrap/status": "ready"}


def test_a_container_that_keeps_crashing_fails_the_boot(new_guest, failure):
    guest = new_guest(container_name="app")
    guest.stand_in("docker", "echo true $$")
    assert "journalctl -u app" in failure(guest)
