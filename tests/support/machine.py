"""Really boot an emulated VM: systemd, sshd and Salt, in a container. It needs root.

isolate()
with Machine(cloud, vm, master=master) as machine:
    machine.boot()
    machine.run("salt-call test.ping")
"""

import ctypes
import fcntl
import grp
import os
import secrets
import shutil
import socket
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml

from tests.support.salt import eventually, minion_settings
from tests.support.serial import SerialPort
from tests.support.tools import SALT_VERSIONS, disk_image, salt_bin, tool

IMAGE_FILES = Path(__file__).with_name("image")
CGROUPS = Path("/sys/fs/cgroup")
CLONE_NEWNS, CLONE_NEWNET, SIOCSIFFLAGS, SIOCSIFADDR = 0x20000, 0x40000000, 0x8914, 0x8916

# systemd-nspawn exits with 133 when its guest reboots. Closing our input cuts the power, so a
# machine never outlives the test's process.
POWER = """
cgroup=$1; shift
(
  echo 0 >"$cgroup/cgroup.procs"
  while "$@" </dev/null; [ $? = 133 ]; do :; done
  echo 'The machine has halted.'
) &
read -r _
echo 1 >"$cgroup/cgroup.kill"
wait
"""


def isolate():
    """Give this process mounts of its own, and a network that has only loopback.

    Call it before starting any server. The emulated VMs' addresses (10.0.0.0/8) are on loopback.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "The boot tests need root")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 1))
        address = struct.pack("16sH2x4s16x", b"lo:vms", socket.AF_INET, bytes([10, 0, 0, 1]))
        fcntl.ioctl(control, SIOCSIFADDR, address)
    _call("mount", "--make-rprivate", "/")
    _call("mount", "-t", "tmpfs", "tmpfs", "/run")
    if (CGROUPS / "unified").exists():  # show systemd only the newer of the two hierarchies
        _call("mount", "--bind", CGROUPS / "unified", CGROUPS)


def _call(*command):
    subprocess.run(command, check=True)


class Machine:
    """The disk and the processes of one VM, which is off until `boot`.

    With a `master`, the minion's settings suit that master, and its version of Salt is installed
    unless `salt=False`; a start-up script can then run `install-salt VERSION`. `disk_of` copies
    another machine's disk, as an image would. `binds` are folders of the host, shown read-only.
    """

    def __init__(self, cloud, vm, master=None, *, salt=True, disk_of=None, binds=(), port=True):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Call isolate() first"
        self.cloud, self.vm = cloud, vm
        self.address = cloud.describe(vm)["networkInterfaces"][0]["networkIP"]
        self.port = SerialPort(vm) if port else None
        self._binds = [*binds, *(salt_bin(version).parent for version in SALT_VERSIONS)]
        self._power = None
        # Its name is the container's too, and so must be a valid host name.
        self._folder = Path(tempfile.gettempdir(), f"machine-{secrets.token_hex(6)}")
        self._folder.mkdir(0o700)
        own_cgroup = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        self._cgroup = CGROUPS / own_cgroup / self._folder.name
        self.root = self._folder / "root"
        self._mount_disk(disk_of)
        if not disk_of:
            self._install(master, salt)
        self._personalize()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._power and "PYTEST_CURRENT_TEST" in os.environ:
            print(self.journal()[-6000:])  # shown when a test fails
        self.power_off()
        if self.port:
            self.port.close()
        _call("umount", "--lazy", self.root)
        shutil.rmtree(self._folder)

    def boot(self, wait=True):
        """Power on. Unless `wait` is false, this returns when the start-up script has ended."""
        self._cgroup.mkdir()
        options = ["--quiet", "--register=no", "--keep-unit", "--console=pipe", "--boot"]
        options += ["--resolv-conf=off", "--link-journal=no", f"--machine={self._folder.name}"]
        options += [f"--bind-ro={folder}" for folder in self._binds]
        options += [f"--bind={self.port.path}:/dev/ttyS3"] if self.port else []
        command = [tool("systemd-nspawn"), *options, f"--directory={self.root}"]
        with (self._folder / "console").open("a") as console:
            self._power = subprocess.Popen(
                ["sh", "-c", POWER, "power", self._cgroup, *command],
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        eventually(self._systemd_answers)
        return self.await_script() if wait else self

    def await_script(self):
        # This joins the start that is under way. It fails if the VM reboots meanwhile.
        wait = "systemctl start google-startup-scripts && systemctl is-system-running --wait"
        eventually(lambda: self.run(wait, check=False).stdout in ("running\n", "degraded\n"))
        if self.port:
            self.port.flush()
        return self

    def reboot(self, wait=True):
        """A reset, which is quicker than a shutdown. The disk loses nothing."""
        self.power_off()
        self.cloud.reboot(self.vm)
        return self.boot(wait)

    def power_off(self):
        if not self._power:
            return
        self._power.communicate()
        self._power = None
        eventually(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            Path(folder).rmdir()
        for leftover in Path("/run/systemd/nspawn").glob(f"*/{self._folder.name}"):
            subprocess.run(["umount", "--quiet", leftover], check=False)

    def run(self, command, user="root", check=True, stdin=""):
        """Run a shell command in the VM. The account `user` is a plain one, without sudo."""
        enter = ["nsenter", f"--target={self._first_process()}", "--mount", "--uts", "--ipc"]
        enter += ["--pid", "--cgroup", "--root", "--wd"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        done = subprocess.run(
            [*enter, *become, "sh", "-c", command],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", **self._environment},
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def run_script_again(self):
        self.run("systemctl restart google-startup-scripts")

    def journal(self, *units):
        units = units or ("google-startup-scripts", "salt-minion", "bootstrap-*.scope")
        options = " ".join(f"--unit '{unit}'" for unit in units)
        return self.run(f"journalctl --no-hostname {options}", check=False).stdout

    def write(self, path, text, append=False):
        """Works whether the machine is on or off, but not under /run or /tmp."""
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a" if append else "w") as opened:
            opened.write(text)
        return file

    def read(self, path):
        return (self.root / path.lstrip("/")).read_text()

    def prepare(self, command):
        """Run a shell command on the disk of a machine that is off, as an image's builder would."""
        _call("chroot", self.root, "sh", "-ec", command)

    @property
    def status(self):
        return self.cloud.attributes(self.vm).get("bootstrap/status")

    @property
    def public_key(self):
        return self.read("/etc/salt/pki/minion/minion.pub").strip()

    @property
    def host_keys(self):
        """Each type's bare base64, from the disk."""
        files = self.root.glob("etc/ssh/ssh_host_*_key.pub")
        return dict(file.read_text().split()[:2] for file in files)

    @property
    def _environment(self):
        return dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], self.vm.metadata_host)

    def _mount_disk(self, original):
        changes, work = self._folder / "changes", self._folder / "work"
        if original:
            _call("cp", "--archive", original._folder / "changes", changes)
        for folder in (changes, work, self.root):
            folder.mkdir(exist_ok=True)
        layers = f"lowerdir={disk_image()},upperdir={changes},workdir={work}"
        _call("mount", "-t", "overlay", "-o", layers, "overlay", self.root)

    def _install(self, master, salt):
        for name in ("google_metadata_script_runner", "install-salt"):
            shutil.copy(IMAGE_FILES / name, self.root / "usr/bin")
        shutil.copy(
            IMAGE_FILES / "google-startup-scripts.service", self.root / "etc/systemd/system"
        )
        for version in SALT_VERSIONS:
            (self.root / f"opt/salt-{version}").symlink_to(salt_bin(version).parent)
        # Without this, a command under sudo would ask the real metadata address.
        self.write("/etc/sudoers.d/emulator", 'Defaults env_keep += "GCE_METADATA_*"\n')
        self.prepare("useradd -m -p '*' user; systemctl --quiet enable google-startup-scripts")
        if master:
            settings = {k: v for k, v in minion_settings(master).items() if k != "sock_dir"}
            self.write("/usr/share/salt/minion", yaml.safe_dump(settings))
            if salt:
                self.prepare(f"install-salt {master.version}")

    def _personalize(self):
        """What Compute Engine and Google's guest agent do for each new VM."""
        variables = [f"{name}={value}" for name, value in self._environment.items()]
        manager = f"[Manager]\nDefaultEnvironment={' '.join(variables)}\n"
        self.write("/etc/systemd/system.conf.d/emulator.conf", manager)
        self.write("/etc/environment", "\n".join([*variables, ""]))
        self.write("/etc/hostname", f"{self.vm.name}\n")
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{self.address} {self.vm.name}\n")
        self.write("/etc/resolv.conf", "")
        self.write("/etc/ssh/sshd_config.d/address.conf", f"ListenAddress {self.address}\n")
        self.prepare(
            "cd /etc/ssh; rm -f ssh_host_*; for type in ecdsa ed25519; do"
            " ssh-keygen -q -N '' -t $type -f ssh_host_${type}_key; done"
        )
        if self.port:  # as udev leaves it
            os.chown(self.port.path, 0, grp.getgrnam("dialout").gr_gid)
            Path(self.port.path).chmod(0o660)

    def _first_process(self):
        with suppress(FileNotFoundError, IndexError):
            return (self._cgroup / "payload/init.scope/cgroup.procs").read_text().split()[0]

    def _systemd_answers(self):
        console = (self._folder / "console").read_text()
        assert "The machine has halted." not in console, console
        return self._first_process() and not self.run("systemctl show", check=False).returncode
