"""Real Salt masters and minions on loopback, each in a folder and a process group of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from broker.salt import bundle
from tests.support import broker
from tests.support.tools import salt_bin

# Without these, Salt asks DNS and the cloud's metadata server about the host.
QUIET = {"enable_fqdns_grains": False, "metadata_server_grains": False, "enable_gpu_grains": False}

# As the guest script sets them.
RETRIES = {"rejected_retry": True, "acceptance_wait_time": 0.5, "acceptance_wait_time_max": 5}

RECORDER = """
import json, time, salt.utils.event

def start(path):
    bus = salt.utils.event.get_master_event(dict(__opts__), __opts__["sock_dir"])
    with open(path, "a", buffering=1) as out:
        print(json.dumps({"tag": "recording", "data": {}, "at": time.time()}), file=out)
        for event in bus.iter_events(full=True):
            print(json.dumps({**event, "at": time.time()}, default=str), file=out)
"""

# One long-lived client, since the `salt` command spends a second on its imports.
CLIENT = """
import json, sys, salt.client

client = salt.client.LocalClient(sys.argv[1])
for line in sys.stdin:
    ids, function, arguments, timeout = json.loads(line)
    answers = client.cmd(ids, function, arguments, tgt_type="list", timeout=timeout,
                         gather_job_timeout=1)
    print("answer", json.dumps(answers or {}), flush=True)
"""

# Real sign-ins, without the cost of starting a minion for each.
SIGN_IN = """
import json, sys, salt.config, salt.crypt

opts = salt.config.minion_config(sys.argv[1])
opts["master_uri"] = f"tcp://127.0.0.1:{opts['master_port']}"
for line in sys.stdin:
    for minion_id in json.loads(line):
        salt.crypt.SAuth({**opts, "id": minion_id}).sign_in()
    print("answer null", flush=True)
"""

# A minion's own request for its pillar, with whatever grains and pillar it likes to send.
PILLAR = """
import json, sys, salt.config, salt.pillar

opts = salt.config.minion_config(sys.argv[1])
opts["master_uri"] = f"tcp://127.0.0.1:{opts['master_port']}"
for line in sys.stdin:
    grains, sent = json.loads(line)
    request = salt.pillar.RemotePillar(opts, grains, opts["id"], "base", pillar_override=sent)
    print("answer", json.dumps(request.compile_pillar()), flush=True)
"""


eventually = partial(broker.eventually, seconds=90)  # Salt is slow to start on a busy machine


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def key_pair():
    """(private, public), as PEM text."""
    key = rsa.generate_private_key(65537, 2048)
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private.decode(), broker.pem_of(key.public_key())


def write_config(path, settings):
    """Block YAML at the top level, where the guest script looks for settings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in settings.items()))


class Daemons:
    """Salt programs that share a root folder, and are ended together."""

    def __init__(self, version):
        self.version = version
        self.bin = salt_bin(version)
        # Short, because a socket's path holds 107 bytes.
        self.root = Path(tempfile.mkdtemp(prefix="salt-"))
        self.config = self.root / "etc/salt"
        self.environment = dict(os.environ)
        self.processes = []
        self.script = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log()[-4000:])  # shown when a test fails
        shutil.rmtree(self.root, ignore_errors=True)

    def spawn(self, *command, **options):
        with (self.root / "output").open("a") as output:
            options = {"stdout": output, "stderr": output, "cwd": self.root, **options}
            process = subprocess.Popen(
                command, env=self.environment, start_new_session=True, **options
            )
        self.processes.append(process)
        return process

    def daemon(self, program):
        return self.spawn(self.bin / program, "-c", self.config)

    def command(self, program, *arguments):
        command = [self.bin / program, "-c", self.config, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=90)

    def ask(self, script, config, question):
        """Put a question to a script that stays running in Salt's Python."""
        if not self.script:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            python = self.bin / "python"
            self.script = self.spawn(python, "-c", script, self.config / config, **pipes)
        print(json.dumps(question), file=self.script.stdin, flush=True)
        for line in self.script.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        raise AssertionError(f"The script has ended:\n{self.log()}")

    def stop(self):
        self.script = None
        while self.processes:
            with self.processes.pop() as process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    @contextmanager
    def frozen(self):
        os.killpg(self.processes[0].pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.processes[0].pid, signal.SIGCONT)

    def log(self):
        output = self.root / "output"
        return output.read_text() if output.exists() else ""


