"""Builds the Dockerfile with buildah, and runs the image as the Compose file says.

No base image can be pulled here, so the boots' own system, which has Python, stands in for it.
systemd-nspawn stands in for Docker's engine.
"""

import json
import os
import re
import signal
import ssl
import subprocess
import sysconfig
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from google.auth import jwt

from tests.deploy.files import DOCKERFILE, ROOT, services, write_settings
from tests.support.broker import KEY, eventually, free_port, new_key
from tests.support.host import copy_clone
from tests.support.receiver import Receiver, answer
from tests.support.salt import key_pair
from tests.support.tools import HOME, disk_image, tool, wheels

pytestmark = pytest.mark.timeout(900)

POLICY = {"default": [{"type": "insecureAcceptAnything"}]}


class Image:
    def __init__(self, folder):
        self._folder = folder
        (folder / "policy.json").write_text(json.dumps(POLICY))
        (folder / "empty.conf").touch()
        policy = f"--signature-policy={folder}/policy.json"
        [base] = set(re.findall(r"(?m)^FROM (\S+)", DOCKERFILE))
        draft = self._buildah("from", policy, "scratch")
        root = Path(self._buildah("mount", draft))
        subprocess.run(["cp", "--archive", f"{disk_image()}/.", root], check=True)
        (root / "usr/local/bin/python").symlink_to("/opt/python/bin/python")
        (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        self._buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", draft)
        self._buildah("commit", policy, "--rm", "--format=docker", draft, base)

        copy_clone(folder / "clone")
        options = ["--pull-never", "--format=docker", f"--volume={wheels()}:/wheels:ro"]
        self._buildah("build", policy, *options, "--tag=broker", folder / "clone")
        self.config = json.loads(self._buildah("inspect", "broker"))["Docker"]["config"]
        self.root = self._buildah("mount", self._buildah("from", policy, "--pull-never", "broker"))

    def _buildah(self, *arguments):
        storage = [f"--root={self._folder}/storage", f"--runroot={self._folder}/run"]
        storage += ["--storage-driver=overlay", f"--registries-conf={self._folder}/empty.conf"]
        done = subprocess.run(
            [tool("buildah"), *storage, *arguments],
            env=os.environ | {"BUILDAH_ISOLATION": "chroot"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


class Container:
    """One of Compose's services. `variables` are added to its own."""

    def __init__(self, image, service, mounts=(), **variables):
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        self._config, self._service = image.config, service
        variables = service["environment"] | variables | {"GCE_METADATA_HOST": "127.0.0.1:9"}
        variables |= {"GCE_METADATA_IP": "127.0.0.1:9"}
        mounts = [*mounts, *(f"{m['source']}:{m['target']}" for m in service.get("volumes", []))]
        for mount in service.get("volumes", []):  # Docker makes its mount points too
            Path(image.root + mount["target"]).touch()
        self._run = [tool("systemd-nspawn"), "--quiet", "--register=no", "--keep-unit", "--pipe"]
        self._run += ["--resolv-conf=off", "--timezone=off", "--kill-signal=SIGTERM"]
        self._run += ["--read-only", "--drop-capability=all", "--no-new-privileges=yes"]
        self._run += [f"--directory={image.root}", f"--chdir={image.config['WorkingDir']}"]
        self._run += [f"--user={image.config['User'].partition(':')[0]}"]
        self._run += [f"--tmpfs={path}:uid=10001,mode=0700" for path in image.config["Volumes"]]
        self._run += [f"--bind-ro={mount}" for mount in mounts]
        self._run += [f"--setenv={each}" for each in image.config["Env"]]
        self._run += [f"--setenv={name}={value}" for name, value in variables.items()]

    def _command(self, *words):
        return [*self._run, f"--machine=broker-{os.urandom(4).hex()}", "--", *words]

    def run(self, *words):
        command = self._command(*words)
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def is_healthy(self):
        return self.run(*self._config["Healthcheck"]["Test"][1:]).returncode == 0

    @contextmanager
    def up(self):
        words = [*self._config["Entrypoint"], *(self._service["command"] or self._config["Cmd"])]
        with subprocess.Popen(self._command(*words), stdin=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: process.poll() is not None or self.is_healthy(), 120)
                assert process.poll() is None
                yield
            finally:
                process.send_signal(signal.SIGTERM)
        assert process.returncode == 0
        assert not self.is_healthy()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    # These mounts are this process's own. The second is for the child that buildah starts with
    # an empty environment, which would not find the libraries that were unpacked beside it.
    machine = sysconfig.get_config_var("MULTIARCH")
    system = f"/usr/lib/{machine}"
    layers = ":".join(map(str, [system, *(HOME / "image-builder").glob(f"**/lib/{machine}")]))
    mounts = {folder: ["-t", "tmpfs"], system: ["-t", "overlay", "-o", f"lowerdir={layers}"]}
    with ExitStack() as stack:
        for target, options in mounts.items():
            if target == folder or ":" in layers:
                subprocess.run(["mount", *options, "none", target], check=True)
                stack.callback(subprocess.run, ["umount", "--lazy", target], check=True)
        yield Image(folder)


def composed(folder, **variables):
    """The service `broker`, as Compose would start it from that folder."""
    options = [f"--file={ROOT}/docker-compose.yml", f"--project-directory={folder}"]
    return services(*options, **variables)["broker"]


def test_the_composed_broker_approves_a_key(image, tmp_path, cloud, boot, postgres):
    port = free_port()
    write_settings(tmp_path / "broker.toml", cloud.url, port=port)
    container = Container(image, composed(tmp_path), BROKER_DATABASE=postgres.new_database())
    vm = boot(attributes={KEY: new_key()})
    with container.up():
        token = container.run("broker", "token", "create", "admin", "--scope", "admin").stdout
        headers = {"Authorization": f"Bearer {token.strip()}"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers) as http:
            wanted = {"for": "key", "project": vm.project, "zone": vm.zone, "name": vm.name}
            assert http.get("/v1/wait", params=wanted, timeout=90).status_code == 200
            assert "<html" in http.get("/", follow_redirects=True).text  # the templates came along
    assert container.run("id", "-u").stdout == "10001\n"
    assert container.run("broker", "guest-script").stdout.startswith("#!/bin/sh")


def test_compose_hands_the_broker_google_credentials(image, tmp_path, certify):
    account, files, key_file = "broker@acme.iam.gserviceaccount.com", certify(), tmp_path / "k.json"
    key = {"type": "service_account", "client_email": account, "private_key": key_pair()[0]}
    key_file.write_text(json.dumps(key | {"token_uri": "https://127.0.0.1:9/"}))
    key_file.chmod(0o400)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*files.values())
    with Receiver(otherwise=answer(403), tls=tls) as compute:
        write_settings(tmp_path / "broker.toml", f"https://127.0.0.1:{compute.port}")
        container = Container(
            image,
            composed(tmp_path, GOOGLE_CREDENTIALS_FILE="./k.json"),
            [f"{files['tls_cert']}:/tmp/authority.pem"],
            REQUESTS_CA_BUNDLE="/tmp/authority.pem",
            BROKER_DATABASE="sqlite:///broker.db",
        )
        assert "whose number is 10001" in container.run("broker", "serve").stderr
        os.chown(key_file, 10001, -1)
        container.run("broker", "doctor")
    token = compute.deliveries[0].headers["authorization"].removeprefix("Bearer ")
    assert jwt.decode(token, verify=False)["iss"] == account


def test_the_composed_demo_runs(image):
    with Container(image, services("--profile=demo")["demo"]).up():
        assert httpx.get("http://127.0.0.1:8081/readyz").is_success
