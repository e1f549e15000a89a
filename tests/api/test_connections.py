"""What a connection can cost before its token is known, and when its peer is slow."""

import http.client
import json
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest

from broker.api import connections

PROBE = b"GET /healthz HTTP/1.1\r\nHost: broker\r\n"


@pytest.fixture
def dial():
    with ExitStack() as sockets:

        def dial(broker, sent=b""):
            address = ("127.0.0.1", broker.settings["port"])
            peer = sockets.enter_context(socket.create_connection(address, timeout=30))
            with suppress(ConnectionError):
                peer.sendall(sent)
            return peer

        yield dial


def answer(peer):
    response = http.client.HTTPResponse(peer)
    response.begin()
    return response.status, response.read()


def is_closed(peer):
    """Waits for it, after any answer."""
    with suppress(ConnectionError):
        while peer.recv(65536):
            pass
    return True


def as_caller(token, line="GET /v1/sources", length=0):
    head = f"{line} HTTP/1.1\r\nHost: broker\r\nAuthorization: Bearer {token}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n".encode()


def test_a_head_is_bounded(broker, dial):
    assert answer(dial(broker, PROBE + b"Cookie: " + b"x" * 30_000 + b"\r\n\r\n"))[0] == 200
    for endless in (
        PROBE + b"Cookie: " + b"x" * 40_000,
        PROBE + b"a: b\r\n" * 200,
        b"GET /" + b"x" * 40_000,
    ):
        status, body = answer(dial(broker, endless))
        assert (status, json.loads(body)["code"]) == (431, "headers_too_large")
    trailers = PROBE + b"Transfer-Encoding: chunked\r\n\r\n0\r\nx: " + b"x" * 100_000
    assert is_closed(dial(broker, trailers))
    assert answer(dial(broker, b"\x16\x03\x01 no HTTP\r\n\r\n"))[0] == 400


def test_the_token_and_its_scope_are_checked_before_any_body_is_read(broker, dial):
    reader = broker.create_token("reader", "read")
    # No byte of these bodies is sent.
    for token, line, status in [
        ("bbt_wrong", "POST /v1/refresh", 401),
        ("bbt_wrong", "POST /v1/keys/approve", 401),
        ("bbt_wrong", "POST /tokens", 303),
        (reader, "PUT /v1/masters/salt-1", 403),
        (reader, "POST /tokens", 403),
        (reader, "POST /v1/refresh", 413),
    ]:
        assert answer(dial(broker, as_caller(token, line, 2**22)))[0] == status, line
    form = broker.client("bbt_wrong").post("/sign-in", data={"token": "x" * 100_000})
    assert form.status_code == 413
    tiny_values = broker.http.post("/v1/keys/approve", json={"keys": [{}] * 150_000})
    assert tiny_values.status_code == 413


def test_an_unfinished_request_is_dropped_and_an_idle_connection_is_kept(broker, dial, monkeypatch):
    assert connections.IDLE_SECONDS > 600
    idle = dial(broker, PROBE + b"\r\n")
    assert answer(idle)[0] == 200
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(connections, "BODY_SECONDS", 0.5)
    beginnings = [
        b"",
        PROBE,
        as_caller("bbt_wrong", "POST /v1/refresh", 100) + b"{",
        as_caller(broker.token, "POST /v1/refresh", 100) + b"{",
    ]
    assert all(map(is_closed, [dial(broker, beginning) for beginning in beginnings]))
    idle.sendall(PROBE + b"\r\n")
    assert answer(idle)[0] == 200
    idle.sendall(PROBE)
    assert is_closed(idle)


def test_pipelined_requests_do_not_pile_up(broker, dial):
    peer = dial(broker, (PROBE + b"\r\n") * 50)
    assert answer(peer)[0] == 200
    assert is_closed(peer)


def test_whoever_has_most_connections_loses_the_oldest(start_broker, dial, monkeypatch):
    monkeypatch.setattr(connections, "MAX_STRANGERS", 5)
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 20)
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 600)
    broker = start_broker()

    def served(request):
        peer = dial(broker, request)
        assert answer(peer)[0] == 200
        return peer

    master = served(as_caller(broker.token))
    strangers = [served(PROBE + b"\r\n") for _ in range(10)] + [dial(broker) for _ in range(30)]
    assert all(map(is_closed, strangers[:-5]))
    greedy = broker.create_token("greedy", "read")
    held = [served(as_caller(greedy)) for _ in range(40)]
    assert all(map(is_closed, held[:20]))

    master.sendall(as_caller(broker.token))
    assert answer(master)[0] == 200
    served(as_caller(broker.token))


def test_a_connection_counts_before_its_handshake(start_broker, dial, certify, monkeypatch):
    monkeypatch.setattr(connections, "MAX_STRANGERS", 5)
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 600)
    tls = certify()
    broker = start_broker(**tls)
    with broker.stalled():  # so that some are dropped in the same step that accepts them
        silent = [dial(broker) for _ in range(20)]
    assert all(map(is_closed, silent[:-5]))
    trusting = ssl.create_default_context(cafile=tls["tls_cert"])
    with trusting.wrap_socket(dial(broker), server_hostname="127.0.0.1") as peer:
        peer.sendall(PROBE + b"\r\n")
        assert answer(peer)[0] == 200