class Master(Daemons):
    """`engine` holds the engine's options, with `token` in place of a file; None leaves it out."""

    def __init__(self, version, engine=None, **settings):
        super().__init__(version)
        self.name = self.root.name
        self.port, self.publish_port = broker.free_port(), broker.free_port()
        self.pki = self.config / "pki/master"
        self.token_file = self.config / "broker.token"
        self.settings = {
            "id": self.name,
            "root_dir": str(self.root),
            "user": Path(self.root).owner(),
            "interface": "127.0.0.1",
            "ret_port": self.port,
            "publish_port": self.publish_port,
            "pki_dir": "/etc/salt/pki/master",
            "cachedir": "/cache",
            "sock_dir": "/run",
            "worker_threads": 1,
            "loop_interval": 1,
            "file_roots": {"base": []},
            "pillar_roots": {"base": []},
            "engines_dirs": [str(self.config / "engines")],
            **QUIET,
        }
        (self.config / "engines").mkdir(parents=True)
        (self.config / "engines/bootstrap_broker.py").write_text(bundle.engine())
        (self.config / "engines/recorder.py").write_text(RECORDER)
        self.configure(engine, **settings)

    def serve_pillar(self, folder):
        """Turn on the pillar module as the manual says, with the pillar files in `folder`."""
        (modules := self.config / "pillar_modules").mkdir()
        (modules / "bootstrap_broker.py").write_text(bundle.pillar())
        self.settings.update(
            pillar_dirs=[str(modules)],
            ext_pillar=[{"bootstrap_broker": {}}],
            ext_pillar_first=True,
            pillar_roots={"base": [str(folder)]},
        )
        write_config(self.config / "master", self.settings)
        return self

    def configure(self, engine=None, **settings):
        engines = [{"recorder": {"path": str(self.root / "events")}}]
        if engine is not None:
            engine = dict(engine)
            if "token" in engine:
                self.token_file.write_text(engine.pop("token") + "\n")
                engine["token_file"] = str(self.token_file)
            engines.append({"bootstrap_broker": engine})
        self.settings.update(settings, engines=engines)
        write_config(self.config / "master", self.settings)

    def start(self):
        if self.settings["user"] != self.root.owner():
            for folder in ("var/log/salt", "var/run", "run", "cache", self.pki):
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            (self.root / "var/log/salt/master").touch()
            for path in (self.root, *self.root.rglob("*")):
                shutil.chown(path, self.settings["user"])
        started = len(self.events("recording"))
        self.daemon("salt-master")
        eventually(lambda: self.listens(self.port) and len(self.events("recording")) > started)
        return self

    def listens(self, port):
        return listening(port, self.settings["interface"])

    def stop(self):
        super().stop()
        eventually(lambda: not self.listens(self.port) and not self.listens(self.publish_port))

    def key(self, minion_id, folder="minions"):
        with suppress(FileNotFoundError):
            return (self.pki / folder / minion_id).read_text().strip()

    def put_key(self, minion_id, public_key, folder="minions"):
        (self.pki / folder).mkdir(parents=True, exist_ok=True)
        (self.pki / folder / minion_id).write_text(public_key, newline="")

    def events(self, tag, **fields):
        path = self.root / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []  # whole lines only
        tagged = (json.loads(line) for line in lines if f'"tag": "{tag}"' in line)
        return [event for event in tagged if fields.items() <= event["data"].items()]

    def rotations(self):
        return len(self.events("key", rotate_aes_key=True))

    def job(self, minion_ids, function, *arguments, timeout=3):
        return self.ask(CLIENT, "master", [minion_ids, function, arguments, timeout])

    def starts(self, minion_id):
        return self.events(f"salt/minion/{minion_id}/start")

    def pings(self, *minion_ids):
        return self.job(minion_ids, "test.ping") == dict.fromkeys(minion_ids, True)


def form_cluster(masters, folder):
    """Have masters of Salt 3008 that are not yet started share their keys and cache in `folder`."""
    addresses = [f"127.0.0.{number + 1}" for number in range(len(masters))]
    pool_port = broker.free_port()
    for name in ("pki", "cache"):
        (folder / name).mkdir()
    for master, address in zip(masters, addresses, strict=True):
        master.name, master.pki = address, folder / "pki"
        (master.root / "cache").symlink_to(folder / "cache")
        master.settings.update(
            id=address,
            interface=address,
            cluster_id="test",
            cluster_peers=[other for other in addresses if other != address],
            cluster_pki_dir=str(master.pki),
            cluster_pool_port=pool_port,
        )
        write_config(master.config / "master", master.settings)


def minion_settings(master):
    """What a minion needs here, beyond what the guest script sets."""
    quick = {"random_reauth_delay": 1, "recon_default": 100, "recon_max": 500}
    return {"master_port": master.port, "sock_dir": "/run", **quick, **QUIET}


class Minion(Daemons):
    """A minion that was set up by hand, with a key pair but no VM."""

    def __init__(self, master, minion_id, /, **more):
        super().__init__(master.version)
        self.id = minion_id
        settings = {
            "root_dir": str(self.root),
            "user": self.root.owner(),
            "id": minion_id,
            "master": master.settings["interface"],
            **RETRIES,
        }
        write_config(self.config / "minion", settings | minion_settings(master) | more)
        private_key, public_key = key_pair()
        self.public_key = public_key.strip()
        pki = self.config / "pki/minion"
        pki.mkdir(parents=True)
        (pki / "minion.pem").write_text(private_key)
        (pki / "minion.pub").write_text(public_key)

    def start(self):
        self.daemon("salt-minion")
        return self

    def signs_in(self):
        """One attempt, which leaves the key on the master as any minion's would."""
        return self.command("salt-call", "test.ping").returncode == 0

    def sign_in_as(self, *minion_ids):
        self.ask(SIGN_IN, "minion", minion_ids)

    def pillar(self, grains=None, sent=None):
        return self.ask(PILLAR, "minion", [grains or {}, sent or {}])
