"""A booted system on which the broker is installed by the manual's own words. It needs root.

with Host(cloud, vm) as host:
    host.follow_the_manual(until="broker salt install")
    host.shell("broker sources")
"""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support.broker import QUICK
from tests.support.machine import Machine
from tests.support.tools import wheels

ROOT = Path(__file__).parents[2]
CLONE = "/root/bootstrap-broker"
SETTINGS = "/etc/broker/broker.toml"
SESSION = "/root/session"


def first_path(language):
    """The code blocks in that language, of the first section of the page on deployment."""
    section = re.split(r"(?m)^##+ ", (ROOT / "docs/deployment.md").read_text())[1]
    return "".join(re.findall(rf"(?s)```{language}\n(.*?)```", section))


def copy_clone(to):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if (ROOT / name).exists():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, to / name, follow_symlinks=False)


class Host(Machine):
    """It is off until `follow_the_manual`, so more can be put on its disk first.

    It differs from a real host in two ways: pip installs from a folder, and Compute is emulated.
    """

    def __init__(self, cloud, vm, **options):
        super().__init__(cloud, vm, binds=[wheels()], **options)
        copy_clone(self.root / CLONE.lstrip("/"))
        self.write("/etc/pip.conf", f"[global]\nno-index = true\nfind-links = {wheels()}\n")
        self.write(SESSION, "")
        compute = {"endpoint": cloud.url, **QUICK}
        emulated = "".join(f"{name} = {value!r}\n" for name, value in compute.items())
        self.write(f"{CLONE}/broker.toml", f"{first_path('toml')}\n[compute]\n{emulated}")

    def follow_the_manual(self, until=None):
        """Boot, and run the first path's commands, or those before `until`. Gives their output."""
        self.boot()
        commands = first_path("sh")
        return self.shell(commands[: commands.index(until)] if until else commands).stdout

    def shell(self, commands, check=True):
        """As root, in the clone, with the variables that earlier commands exported."""
        script = f"cd {CLONE}\n. {SESSION}\nset -e\n{commands}\nexport -p >{SESSION}"
        return self.run(script, check=check)

    def journal(self, *units):
        return super().journal(*units or ("broker", "broker-backup", "salt-master"))
