"""Where `make setup` keeps the outside programs that the tests run. A missing one is a failure."""

import os
from pathlib import Path

# Outside the clone, so that every clone shares it. Root's home is closed to other users, and
# root runs PostgreSQL and some Salt masters as `nobody`.
_CACHE = Path("/var/cache") if os.geteuid() == 0 else Path.home() / ".cache"
HOME = Path(os.environ.get("TEST_TOOLS_DIR", _CACHE / "bootstrap-broker-tools"))
BIN = HOME / "bin"
SALT_VERSIONS = ("3006", "3008")


def tool(name: str) -> Path:
    targets = {"gcloud": "setup-all", "systemd-nspawn": "setup-boots", "buildah": "setup-boots"}
    return _installed(BIN / name, targets.get(name, "setup"))


def disk_image() -> Path:
    """The root folder that every booted VM starts from."""
    return _installed(HOME / "disk-image", "setup-boots")


def wheels() -> Path:
    """The broker's dependencies, for the Python in that root."""
    return _installed(HOME / "wheels", "setup-boots")


def salt_bin(version: str) -> Path:
    return _installed(HOME / f"salt-{version}" / "bin" / "salt-master").parent


def terraform_plugins() -> Path:
    """The folder for `init -plugin-dir`, of Terraform and of OpenTofu."""
    return _installed(HOME / "terraform" / "plugins")


def _installed(path: Path, target: str = "setup") -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Run `make {target}`.")
    return path
