"""The adapter for Compute, checked against Google's own client."""

import asyncio
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import google.auth
import httpx
import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import compute_v1

from broker import config
from broker.pollers import replies
from broker.pollers.compute import Compute, ComputeError
from tests.support.broker import KEY, PROJECT


def listing(compute, project=PROJECT):
    return asyncio.run(compute.list_page(project, {}, "", detailed=True))


@contextmanager
def answering(body, tls=None):
    """A server that gives every request this body. Yields its port, and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = httpx.URL(self.path)
            # These two only shorten the reply.
            query = {k: v for k, v in url.params.items() if k not in ("fields", "prettyPrint")}
            requests.append((url.path, query, self.headers["x-goog-api-version"]))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


def both_clients(url):
    options = {"api_endpoint": url}
    googles = compute_v1.InstancesClient(credentials=AnonymousCredentials(), client_options=options)
    return Compute(config.Compute(endpoint=url)), googles


def test_each_call_is_the_one_that_googles_client_makes():
    body = b'{"creationTimestamp": "2026-11-03T10:31:05.869-08:00"}'
    with answering(body) as (port, requests):
        ours, googles = both_clients(f"http://127.0.0.1:{port}")
        project, zone, name = "example.com:lab", "us-east1-b", "web-1"
        vm = {"project": project, "zone": zone, "instance": name}
        asyncio.run(ours.list_page(project, {"salt": "minion"}, "a+b=", detailed=False))
        asyncio.run(ours.get(project, zone, name))
        asyncio.run(ours.read(project, zone, name, None))
        asyncio.run(ours.read(project, zone, name, KEY))
        page = {"filter": '(labels.salt = "minion")', "page_token": "a+b="}
        googles.aggregated_list({"project": project, **page})
        googles.get(vm)
        googles.get_guest_attributes({**vm, "query_path": ""})
        googles.get_guest_attributes({**vm, "variable_key": KEY})
    assert len(requests) == 8
    assert requests[:4] == requests[4:]


def test_the_field_masks_lose_no_fact_of_the_vm_that_googles_client_gets(cloud, boot):
    vm = boot(group="web", template="v1")
    ours, googles = both_clients(cloud.url)
    whole = googles.get(project=vm.project, zone=vm.zone, instance=vm.name)
    expected = replies.instance(vm.project, vm.zone, compute_v1.Instance.to_json(whole).encode())
    assert (expected.instance_id, expected.group) == (vm.instance_id, "web")
    assert listing(ours).facts == [expected]
    assert asyncio.run(ours.get(vm.project, vm.zone, vm.name)) == expected


def test_a_workloads_client_certificate_is_presented(certify, tmp_path, monkeypatch):
    server, client = certify("server"), certify("client")
    workload = {"cert_path": str(client["tls_cert"]), "key_path": str(client["tls_key"])}
    (tmp_path / "certs.json").write_text(json.dumps({"cert_configs": {"workload": workload}}))
    monkeypatch.setenv("GOOGLE_API_CERTIFICATE_CONFIG", str(tmp_path / "certs.json"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(server["tls_cert"]))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(google.auth, "default", lambda *_: (AnonymousCredentials(), None))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client["tls_cert"])
    tls.load_cert_chain(server["tls_cert"], server["tls_key"])
    tls.verify_mode = ssl.CERT_REQUIRED
    with answering(b"{}", tls) as (port, _):
        settings = config.Compute(endpoint=f"https://127.0.0.1:{port}")
        assert listing(Compute(settings)).vms == {}
        assert Compute(config.Compute()).endpoint == "https://compute.mtls.googleapis.com"
        monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "false")
        assert Compute(config.Compute()).endpoint == "https://compute.googleapis.com"
        with pytest.raises(ComputeError):
            listing(Compute(settings))


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"items":{"zones/z":{"instances":[{}]}}}'])
def test_a_reply_that_is_no_listing_is_a_fault_and_not_an_empty_project(body):
    with answering(body) as (port, _), pytest.raises(ComputeError, match="No usable answer"):
        listing(Compute(config.Compute(endpoint=f"http://127.0.0.1:{port}")))


@pytest.mark.parametrize("code", [b"UNREACHABLE", b"PARTIAL_SUCCESS"])
def test_a_zone_with_a_warning_may_lack_vms(code):
    body = b'{"items":{"zones/us-east1-b":{"warning":{"code":"%b"}}}}' % code
    assert replies.page("p", body, detailed=False).unreachable == {"us-east1-b"}
