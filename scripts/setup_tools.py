"""Install the outside programs that the tests run, each once, where tests/support/tools.py looks.

Usage: setup_tools.py [--all] [--boots]. What is there is left alone, so a second run needs no
network.
"""

import asyncio
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Callable
from pathlib import Path

import rattler
import setup_debian

from tests.support.tools import BIN, HOME

type Installer = Callable[[Path, list[str]], None]
PYTHON = Path(".python-version").read_text().strip()


def conda(prefix: Path, specs: list[str], seen_as: str | None = None) -> None:
    async def solve_and_install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        options = {"cache_dir": HOME / "downloads", "alternative_target_prefix": seen_as}
        await rattler.install(records, prefix, show_progress=False, **options)

    asyncio.run(solve_and_install())


def expose(name: str, *command: Path | str, **environment: Path | str) -> None:
    """Write bin/NAME, which runs the command with what it needs to find its own files."""
    if not Path(command[0]).exists():
        raise FileNotFoundError(f"{command[0]} was not installed")
    lines = [f"export {key}={shlex.quote(str(value))}" for key, value in environment.items()]
    lines.append(f'exec {shlex.join(map(str, command))} "$@"')
    (BIN / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
    (BIN / name).chmod(0o755)


def programs(*names: str) -> Installer:
    def install(prefix: Path, specs: list[str]) -> None:
        conda(prefix, specs)
        for name in names:
            expose(name, prefix / "bin" / name)

    return install


def terraform(prefix: Path, specs: list[str]) -> None:
    programs("terraform", "tofu")(prefix, specs)
    # OpenTofu looks for the same providers under its own host name.
    (providers,) = (prefix / "plugins").iterdir()
    alias = providers.with_name(providers.name.replace("terraform.io", "opentofu.org"))
    shutil.copytree(providers, alias, copy_function=os.link)


def salt(prefix: Path, specs: list[str]) -> None:
    python, *requirements = specs
    compiler = [] if shutil.which("gcc") else ["gcc"]  # one of Salt's dependencies has no wheel
    conda(prefix, [python, "pip", *compiler])
    pip = [prefix / "bin" / "python", "-I", "-m", "pip", "--disable-pip-version-check"]
    quiet = ["-qq", "--root-user-action=ignore", "--no-warn-script-location"]
    environment = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    subprocess.run([*pip, "install", *quiet, *requirements], check=True, env=environment)
    # pip compiles what it installs, but `nobody` could not cache the standard library's bytecode.
    compile_all = [prefix / "bin" / "python", "-m", "compileall", "-qq", "-x", "site-packages"]
    subprocess.run([*compile_all, *prefix.glob("lib/python3.??")], check=False)


def gcloud(prefix: Path, specs: list[str]) -> None:
    conda(prefix, specs)
    expose("gcloud", prefix / "bin" / "gcloud", CLOUDSDK_PYTHON=prefix / "bin" / "python")


def cloud_init(prefix: Path, specs: list[str]) -> None:
    conda(prefix, specs)
    setup_debian.unpack(["cloud-init"], prefix / "root", with_dependencies=False)
    modules = prefix / "root/usr/lib/python3/dist-packages"
    script = prefix / "root/usr/bin/cloud-init"
    expose("cloud-init", prefix / "bin" / "python", script, PYTHONPATH=modules)


def openssh(prefix: Path, specs: list[str]) -> None:
    programs("ssh", "ssh-keygen")(prefix, specs[:1])
    # With this library, sshd lets in a user who has no account on this machine.
    setup_debian.unpack(specs[1:], prefix / "root", with_dependencies=False)
    accounts = next(prefix.glob("root/usr/lib/*/libnss_wrapper.so"))
    expose("sshd", prefix / "bin" / "sshd", LD_PRELOAD=accounts)


def libraries(root: Path) -> str:
    machine = sysconfig.get_config_var("MULTIARCH")
    folders = [f"lib/{machine}", *(f"usr/lib/{machine}/{s}" for s in ("", "systemd", "pulseaudio"))]
    return ":".join(str(root / folder) for folder in folders)


def debian(*names: str) -> Installer:
    def install(root: Path, packages: list[str]) -> None:
        setup_debian.unpack(packages, root)
        for name in names:
            program = shutil.which(name, path=f"{root}/usr/bin:{root}/bin") or name
            expose(name, program, LD_LIBRARY_PATH=libraries(root))

    return install


def unless_on_path(name: str, otherwise: Installer) -> Installer:
    def install(root: Path, packages: list[str]) -> None:
        if found := shutil.which(name):
            expose(name, found)
        else:
            otherwise(root, packages)

    return install


def chromium(root: Path, packages: list[str]) -> None:
    if platform.freedesktop_os_release()["ID"] != "debian":  # Ubuntu has Chromium only as a snap
        download = [sys.executable, "-m", "playwright", "install", "--with-deps", "chromium"]
        subprocess.run(
            download, check=True, env=os.environ | {"PLAYWRIGHT_BROWSERS_PATH": str(root)}
        )
        expose("chromium", next(root.glob("chromium-*/*/chrome")))
        return
    setup_debian.unpack(packages, root)
    fonts = root / "fonts.conf"
    fonts.write_text(
        f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir>"
        f"<include>{root}/usr/share/fontconfig/conf.avail/49-sansserif.conf</include>"
        f"<include>{root}/usr/share/fontconfig/conf.avail/60-latin.conf</include></fontconfig>"
    )
    program = root / "usr/lib/chromium/chromium"
    expose("chromium", program, LD_LIBRARY_PATH=libraries(root), FONTCONFIG_FILE=fonts)


def disk_image(root: Path, specs: list[str]) -> None:
    """A small system of this machine's own distribution, for the boot tests to start."""
    python, *packages = specs
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    options = ["--quiet", "--variant=apt", f"--include={','.join(packages)}"]
    subprocess.run([BIN / "mmdebstrap", *options, release, root], check=True)
    for key in root.glob("etc/ssh/ssh_host_*"):  # each VM makes its own
        key.unlink()
    conda(root / "opt/python", [python], seen_as="/opt/python")  # the distribution's may be too old
    (root / f"usr/local/bin/python{PYTHON}").symlink_to(f"/opt/python/bin/python{PYTHON}")


def wheels(folder: Path, requirements: list[str]) -> None:
    """What pip needs to install the broker in that system, with no network."""
    options = ["-qq", f"--python-version={PYTHON}", "--only-binary=:all:", f"--dest={folder}"]
    pip = [sys.executable, "-m", "pip", "download", *options, "--constraint=constraints.txt"]
    subprocess.run([*pip, *requirements[:-1]], check=True)


def package_requirements() -> list[str]:
    """They end with a digest of the pins, so that a new pin has the wheels fetched again."""
    package = tomllib.loads(Path("pyproject.toml").read_text())
    pins = hashlib.sha256(Path("constraints.txt").read_bytes()).hexdigest()
    return [*package["build-system"]["requires"], *package["project"]["dependencies"], pins]


PROVIDERS = ["http=3.6", "external=2.4", "google=7.33", "local=2.9"]
FOR_TESTS: dict[str, tuple[Installer, list[str]]] = {
    "postgresql": (
        programs("initdb", "postgres", "pg_ctl", "psql", "pg_dump", "pg_restore"),
        ["postgresql=18"],
    ),
    "terraform": (
        terraform,
        ["terraform=1.15", "opentofu=1.11", *(f"terraform-provider-{p}" for p in PROVIDERS)],
    ),
    "salt-3008": (salt, ["python=3.12", "salt>=3008,<3009", "setuptools", "cherrypy"]),
    "salt-3006": (salt, ["python=3.10", "salt>=3006,<3007", "setuptools", "cherrypy"]),
    "checkers": (
        programs("jq", "docker-compose", "shellcheck"),
        ["jq", "docker-compose", "shellcheck=0.11"],
    ),
    "system": (
        debian("busybox", "promtool", "systemd-analyze"),
        ["busybox", "prometheus", "systemd"],
    ),
    "openssh": (openssh, ["openssh", "libnss-wrapper"]),
    "ansible": (programs("ansible", "ansible-inventory"), ["python=3.12", "ansible-core"]),
    "curl": (unless_on_path("curl", programs("curl")), ["curl"]),
    "openssl": (unless_on_path("openssl", programs("openssl")), ["openssl"]),
    "chromium": (
        unless_on_path("chromium", chromium),
        ["chromium", "fontconfig-config", "fonts-dejavu-core", "fonts-inter"],
    ),
    "cloud-init": (
        cloud_init,
        ["python=3.12", "configobj", "jinja2", "jsonpatch", "jsonschema", "pyyaml", "requests"],
    ),
}
FOR_SLOW_TESTS: dict[str, tuple[Installer, list[str]]] = {"gcloud": (gcloud, ["google-cloud-sdk"])}
FOR_BOOTS: dict[str, tuple[Installer, list[str]]] = {
    "containers": (debian("mmdebstrap", "systemd-nspawn"), ["mmdebstrap", "systemd-container"]),
    "disk-image": (
        disk_image,
        [
            f"python={PYTHON}",
            "systemd-sysv",
            "dbus",
            "curl",
            "openssl",
            "openssh-server",
            "procps",
            "sudo",
            "python3-venv",
        ],
    ),
    "image-builder": (debian("buildah"), ["buildah"]),
    "wheels": (wheels, package_requirements()),
}


def ensure(name: str, install: Installer, packages: list[str]) -> None:
    stamp = HOME / f"{name}.installed"
    with (HOME / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another clone may be installing it
        if stamp.exists() and stamp.read_text().split() == packages:
            return
        print(f"Installing {name} into {HOME}", flush=True)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(HOME / name, ignore_errors=True)
        try:
            install(HOME / name, packages)
        except Exception as error:
            sys.exit(f"Could not install {name}: {error}\nRun make again to resume from here.")
        stamp.write_text("\n".join(packages))


if __name__ == "__main__":
    os.umask(0o022)
    BIN.mkdir(parents=True, exist_ok=True)
    recipes = dict(FOR_TESTS)
    if "--all" in sys.argv:
        recipes |= FOR_SLOW_TESTS
    if "--boots" in sys.argv:
        if os.geteuid() != 0:
            sys.exit("The boot tests start systemd in containers, which needs root.")
        recipes |= FOR_BOOTS
    for name, recipe in recipes.items():
        ensure(name, *recipe)
