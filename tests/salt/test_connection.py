"""How the engine talks to a broker: options, tokens, redirects, proxies and refresh requests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from broker.salt.engine.client import Broker
from broker.salt.engine.common import Problem
from broker.salt.engine.main import Engine
from broker.salt.engine.options import Options
from broker.salt.engine.refresh import Refresher
from tests.salt.records import pem, record
from tests.support.broker import free_port

GOOD = {"url": "https://broker.internal:8080", "token_file": "token", "name": "master"}


@pytest.fixture
def server():
    """Answers every request with `.answer`, and keeps them in `.requests`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            made.requests.append((self.path, self.headers["Authorization"], body))
            made.proxy_header = self.headers["Proxy-Authorization"]
            status, text = made.answer
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.requests, made.answer = [], (200, "{}")
        made.url = f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield made
        made.shutdown()


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text("first\n")
    return tmp_path / "token"


@pytest.fixture
def options(server, token_file):
    return Options.of({**GOOD, "url": server.url, "token_file": str(token_file)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"token": "secret"}, "'token' is no option.*token_file"),
        ({"url": ""}, "url must be"),
        ({"url": "broker.internal:8080"}, "url must be"),
        ({"url": "https://broker.internal:http"}, "url must be"),
        ({"url": "http://127.0.0.1@broker.internal"}, "url must be"),
        ({"url": "http://broker.internal"}, "allow_plain_http"),
        ({"url": "http://127.0.0.1.broker.internal"}, "allow_plain_http"),
        ({"allow_plain_http": "no"}, "true or false"),
        ({"sources": "acme-prod"}, "a list of names"),
        ({"rotate_seconds": "1h"}, "a number"),
        ({"reconcile_seconds": 0}, "1 or more"),
        ({"token_file": ""}, "either token_file or"),
        ({"audience": "broker"}, "either token_file or"),
        ({"ca_file": None}, "ca_file must be text"),
        ({"name": "../tokens"}, "set name"),
    ],
)
def test_a_wrong_option_is_named(change, words):
    with pytest.raises(Problem, match=words):
        Options.of({**GOOD, **change})


@pytest.mark.parametrize(
    "change",
    [
        {"url": "http://localhost:8080/"},
        {"url": "http://[::1]:8080"},
        {"url": "https://tools.internal/broker"},
        {"url": "http://broker.internal", "allow_plain_http": True},
    ],
)
def test_plain_http_is_for_loopback_unless_allowed(change):
    assert Options.of({**GOOD, **change}).url == change["url"]


@pytest.mark.parametrize("saved", ["tok", "tok\r\n", "\ufefftok\n", "\n  tok \t\n\n"])
def test_a_token_file_is_read_as_people_save_it(server, options, token_file, saved):
    token_file.write_text(saved, "utf-8", newline="")
    Broker(options).call("GET", "keys")
    assert server.requests[0][1] == "Bearer tok"


