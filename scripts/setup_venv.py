"""Make .venv and install the package in it, once for each change of the requirements.

Usage: setup_venv.py [EXTRA]. It runs on the machine's own Python, with the standard library alone.
"""

import hashlib
import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import setup_debian

PROJECT = Path(__file__).resolve().parent.parent
VENV = PROJECT / ".venv"
PYTHON = VENV / "bin" / "python"
CONSTRAINTS = PROJECT / "constraints.txt"


def create() -> None:
    has_pip = importlib.util.find_spec("ensurepip") is not None
    venv.create(VENV, clear=True, symlinks=True, with_pip=has_pip)
    if not has_pip:  # Debian and Ubuntu ship it apart from Python
        with tempfile.TemporaryDirectory() as scratch:
            setup_debian.unpack(["python3-pip-whl"], Path(scratch), with_dependencies=False)
            wheel = next(Path(scratch).rglob("pip-*.whl"))
            subprocess.run([PYTHON, wheel / "pip", "install", "-q", wheel], check=True)


def install(extra: str) -> None:
    recipe = (PROJECT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes()
    digest = hashlib.sha256(recipe).hexdigest()
    # Any extra brings the package itself, so without one, every stamp counts.
    if any(stamp.read_text() == digest for stamp in VENV.glob(f"installed-{extra}*")):
        return
    print("Installing the Python packages into .venv", flush=True)
    if not any(VENV.glob(f"lib/python{sysconfig.get_python_version()}/site-packages/pip")):
        create()
    target = f"{PROJECT}[{extra}]" if extra else PROJECT
    pip = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "-q", "-c", CONSTRAINTS, "-e", target], check=True)
    (VENV / f"installed-{extra or 'runtime'}").write_text(digest)


if __name__ == "__main__":
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("The broker needs Python 3.14. Name it: make PYTHON=/path/to/python3.14 ...")
    try:
        install("".join(sys.argv[1:]))
    except subprocess.CalledProcessError:
        sys.exit("The Python packages could not be installed; the cause is above.")
