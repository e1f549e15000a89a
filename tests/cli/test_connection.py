"""How client commands find the broker, and what they say when they can't."""

import json
import os
import socket
import subprocess
import sys

import pytest

from broker import config
from broker.cli.failures import Exit
from tests.support.broker import KEY, PROJECT


def test_a_wrong_url_gets_one_line_that_keeps_its_password(cli, broker, monkeypatch):
    here = broker.url.removeprefix("http://")
    for url in (
        here,
        f"ftp://{here}",
        f"http://me:hunter2@{here}",
        f"http://{here}/a b",
        f"http://{here}?x=1",
        "http://127.0.0.1:99999",
        "http://[::1",
        "http://",
    ):
        monkeypatch.setenv("BROKER_URL", url)
        error = cli("instances").error(Exit.USAGE)
        assert "BROKER_URL must look like" in error and "hunter2" not in error


def test_a_broker_that_is_down_or_is_no_broker_gets_one_line(cli, broker, cloud, monkeypatch):
    monkeypatch.setenv("BROKER_URL", cloud.url)
    assert "not as the broker does" in cli("instances").error(Exit.UNREACHABLE)

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("BROKER_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for command in (["keys"], ["wait", f"{PROJECT}/a/b"], ["events", "-f", "--after", "0"]):
            assert "Connection refused" in cli(*command).error(Exit.UNREACHABLE)


def test_plain_http_beyond_loopback_needs_consent(cli, broker, monkeypatch):
    # This address is not called loopback, yet leads to the same broker.
    monkeypatch.setenv("BROKER_URL", broker.url.replace("127.0.0.1", "0.0.0.0"))
    assert "BROKER_ALLOW_PLAIN_HTTP" in cli("sources").error(Exit.USAGE)
    monkeypatch.setenv("BROKER_ALLOW_PLAIN_HTTP", "True")
    assert PROJECT in cli("sources").ok()


def test_a_missing_wrong_or_narrow_token_is_denied(cli, broker, monkeypatch):
    for token, fix in (
        ("", "Set BROKER_TOKEN"),
        ("bbt_wrong", "unknown, expired or revoked"),
        ("two\r\nlines: secret", "one token"),
        ("bbt_é", "one token"),
        (broker.create_token("reader", "read"), "needs the scope admin"),
    ):
        monkeypatch.setenv("BROKER_TOKEN", token)
        error = cli("webhooks").error(Exit.DENIED)
        assert fix in error and "secret" not in error


def test_variables_and_token_files_work_as_people_save_them(cli, broker, monkeypatch, tmp_path):
    monkeypatch.setenv("BROKER_URL", f" {broker.url.upper()}/\r")
    monkeypatch.delenv("BROKER_TOKEN")
    monkeypatch.setenv("BROKER_TOKEN_FILE", "token")
    assert "No such file" in cli("sources").error(Exit.USAGE)
    (tmp_path / "token").write_bytes(f"\ufeff {broker.token} \r\n\r\n".encode())
    assert PROJECT in cli("sources").ok()
    (tmp_path / "token").write_text(broker.token, "utf-16")
    assert "save it as UTF-8" in cli("sources").error(Exit.USAGE)


def test_a_vm_signs_in_with_its_google_identity(cli, start_broker, cloud, boot, monkeypatch):
    email = f"ci@{PROJECT}.iam.gserviceaccount.com"
    google = {
        "audience": "https://broker.test",
        "certs_url": f"{cloud.url}/oauth2/v1/certs",
        "callers": [{"email": email, "scope": "read"}],
    }
    monkeypatch.setenv("BROKER_URL", start_broker(google=google).url)
    monkeypatch.setenv("BROKER_AUDIENCE", google["audience"])
    monkeypatch.setenv("GCE_METADATA_HOST", boot(service_account=email).metadata_host)
    assert PROJECT in cli("sources").ok()
    monkeypatch.setenv("GCE_METADATA_HOST", boot("bare", service_account=None).metadata_host)
    assert "gave no ID token" in cli("sources").error(Exit.DENIED)


def test_a_private_certificate_needs_its_ca_file(cli, start_broker, monkeypatch, tmp_path):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=broker -keyout key.pem -out cert.pem"
    subprocess.run(
        ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True
    )
    broker = start_broker(tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem")
    monkeypatch.setenv("BROKER_URL", broker.url.replace("http", "https"))
    monkeypatch.setenv("BROKER_TOKEN", broker.token)
    assert "set BROKER_CA_FILE" in cli("sources").error(Exit.UNREACHABLE)

    monkeypatch.setenv("BROKER_CA_FILE", "key.pem")
    assert "certificate in PEM form" in cli("sources").error(Exit.USAGE)
    saved = "\ufeff# Zoë's CA\n" + (tmp_path / "cert.pem").read_text()
    (tmp_path / "ca.pem").write_text(saved, "utf-8", newline="\r\n")
    monkeypatch.setenv("BROKER_CA_FILE", "ca.pem")
    assert PROJECT in cli("sources").ok()


@pytest.mark.parametrize(
    "name",
    [
        "URL",
        "TOKEN",
        "TOKEN_FILE",
        "AUDIENCE",
        "CA_FILE",
        "ALLOW_PLAIN_HTTP",
        "IAP_TOKEN",
        "IAP_CLIENT_ID",
    ],
)
def test_a_clients_variable_is_not_taken_for_a_misspelt_setting(name, monkeypatch):
    before = config.load()
    monkeypatch.setenv(f"BROKER_{name}", "x")
    assert config.load() == before


def test_clients_and_help_import_nothing_heavy(minion):
    minion()
    script = """
import json, sys
from broker.cli import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as ended:
        assert not ended.code, sys.argv
print(*sys.modules, file=sys.stderr)
"""
    commands = [
        ["--help"],
        ["external"],
        *([verb, "web-1"] for verb in ("get", "why", "wait", "refresh")),
        *([noun] for noun in ("instances", "keys", "events", "sources", "webhooks")),
        ["guest-script"],
        ["salt", "engine"],
        ["salt", "masters"],
    ]
    done = subprocess.run(
        [sys.executable, "-c", script, json.dumps(commands)],
        input=json.dumps({"name": "web-1", "for": KEY}),
        env=os.environ,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    imported = set(done.stderr.splitlines()[-1].split())
    assert "broker.cli.external" in imported
    heavy = {"google.cloud", "google.auth", "sqlalchemy", "pydantic", "fastapi", "httpx", "rich"}
    assert imported & {*heavy, "broker.service", "broker.config"} == set()
