"""Host keys for tests, and a real sshd and ssh on loopback."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.support.broker import COMMAND, eventually, free_port, path_of
from tests.support.tools import tool

ED25519 = "ssh-ed25519"
HOST_KEY = f"hostkeys/{ED25519}"
USER = "deploy"


def bare(private_key):
    """As Google's guest agent publishes it."""
    line = private_key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return line.decode().split()[1]


def new_host_key():
    return bare(ed25519.Ed25519PrivateKey.generate())


def await_host_keys(broker, vm, state):
    def in_state():
        response = broker.http.get(f"{path_of(vm)}/host-keys")
        return response.is_success and response.json()["state"] == state and response.json()

    return eventually(in_state)


def generate(file, kind="ed25519"):
    """Writes a key pair, and returns the type and the bare base64 of its public half."""
    subprocess.run([tool("ssh-keygen"), "-q", "-N", "", "-t", kind, "-f", file], check=True)
    return tuple(Path(f"{file}.pub").read_text().split()[:2])


def ssh(broker, host, identity, *options, user=USER, command="echo hello"):
    """Set up as docs/ssh.md says. It never prompts."""
    settings = [
        *options,
        f"KnownHostsCommand={COMMAND} known-hosts %H",
        "StrictHostKeyChecking=yes",
        "UserKnownHostsFile=/dev/null",
        "BatchMode=yes",
    ]
    arguments = ["-F", "none", "-i", identity, "-l", user, *(f"-o{each}" for each in settings)]
    return subprocess.run(
        [tool("ssh"), *arguments, host, command],
        env=os.environ | {"BROKER_URL": broker.url, "BROKER_TOKEN": broker.token},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def ansible(broker, folder, *arguments, program="ansible", options="", **variables):
    """With the inventory script of docs/ssh.md, and `folder` for a home."""
    script = folder / "inventory.sh"
    script.write_text(f'#!/bin/sh\nexec {COMMAND} inventory {options} "$@"\n')
    script.chmod(0o755)
    connections = Path(tempfile.mkdtemp())  # a socket's path must be short
    environment = {
        "PATH": f"{tool('ssh').parent}:/usr/bin:/bin",
        "HOME": str(folder),
        "LC_ALL": "C.UTF-8",
        "BROKER_URL": broker.url,
        "BROKER_TOKEN": broker.token,
        "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true",
        "ANSIBLE_SSH_CONTROL_PATH_DIR": str(connections),
        **variables,
    }
    try:
        return subprocess.run(
            [tool(program), "-i", script, *map(str, arguments)],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    finally:
        for connection in connections.iterdir():
            stop = [tool("ssh"), "-F", "none", "-S", connection, "-O", "exit", "127.0.0.1"]
            subprocess.run(stop, capture_output=True, check=False)
        shutil.rmtree(connections, ignore_errors=True)


class Sshd:
    """Lets USER in with the key `identity`. It makes host keys of its own.

    As root, sshd would need an account and a folder on this machine. So it runs as `nobody`, with
    a list of accounts of its own.
    """

    def __init__(self, identity, kinds=("ed25519", "ecdsa")):
        self.port = free_port()
        self._folder = folder = Path(tempfile.mkdtemp(prefix="sshd-"))
        self.host_keys = dict(generate(folder / kind, kind) for kind in kinds)
        self.attributes = {f"hostkeys/{kind}": key for kind, key in self.host_keys.items()}
        shutil.copy(f"{identity}.pub", folder / "authorized")
        settings = [
            f"ListenAddress 127.0.0.1:{self.port}",
            f"AuthorizedKeysFile {folder}/authorized",
            *(f"HostKey {folder / kind}" for kind in kinds),
            "StrictModes no",
            "PidFile none",
            "PerSourcePenalties no",
            "PasswordAuthentication no",
        ]
        (folder / "config").write_text("\n".join(settings))

    def __enter__(self):
        folder, uid, gid, owner = self._folder, os.geteuid(), os.getegid(), {}
        if uid == 0:
            uid, gid = pwd.getpwnam("nobody")[2:4]
            owner = {"user": uid, "group": gid, "extra_groups": []}
        (folder / "passwd").write_text(f"{USER}:x:{uid}:{gid}::{folder}:/bin/sh\n")
        (folder / "group").write_text(f"{USER}:x:{gid}:\n")
        for path in (folder, *folder.iterdir()):
            os.chown(path, uid, gid)
        accounts = {"NSS_WRAPPER_PASSWD": folder / "passwd", "NSS_WRAPPER_GROUP": folder / "group"}
        command = [tool("sshd"), "-D", "-e", "-f", folder / "config"]
        self._process = subprocess.Popen(command, env=accounts, cwd=folder, **owner)
        eventually(self._listens)
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self._folder)

    def _listens(self):
        assert self._process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
