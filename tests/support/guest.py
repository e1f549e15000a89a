"""Run the real guest script against a scratch root, with a stand-in for systemd.

It is quick and needs no root. What depends on systemd or on Salt's own reading of its settings is
tested on real boots, with tests/support/machine.py.

with Guest(vm) as guest:
    guest.install_salt("3008", master_port=port)
    guest.boot()
"""

import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support.serial import SerialPort
from tests.support.tools import salt_bin, tool

SCRIPT = Path(__file__).parents[2] / "terraform/modules/guest/guest.sh"

in_both_shells = pytest.mark.parametrize("shell", ["dash", "busybox"])

# systemd's part, for one service. Its unit exists once /usr/bin/salt-minion does.
SYSTEMCTL = """
cd "$BOOTSTRAP_ROOT" && [ -x usr/bin/salt-minion ] || exit 5
pid=$(cat minion.pid 2>/dev/null)
case $1 in
  start)
    [ -z "$pid" ] || ! grep -qs . "/proc/$pid/cmdline" || exit 0
    setsid usr/bin/salt-minion -c "$PWD/etc/salt" </dev/null >>minion.log 2>&1 &
    echo $! >minion.pid ;;
  stop)
    while [ -n "$pid" ] && grep -qs . "/proc/$pid/cmdline"; do kill -9 "-$pid" 2>/dev/null; done
    rm -f minion.pid var/run/*.pid ;; # Salt takes an unreaped process for a rival
  *) exit 0 ;;
esac
[ "$(tail -n 1 systemctl.log 2>/dev/null)" = "$1" ] || echo "$1" >>systemctl.log
"""


class Guest:
    """The disk and processes of one VM. `shell` is "dash", or "busybox" with its applets alone."""

    def __init__(self, vm, shell="dash"):
        self.vm = vm
        self.root = Path(tempfile.mkdtemp(prefix="vm-"))  # short: Salt's sockets live under it
        self.salt = self.root / "etc/salt"
        self.pki = self.salt / "pki/minion"
        self._salt_install = None
        self._bin = self.root / "bin"
        self._bin.mkdir()
        for name in ("curl", "openssl"):
            (self._bin / name).symlink_to(tool(name))
        self.stand_in("systemctl", SYSTEMCTL)
        self.install_minion(":")
        self._port = SerialPort(vm)
        self.port = self.root / "dev/ttyS3"
        self.port.parent.mkdir()
        self.port.symlink_to(self._port.path)
        if shell == "busybox":
            applets = self.root / "busybox"
            applets.mkdir()
            subprocess.run([tool("busybox"), "--install", "-s", applets], check=True)
            self._shell, path = applets / "sh", applets
        else:
            self._shell, path = shell, os.defpath
        self._environment = {
            "PATH": f"{self._bin}:{path}",
            "BOOTSTRAP_ROOT": str(self.root),
            "GCE_METADATA_HOST": vm.metadata_host,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.systemctl("stop")
        self._port.close()
        shutil.rmtree(self.root)

    def boot(self, *options, script=SCRIPT, check=True):
        """Run the guest script to its end. The result has `returncode`, `stdout` and `stderr`."""
        done = self.run(self._shell, script, *options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def run(self, *command):
        done = subprocess.run(
            command, env=self._environment, cwd=self.root, capture_output=True, text=True
        )
        self._port.flush()
        return done

    def install_salt(self, version, **config):
        """Give the disk a real minion, not yet started. `config` goes into /etc/salt/minion."""
        self._salt_install = (version, config)
        base = {
            "root_dir": str(self.root),
            "user": getpass.getuser(),
            "enable_fqdns_grains": False,
            "metadata_server_grains": False,
        }
        self.write("etc/salt/minion", yaml.safe_dump(base | config))
        self.install_minion(f'exec {salt_bin(version)}/salt-minion "$@"')

    def install_minion(self, commands):
        self.write("usr/bin/salt-minion", f"#!/bin/sh\n{commands}\n").chmod(0o755)

    def clone(self, vm):
        """A VM made from an image of this disk. Its minion is not started."""
        clone = Guest(vm)
        shutil.copytree(self.salt, clone.salt)
        if self._salt_install:
            version, config = self._salt_install
            clone.install_salt(version, **config)
        return clone

    def systemctl(self, verb):
        """Start or stop the minion, as systemd does around a boot."""
        self.run("systemctl", verb, "salt-minion")

    def stand_in(self, program, commands):
        """Put a shell script first on the guest's PATH."""
        (self._bin / program).unlink(missing_ok=True)
        self.write(f"bin/{program}", f"#!/bin/sh\n{commands}\n").chmod(0o755)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def log(self, name):
        """The lines of NAME.log in the root: "systemctl", "minion", or a stand-in's own."""
        file = self.root / f"{name}.log"
        return file.read_text().splitlines() if file.exists() else []

    @property
    def public_key(self):
        return (self.pki / "minion.pub").read_text().strip()

    @property
    def config(self):
        """The settings that the guest script gave the minion."""
        return yaml.safe_load((self.salt / "minion.d/zz-bootstrap.conf").read_text())
