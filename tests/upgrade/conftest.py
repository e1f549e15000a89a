"""A site that the previous release made, with that release's own code from git history."""

import json
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support import broker, receiver
from tests.support.broker import KEY, PROJECT, QUICK, STATUS, eventually, new_key, path_of
from tests.support.ssh import new_host_key

RELEASE = "2680f64"  # 0.2.0
CLONE = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with that release's files."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=CLONE, capture_output=True)
    if archive.returncode:
        pytest.fail(f"This needs a clone that has commit {RELEASE}. Run `git fetch --unshallow`.")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


class UpgradedBroker(broker.BrokerProcess):
    """Runs whichever release is in the folder `code`, always on the same settings."""

    def __init__(self, code, log, **settings):
        self.code, self.folder, self.token = code, log.parent, ""
        super().__init__(log, **settings)

    def spawn(self, *arguments, token=None, **options):
        variables = {
            f"BROKER_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in self.settings.items()
        }
        variables |= {"PYTHONPATH": str(self.code), "GCE_METADATA_HOST": "127.0.0.1:9"}
        variables |= {"BROKER_URL": self.url, "BROKER_TOKEN": token or self.token}
        command = [sys.executable, broker.COMMAND, *arguments]
        return subprocess.Popen(command, env=variables, cwd=self.folder, text=True, **options)

    def command(self, *arguments, token=None):
        process = self.spawn(
            *arguments, token=token, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        return output

    def create_token(self, name, scope):
        return self.command("token", "create", name, "--scope", scope).strip()

    def start(self):
        with self.log.open("a") as log:
            self.process = self.spawn("serve", stderr=log)
        eventually(self._is_ready, 120)
        return self


class Site(ExitStack):
    """Has a key in every state, a webhook, and a revoked token."""

    def __init__(self, released, folder, cloud, boot, database):
        super().__init__()
        self.cloud, self.boot = cloud, boot
        self.broker = UpgradedBroker(
            released,
            folder / "broker.log",
            database=database,
            sources=[broker.SOURCE],
            compute={"endpoint": cloud.url, **QUICK},
            webhooks=receiver.LOOPBACK,
        )

    def fill(self):
        http = self.enter_context(self.broker).http
        self.receiver = self.enter_context(receiver.Receiver())
        self.hook = http.post("/v1/webhooks", json={"url": self.receiver.url}).json()
        self.salt_token, self.revoked_token = (
            http.post("/v1/tokens", json={"name": name, "scope": "salt"}).json()["token"]
            for name in ("masters", "retired")
        )
        http.delete("/v1/tokens/retired").raise_for_status()

        self.vms = {}
        for name in ("approved", "rejected", "banned", "deleted", "stopped", "rekeyed"):
            self.add(name, "approved")
        for name in ("held", "waived", "refused"):
            self.add(name, "held", age_seconds=86400)
        actions = {"rejected": "reject", "banned": "ban", "waived": "approve", "refused": "reject"}
        for name, action in actions.items():
            [key] = self.broker.keys(self.vms[name])
            self.broker.act(self.vms[name], action, key["fingerprint"]).raise_for_status()
        self.cloud.delete(self.vms["deleted"])
        self.cloud.stop(self.vms["stopped"])
        self.cloud.publish(self.vms["rekeyed"], KEY, new_key())
        self.broker.await_key(self.vms["deleted"], "revoked")
        self.broker.await_key(self.vms["rekeyed"], "held")
        eventually(lambda: self.broker.instance(self.vms["stopped"])["status"] == "TERMINATED")
        return self

    def add(self, name, state, **spec):
        attributes = {KEY: new_key(), STATUS: "ready", "hostkeys/ssh-ed25519": new_host_key()}
        attributes |= {"bootstrap/error": "", "app/motd": "nul \0 and ☃"}
        self.vms[name] = self.boot(name, attributes=attributes, external_ip="203.0.113.7", **spec)
        self.broker.await_key(self.vms[name], state)
        return self.vms[name]

    def upgrade_broker(self):
        self.broker.command("db", "backup", "before.db")
        self.broker.stop()
        self.broker.code = CLONE
        self.broker.start()

    def read_again(self):
        """Have the running release judge every VM by what it publishes now."""
        for vm in self.cloud.instances(PROJECT):
            place = {"project": vm.project, "zone": vm.zone, "name": vm.name}
            self.broker.http.post("/v1/refresh", json=place).raise_for_status()

    def decisions(self):
        fields = ("state", "minion_id", "public_key", "decided_by", "revision")
        keys = self.broker.keys()
        return {(key["name"], key["fingerprint"]): [key[f] for f in fields] for key in keys}

    def stages(self):
        found = self.broker.get("/v1/instances")["instances"]
        return {vm["name"]: (vm["stage"], vm["flags"]) for vm in found}

    @contextmanager
    def always_ready(self, *vms):
        """Fails if, whenever the broker answers, one of these VMs is anything else."""
        seen, done = set(), threading.Event()

        def watch():
            while not done.wait(0.2):
                with suppress(httpx.TransportError):
                    answers = [self.broker.http.get(path_of(vm)) for vm in vms]
                    shown = [answer.json() for answer in answers if answer.status_code != 503]
                    seen.update((vm.get("name"), vm.get("stage")) for vm in shown)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        assert seen == {(vm.name, "ready") for vm in vms}

    def check_webhook(self):
        """It has had every event, in order, signed with the secret that it began with."""
        events = self.broker.events()
        assert [event["revision"] for event in events] == list(range(1, len(events) + 1))
        due = [e for e in events if not e["type"].startswith(("token.", "webhook."))]
        due = [event for event in due if event["revision"] > self.hook["cursor"]]
        eventually(lambda: due[-1]["revision"] in self.receiver.revisions)
        got = {d.revision: d.verify(self.hook["secret"]) for d in list(self.receiver.deliveries)}
        assert list(got.values())[: len(due)] == due


@pytest.fixture
def site(released, tmp_path, cloud, boot, database_url):
    with Site(released, tmp_path, cloud, boot, database_url) as site:
        yield site.fill()
    assert "Traceback" not in site.broker.log.read_text()
