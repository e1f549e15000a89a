"""Which addresses are refused. Nothing here dials any but the test's own receiver."""

import socket
from ipaddress import IPv6Address, ip_address, ip_network

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.errors import Problem
from broker.hooks import destinations
from tests.hooks.endpoints import Hook
from tests.support.broker import eventually
from tests.support.receiver import emit

EVERYTHING = [ip_network("0.0.0.0/0"), ip_network("::/0")]


def refusal(address, allowed=()):
    return destinations.refusal(ip_address(address), allowed)


def embeddings(address):
    teredo = IPv6Address(0x2001_0000_0808_0808 << 64 | int(address) ^ 0xFFFF_FFFF)
    six_to_four = IPv6Address(0x2002 << 112 | int(address) << 80 | 1)
    prefixes = ["::ffff:", "::ffff:0:", "::", "64:ff9b::", "64:ff9b:1::", "2600::200:5efe:"]
    return [teredo, six_to_four, *(f"{prefix}{address}" for prefix in prefixes)]


@pytest.fixture
def dns(monkeypatch):
    """The only names that resolve."""
    names, real = {"127.0.0.1": ["127.0.0.1"]}, socket.getaddrinfo

    def getaddrinfo(host, port, *_, **__):
        addresses = names.get(host.decode() if isinstance(host, bytes) else host, [host])
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [answer for address in addresses for answer in real(address, port, **numeric)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.mark.parametrize("address", ["8.8.8.8", "2600::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"])
def test_a_public_address_needs_no_setting(address):
    assert refusal(address) is None


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "192.0.0.192"),
        *("198.18.0.1", "240.0.0.1", "::1", "fd00::1", "fec0::1", "2001:db8::1"),
    ],
)
def test_any_other_needs_its_network_allowed(address):
    assert f'"{ip_network(address)}", to the setting webhooks.allow_networks' in refusal(address)
    assert refusal(address, [ip_network("10.9.0.0/16")])
    assert refusal(address, [ip_network(address)]) is None


@pytest.mark.parametrize(
    "address", ["169.254.0.9", "fe80::1", "fd20:ce::254", "0.0.0.0", "::", "224.0.0.1", "ff02::1"]
)
def test_some_are_refused_whatever_is_allowed(address):
    assert "always refused" in refusal(address, EVERYTHING)


@given(st.ip_addresses(network="169.254.0.0/16"), st.ip_addresses(network="10.0.0.0/8"))
def test_an_address_written_as_ipv6_is_judged_as_itself(link_local, private):
    for form in embeddings(link_local):
        assert "always refused" in refusal(form, EVERYTHING)
    for form in embeddings(private):
        assert str(private) in refusal(form, [ip_network("::/0")])
        assert refusal(form, EVERYTHING) is None


@given(st.sampled_from(["", "http://", "https://a:b@", "http://[", "http://xn--"]), st.text())
def test_any_text_is_a_usable_url_or_a_clear_refusal(start, rest):
    try:
        url = destinations.parse(start + rest)
    except Problem as problem:
        assert problem.code == "invalid_url"
    else:
        assert httpx.URL(destinations.redacted(str(url))).host == url.host


def test_a_refused_destination_is_a_422_that_names_the_setting(start_broker, dns):
    broker = start_broker()
    dns["intranet.test"] = ["10.0.0.7"]
    hosts = ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:7f00:1]", "[::1]", "intranet.test"]
    for host in [*hosts, "169.254.0.9"]:
        response = broker.http.post("/v1/webhooks", json={"url": f"http://a:hunter2@{host}/"})
        assert (response.status_code, response.json()["code"]) == (422, "destination_refused")
        assert "webhooks.allow_networks" in response.text
        assert "hunter2" not in response.text
    malformed = ["", "hooks.test/x", "ftp://x/", "http://", "http://a:hunter2/", "http://x:99999"]
    for url in [*malformed, "http://a b/", "http://a..b/", "http://x/\x00", "http://0177.0.0.1"]:
        response = broker.http.post("/v1/webhooks", json={"url": url})
        assert (response.status_code, response.json()["code"]) == (422, "invalid_url"), url
        assert "hunter2" not in response.text
    assert broker.get("/v1/webhooks") == {"webhooks": []}


def test_a_name_is_checked_again_when_it_is_dialled(start_broker, receiver, dns):
    broker = start_broker()
    hook = Hook(broker, receiver.url.replace("127.0.0.1", "hooks.test"))
    assert "doesn't resolve" in hook.do("test")["error"]

    dns["hooks.test"] = ["127.0.0.1"]
    emit(broker)
    assert "webhooks.allow_networks" in eventually(lambda: hook.view()["problem"])
    assert "webhooks.allow_networks" in hook.do("test")["error"]
    assert receiver.connections == []

    broker.restart(webhooks={"allow_networks": ["127.0.0.1/32"]})
    hook.until(lag=0)
    assert receiver.deliveries[0].headers["host"] == f"hooks.test:{receiver.port}"


def test_only_a_names_allowed_addresses_are_dialled(broker, receiver, dns):
    dns["hooks.test"] = ["127.0.0.2", "127.0.0.1"]
    with socket.create_server(("127.0.0.2", receiver.port)) as forbidden:
        assert Hook(broker, receiver.url.replace("127.0.0.1", "hooks.test")).do("test")["ok"]
        forbidden.setblocking(False)
        with pytest.raises(BlockingIOError):
            forbidden.accept()


def test_the_next_address_is_tried_when_one_is_down(start_broker, receiver, dns):
    broker = start_broker(webhooks={"allow_networks": ["127.0.0.0/8"]})
    dns["hooks.test"] = ["127.0.0.2", "127.0.0.1"]
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.2", receiver.port))
        assert Hook(broker, receiver.url.replace("127.0.0.1", "hooks.test")).do("test")["ok"]


def test_a_proxy_in_the_environment_is_not_used(broker, start_receiver, monkeypatch):
    proxy, receiver = start_receiver(), start_receiver()
    for variable in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.port}")
    monkeypatch.setenv("no_proxy", "")
    assert Hook(broker, receiver.url).do("test")["ok"]
    assert (len(receiver.deliveries), proxy.connections) == (1, [])
