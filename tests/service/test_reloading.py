"""SIGHUP, sent to a real `broker serve`."""

import json
import os
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.broker import (
    COMMAND,
    KEY,
    PROJECT,
    QUICK,
    SOURCE,
    STATUS,
    BrokerProcess,
    eventually,
    new_key,
)

LAB = SOURCE | {"project": "acme-lab"}


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, default=str)


class FromAFile(BrokerProcess):
    def start(self):
        self.file = self.log.with_name("broker.toml")
        self.save()
        with self.log.open("a") as log:
            self.process = subprocess.Popen([COMMAND, "serve"], stderr=log, cwd=self.log.parent)
        eventually(lambda: self.process.poll() is not None or self.logged("serving"), 120)
        return self

    def save(self, **changes):
        settings = (self.settings | changes).items()
        self.file.write_text("".join(f"{name} = {as_toml(value)}\n" for name, value in settings))

    def logged(self, words):
        lines = self.log.read_text().split("\n")[:-1]
        return [line for line in map(json.loads, lines) if words in line["event"]]

    def hang_up(self):
        """Gives the log's line about the outcome."""
        before = len(self.logged("reloaded"))
        os.kill(self.process.pid, signal.SIGHUP)
        return eventually(lambda: self.logged("reloaded")[before:])[0]

    def reload(self, **changes):
        self.save(**changes)
        return self.hang_up()


@pytest.fixture
def serve(cloud, database_url, tmp_path):
    base = {
        "database": database_url,
        "sources": [SOURCE],
        "compute": {"endpoint": cloud.url, **QUICK},
    }
    return lambda **more: FromAFile(tmp_path / "broker.log", **base | more)


def open_waits(broker):
    return [line for line in broker.http.get("/metrics").text.splitlines() if "waits" in line][-1]


def test_new_settings_apply_while_waits_and_connections_stay_open(serve, boot, cloud):
    strict = SOURCE | {"service_accounts": []}
    web, lab = boot(attributes={KEY: new_key()}), boot("lab-1", "acme-lab")
    with serve(sources=[strict]) as broker, ThreadPoolExecutor() as threads:
        broker.await_key(web, "held")
        waiting = threads.submit(broker.wait, STATUS, web)
        eventually(lambda: open_waits(broker).endswith(" 1.0"))
        with broker.client(broker.token) as http:
            connection = http.get("/readyz").extensions["network_stream"]

            outcome = broker.reload(sources=[SOURCE, LAB], trusted_proxies=["127.0.0.1"])

            assert outcome["changed"] == ["trusted_proxies", "sources"]
            headers = {"X-Forwarded-Proto": "https"}
            signed_in = http.post("/sign-in", data={"token": broker.token}, headers=headers)
            assert "Secure" in signed_in.headers["set-cookie"]
            assert signed_in.extensions["network_stream"] is connection
        broker.await_key(web, "approved")
        eventually(lambda: broker.instance(lab))
        cloud.publish(web, STATUS, "ready")
        assert waiting.result().json()["value"] == "ready"

        # A wait that nothing could answer any more is told so.
        waiting = threads.submit(broker.wait, STATUS, lab)
        eventually(lambda: open_waits(broker).endswith(" 1.0"))
        broker.reload(sources=[SOURCE])
        assert waiting.result().json() == broker.wait(STATUS, lab).json()
        assert not broker.logged("job failed")
        assert broker.stop() == 0


def test_wrong_settings_change_nothing_and_a_renewed_certificate_is_served(serve, certify):
    def projects(certificate):
        trust = ssl.create_default_context(cadata=certificate)
        with httpx.Client(verify=trust, headers=broker.http.headers, trust_env=False) as https:
            answer = https.get(f"{broker.url.replace('http:', 'https:')}/v1/sources")
        return [source["project"] for source in answer.json()["sources"]]

    files = certify()
    first = files["tls_cert"].read_text()
    with serve(**files) as broker:
        for cause, changes in {
            "Unknown setting prot": {"prot": 1},
            "nothing to watch": {"sources": []},
            "Only a restart can change database and port": {"port": 9, "database": "sqlite:///x"},
            "mismatch": {"tls_key": certify("other")["tls_key"]},
        }.items():
            assert cause in broker.reload(**{"sources": [LAB], **changes})["cause"]
        broker.file.write_text("port = ")
        assert "not valid TOML" in broker.hang_up()["cause"]
        assert projects(first) == [PROJECT]

        renewed = certify()["tls_cert"].read_text()
        assert broker.reload()["changed"] == []
        assert projects(renewed) == [PROJECT]
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            projects(first)


def test_a_google_caller_who_is_removed_loses_access_even_to_an_open_wait(serve, boot, cloud):
    account = f"master@{PROJECT}.iam.gserviceaccount.com"
    vm = boot(service_account=account)
    identity = (
        f"http://{vm.metadata_host}/computeMetadata/v1/instance/service-accounts/default/identity"
    )
    query, flavor = {"audience": "broker", "format": "full"}, {"Metadata-Flavor": "Google"}
    token = httpx.get(identity, params=query, headers=flavor, trust_env=False).text
    google = {"audience": "broker", "certs_url": f"{cloud.url}/oauth2/v1/certs"}
    callers = [{"email": account, "scope": "read"}]
    with (
        serve(google=google | {"callers": callers}) as broker,
        broker.client(token) as http,
        ThreadPoolExecutor() as threads,
    ):
        assert http.get("/v1/keys").status_code == 200
        wanted = {"for": STATUS, "project": vm.project, "zone": vm.zone, "name": vm.name}
        waiting = threads.submit(http.get, "/v1/wait", params=wanted)
        eventually(lambda: open_waits(broker).endswith(" 1.0"))
        broker.reload(google=google)
        assert http.get("/v1/keys").status_code == 403
        cloud.publish(vm, STATUS, "ready")
        assert waiting.result().status_code == 403
