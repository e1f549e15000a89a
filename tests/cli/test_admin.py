"""Tokens from any folder, the audit trail, long lists, and a proxy in front of the broker."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.auth import jwt

from broker.api import lists
from broker.cli.failures import Exit
from tests.support.broker import PROJECT


def test_in_another_folder_tokens_are_made_by_the_broker(cli, broker, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    [secret] = cli("token", "create", "ci", "--scope", "read", "--note", "Ticket 1").ok().split()
    assert broker.client(secret).get("/v1/keys").status_code == 200
    assert "ci" in cli("token", "list").ok().split()
    cli("token", "revoke", "ci", "--note", "Done").ok()
    assert broker.client(secret).get("/v1/keys").status_code == 401

    made, revoked = cli("events", "--since", "1h").ok().splitlines()
    assert "token.created" in made and "(Ticket 1)" in made and "(Done)" in revoked

    monkeypatch.delenv("BROKER_TOKEN")
    assert "--config" in cli("token", "create", "ci", "--scope", "read").error(Exit.DENIED)
    assert list(elsewhere.iterdir()) == []


def test_events_are_searched_and_exported(cli, broker, minion):
    minion("web-1"), minion("web-2")
    lines = cli("events", "--name", "web-2", "--since", "2020-01-01", "--json").ok().splitlines()
    assert lines and list(map(json.loads, lines)) == broker.events(name="web-2")
    assert cli("events", "--until", "1d").ok() == cli("events", "--actor", "nobody").ok() == ""
    assert "such as 2h" in cli("events", "--since", "lately").error(Exit.USAGE)


def test_a_list_of_many_pages_is_printed_as_one(cli, broker, minion, monkeypatch):
    assert cli("instances", "--json").json()["instances"] == []
    names = [minion(f"web-{number}").name for number in range(5)]
    monkeypatch.setattr(lists, "ITEMS_AT_ONCE", 2)
    printed = cli("instances", "--json").json()
    assert list(printed) == ["revision", "instances", "next"]
    assert [vm["name"] for vm in printed["instances"]] == names
    assert len(cli("instances").ok().splitlines()) == 6


def test_an_endpoint_is_edited(cli, broker, receiver):
    hook = cli("webhooks", "create", receiver.url, "--source", PROJECT, "--json").json()["id"]
    edited = cli("webhooks", "edit", hook, "--type", "key.held", "--json").json()
    assert (edited["types"], edited["sources"]) == (["key.held"], [PROJECT])
    edited = cli("webhooks", "edit", hook, "--all", "sources", "--json").json()
    assert (edited["types"], edited["sources"]) == (["key.held"], [])
    cli("webhooks", "edit", hook).error(Exit.USAGE)
    cli("webhooks", "edit", hook, "--all", "types", "--type", "key.held").error(Exit.USAGE)
    cli("webhooks", "pause", hook).ok()
    assert "nothing is sent yet" in cli("webhooks", "replay", hook, "--after", 0).err


def test_a_command_passes_identity_aware_proxy_with_a_broker_token(cli, broker, boot, monkeypatch):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            token = self.headers.get("Proxy-Authorization", "").removeprefix("Bearer ")
            allowed = token and jwt.decode(token, verify=False)["aud"] == "client-id"
            passed_on = {"Authorization": self.headers["Authorization"]}
            body = broker.http.get(self.path, headers=passed_on).content if allowed else b"No."
            self.send_response(200 if allowed else 401)
            self.end_headers()
            seen.append(token)
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    seen = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("BROKER_URL", f"http://127.0.0.1:{proxy.server_port}")
        assert "BROKER_IAP_CLIENT_ID" in cli("sources").error(Exit.UNREACHABLE)
        monkeypatch.setenv("BROKER_IAP_CLIENT_ID", "client-id")
        monkeypatch.setenv("GCE_METADATA_HOST", boot().metadata_host)
        assert PROJECT in cli("sources").ok()
        monkeypatch.setenv("GCE_METADATA_HOST", "127.0.0.1:9")
        monkeypatch.setenv("BROKER_IAP_TOKEN", seen[-1])
        assert PROJECT in cli("sources").ok()
        proxy.shutdown()
