"""An operator's terminal, to paste the commands that the broker prints. gcloud is the real one."""

import subprocess
from pathlib import Path

import httpx

from tests.support.broker import COMMAND
from tests.support.tools import tool

USER = "user"


class Shell:
    def __init__(self, broker, cloud, folder):
        self.cloud, self.folder = cloud, folder
        folders = [Path(COMMAND).parent, Path(tool("gcloud")).parent, "/usr/bin", "/bin"]
        self.variables = {
            "PATH": ":".join(map(str, folders)),
            "HOME": str(folder),
            "USER": USER,
            "BROKER_URL": broker.url,
            "BROKER_TOKEN": broker.token,
            "BROKER_COMPUTE__ENDPOINT": cloud.url,
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{cloud.url}/compute/v1/",
            "CLOUDSDK_AUTH_ACCESS_TOKEN": "emulated",
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
            "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            **dict.fromkeys(
                ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], "127.0.0.1:9"
            ),
        }

    def paste(self, command, check=True, **variables):
        done = subprocess.run(
            ["bash", "-ec", command],
            env=self.variables | variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        print(f"$ {command}\n{done.stdout}{done.stderr}")  # shown when a test fails
        assert not check or done.returncode == 0, done.stderr
        return done

    def admit_to(self, machine):
        """Give the operator SSH and sudo, as Google's guest agent does, and the VM an address."""
        key = self.folder / ".ssh/google_compute_engine"
        if not key.exists():
            key.parent.mkdir()
            subprocess.run([tool("ssh-keygen"), "-q", "-N", "", "-f", key], check=True)
        public = key.with_suffix(".pub").read_text().strip()
        vm = machine.vm
        self.cloud.set_project_metadata(vm.project, {"ssh-keys": f"{USER}:{public}"})
        machine.write(f"/home/{USER}/.ssh/authorized_keys", public)
        machine.write("/etc/sudoers.d/operator", f"{USER} ALL=(ALL) NOPASSWD: ALL\n")
        path = f"/compute/v1/projects/{vm.project}/zones/{vm.zone}/instances/{vm.name}"
        address = {"natIP": machine.address}
        httpx.post(
            f"{self.cloud.url}{path}/addAccessConfig", json=address, trust_env=False
        ).raise_for_status()