def test_a_second_token_passes_identity_aware_proxy(server, options, tmp_path, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_HOST", server.url.removeprefix("http://"))
    server.answer = (200, "12345")  # as the metadata server's token, and as the broker's JSON
    Broker(options._replace(iap_client_id="the-proxy")).call("GET", "keys")
    assert "/identity?audience=the-proxy" in server.requests[0][0]
    assert (server.requests[1][1], server.proxy_header) == ("Bearer first", "Bearer 12345")

    (tmp_path / "iap").write_text("saved\n")
    Broker(options._replace(iap_token_file=str(tmp_path / "iap"))).call("GET", "keys")
    assert server.proxy_header == "Bearer saved"


@pytest.mark.parametrize("saved", [b"", b"secret\nother", "secret".encode("utf-16")])
def test_an_ambiguous_token_is_neither_sent_nor_shown(server, options, token_file, saved):
    token_file.write_bytes(saved)
    with pytest.raises(Problem, match="broker token create") as caught:
        Broker(options).call("GET", "keys")
    assert "secret" not in str(caught.value)
    assert server.requests == []


def test_a_missing_token_file_is_named(options, token_file):
    token_file.unlink()
    with pytest.raises(Problem, match=f"can't read token_file.*{token_file}"):
        Broker(options).call("GET", "keys")


def test_a_new_token_waits_for_the_next_listing(server, options, token_file):
    broker = Broker(options)
    before = broker.headers()
    token_file.write_text("wider")
    assert broker.headers() == before
    broker.forget_credentials()
    assert broker.headers()["Authorization"] == "Bearer wider"


def test_the_token_is_read_again_when_refused(server, options, token_file):
    broker = Broker(options)
    server.answer = 401, '{"detail": "This token was revoked."}'
    with pytest.raises(Problem, match="401: 'This token was revoked"):
        broker.call("GET", "keys")
    token_file.write_text("second")
    server.answer = 200, "{}"
    broker.call("GET", "keys")
    assert [token for _, token, _ in server.requests] == ["Bearer first", "Bearer second"]


@pytest.mark.parametrize("saved", ["", "# nothing here", "-----BEGIN CERTIFICATE-----\nAAAA"])
def test_a_ca_file_without_a_certificate_never_means_the_public_authorities(
    options, tmp_path, saved
):
    (tmp_path / "ca.pem").write_text(saved)
    with pytest.raises(Problem, match="ca_file must hold a certificate"):
        Broker(options._replace(ca_file=str(tmp_path / "ca.pem"))).call("GET", "keys")


def test_a_redirect_is_not_followed(server, options):
    server.answer = 307, ""
    with pytest.raises(Problem, match="Redirects are not followed"):
        Broker(options).call("GET", "keys")
    assert len(server.requests) == 1


def test_an_ambient_proxy_is_not_used(options, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    assert Broker(options).call("GET", "keys") == {}


@pytest.mark.parametrize(
    ("answer", "words"),
    [((200, "<html>"), "is no broker"), ((502, "\x1b[2J\nBad gateway"), r"502: '\\x1b\[2J\\nBad")],
)
def test_a_strange_answer_gets_one_line(server, options, answer, words):
    server.answer = answer
    with pytest.raises(Problem, match=words):
        Broker(options).call("GET", "keys")


def refreshed(server):
    return [json.loads(body)["minion_id"] for _, _, body in server.requests]


def test_a_flood_of_invented_ids_is_cut_short_and_never_in_a_real_vms_way(server, options):
    refresher = Refresher(Broker(options))
    refresher.expect("web")
    for minion_id in [f"invented-{number}" for number in range(5000)] + ["web"] * 50:
        refresher.add(minion_id)
    refresher.known.step()
    assert refreshed(server) == ["web"]
    refresher.unknown.step()
    assert refreshed(server)[1:] == [f"invented-{number}" for number in range(10)]


@pytest.mark.parametrize(("status", "asked"), [(503, "abca"), (422, "abc")])
def test_a_failed_refresh_request_loses_no_other(server, options, status, asked):
    refresher = Refresher(Broker(options))
    for minion_id in "abc":
        refresher.expect(minion_id)
        refresher.add(minion_id)
    server.answer = (status, "{}")
    with pytest.raises(Problem):
        refresher.known.step()
    server.answer = (202, "{}")
    refresher.known.step()
    assert refreshed(server) == list(asked)


def test_a_repair_that_fails_is_tried_again(folders, options):
    engine = Engine(folders, options)
    engine.take([record("approved", "A", 1)], revision=1)
    (folders.pki / "minions/web").unlink()
    engine.hear("salt/key", {"id": "web", "act": "delete"})
    away = folders.pki.rename(folders.pki.with_name("away"))
    with pytest.raises(FileNotFoundError):
        engine.repairs.step()
    away.rename(folders.pki)
    engine.repairs.step()
    assert list(folders.files()) == ["minions/web"]


@pytest.mark.parametrize(
    ("tag", "data", "refreshes", "repairs"),
    [
        ("salt/auth", {"id": "web", "act": "pend"}, 1, 1),
        ("salt/auth", {"id": "web", "result": False}, 1, 1),  # rejected, on 3006
        ("salt/auth", {"id": "web", "act": "accept"}, 0, 0),
        ("salt/key", {"id": "web", "act": "delete"}, 0, 1),
        ("salt/key", {"id": "web", "act": "accept", "pub": pem("B")}, 0, 1),
        ("salt/key", {"id": "web", "act": "accept", "pub": pem("A")}, 0, 0),
        ("salt/job/1/ret/web", {"id": "web"}, 0, 0),
        ("salt/auth", {"id": "web*", "act": "pend"}, 0, 0),
        ("salt/auth", {"id": ["web"], "act": "pend"}, 0, 0),
    ],
)
def test_which_events_cause_work(folders, server, options, tag, data, refreshes, repairs):
    engine = Engine(folders, options)
    engine.take([record("approved", "A", 1)], revision=1)
    (folders.pki / "minions/web").unlink()
    for minion_id in ("web", "web*", "other"):
        engine.refresher.expect(minion_id)
    engine.hear(tag, data)
    engine.hear("salt/auth", {"id": "other", "act": "pend"})  # so that no queue is empty
    engine.refresher.known.step()
    engine.repairs.step()
    assert refreshed(server) == ["web"] * refreshes + ["other"]
    assert list(folders.files()) == ["minions/web"] * repairs
