"""`doctor`, and its report on how Compute behaves."""

import json
import subprocess

import pytest

from broker.cli.failures import Exit
from broker.emulator import SWITCHES
from tests.support.broker import COMMAND, KEY, LABELS, PROJECT, ZONE, eventually, new_key

SOURCE = ["--project", PROJECT, "--label", "salt=minion"]


@pytest.fixture
def doctor(cli, cloud, monkeypatch):
    monkeypatch.setenv("BROKER_COMPUTE__ENDPOINT", cloud.url)
    monkeypatch.setenv("BROKER_COMPUTE__SPEED", "100")
    return lambda *options, account="*": cli(
        "doctor", *SOURCE, "--service-account", account, *options
    )


@pytest.fixture
def report(doctor):
    return lambda: {b["behaviour"]: b for b in doctor("--report", "--json").json()["behaviours"]}


def faults(result):
    assert result.code == Exit.FAILED
    return [line for line in result.out.splitlines() if line.startswith("fault")]


def test_a_sound_setup_passes_and_no_database_is_created(doctor, boot, tmp_path):
    boot()
    assert {finding["state"] for finding in doctor("--json").json()["findings"]} == {"ok"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("method", ["aggregatedList", "get", "getGuestAttributes"])
def test_each_missing_permission_is_named(doctor, boot, cloud, method):
    boot(labels={})  # any VM will do
    cloud.fault("no_permission", method=method)
    [fault] = faults(doctor())
    assert f"account compute.instances.{method.replace('aggregatedL', 'l')} in {PROJECT}" in fault


def test_the_serial_ports_permission_is_needed_once_a_vm_demands_proof(doctor, boot, cloud):
    boot()
    cloud.fault("no_permission", method="getSerialPortOutput")
    assert "account compute.instances.getSerialPortOutput" in doctor().ok()
    boot("proving", metadata={"bootstrap-proof": "serial"})
    [fault] = faults(doctor())
    assert "account compute.instances.getSerialPortOutput" in fault


def test_vms_with_attributes_off_come_with_their_fix(doctor, boot):
    for number in range(12):
        boot(f"off-{number}", guest_attributes=False)
    first, *_, rest = faults(doctor())
    assert f"add-metadata off-0 --project {PROJECT} --zone {ZONE}" in first
    assert "2 more" in rest


def test_what_may_be_meant_is_only_a_warning(doctor, boot):
    assert "It selects no VM" in doctor().ok()
    boot(guest_attributes=None)
    warnings = doctor(account="minion@example.com").ok()
    assert "The keys of web-1 will be held" in warnings and "project-info add-metadata" in warnings


def test_every_fault_is_found_in_one_run(cli, monkeypatch, tmp_path):
    (tmp_path / "broker.db").write_text("not a database" * 100)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    found = faults(cli("doctor"))
    assert [fault.split()[1] for fault in found] == ["settings", "database", "credentials"]


def test_the_report_only_reads_in_few_calls_and_names_nothing(doctor, report, boot, cloud):
    cloud.write_serial(boot("a-blank"), "s3cret\n")
    boot("b-blank", labels=LABELS | {"hush": ""})
    vm = boot("payroll", attributes={"hush/hush": "s3cret", "hush/empty": ""})
    seen = report()
    assert [name for name, each in seen.items() if each["seen"] != each["emulated"]] == ["pages"]
    assert len(cloud.calls()) <= 16 and len(cloud.calls(name="payroll")) <= 8
    reads = {"aggregatedList", "get", "getGuestAttributes", "getSerialPortOutput"}
    assert {call.method for call in cloud.calls()} == reads

    printed = doctor("--report").ok()
    cloud.fault("no_permission", method="getGuestAttributes")
    refused = doctor("--report").ok()
    assert "failed: permission_denied" in refused
    for private in (PROJECT, ZONE, vm.name, vm.instance_id, "hush", "s3cret", "minion"):
        assert private not in printed + refused


def test_the_report_sees_each_switch_either_way(report, boot, cloud):
    first = boot("a-blank", labels=LABELS | {"on-call": ""})
    boot(attributes={"app/key": "value", "app/empty": ""})
    switches = report().keys() & SWITCHES.keys() - {"pages"}
    assert {"empty_value", "empty_label_filter"} <= switches
    for switch in switches:
        default, other = SWITCHES[switch]
        cloud.configure(**{switch: other})
        cloud.write_serial(first, "a line\n")
        assert report()[switch]["seen"] == other
        cloud.configure(**{switch: default})


def test_the_report_shows_a_refused_mask_or_filter(report, cloud):
    cloud.fault(status=400, reason="invalid", method="aggregatedList")
    seen = report()
    assert seen["brief_listing"]["seen"] == "failed: invalid_request"
    assert seen["read_everything"]["seen"] == "not seen"


def test_it_says_what_new_settings_would_do_and_the_broker_then_does_it(
    cli, start_broker, boot, database_url, monkeypatch
):
    def changes(**source):
        monkeypatch.setenv("BROKER_SOURCES", json.dumps([strict | source]))
        findings = cli("doctor", "--json").json()["findings"]
        return [f["detail"].partition(". ")[0] for f in findings if f["subject"] == "changes"]

    def publish(name, account, **labels):
        spec = {"service_account": account, "attributes": {KEY: new_key()}}
        return boot(name, labels=LABELS | labels, **spec)

    strict = {"project": PROJECT, "labels": LABELS, "service_accounts": ["a@example.com"]}
    broker = start_broker(sources=[strict])
    web, db = publish("web", "a@example.com"), publish("db", "b@example.com", role="db")
    boot("plain", labels={"role": "db"})
    broker.await_key(web, "approved")
    broker.await_key(db, "held")
    monkeypatch.setenv("BROKER_DATABASE", database_url)
    monkeypatch.setenv("BROKER_COMPUTE", json.dumps(broker.settings["compute"]))
    keys = broker.keys()

    assert changes() == ["These settings would change no stored VM or key."]
    assert changes(service_accounts=[], minion_id="{name}") == [
        "Would flag the approved keys of 1 VM (web), which their source's rules would not approve",
        "Would change the minion id of 1 VM (db)",
    ]
    new = {"labels": {"role": "db"}, "service_accounts": ["*"]}
    assert changes(**new) == [
        "Would deselect 1 VM (web)",
        "Would leave the approved keys of 1 VM (web) outside their source",
        "Would approve the keys of 1 VM (db).",
        "Would start to watch 1 VM (plain).",
    ]
    assert broker.keys() == keys

    broker.restart()  # the variable overrides its own sources
    broker.await_key(db, "approved")
    eventually(lambda: changes(**new) == ["These settings would change no stored VM or key."])


def test_a_brokers_vm_without_a_service_account_is_told_so(boot, tmp_path):
    home = boot("broker", service_account=None).metadata_host
    variables = dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], home)
    variables |= {"HOME": str(tmp_path), "BROKER_COMPUTE__ENDPOINT": "https://127.0.0.1:9"}
    done = subprocess.run(
        [COMMAND, "doctor", *SOURCE], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert "The broker's VM has no service account. Stop it and attach one" in done.stdout
