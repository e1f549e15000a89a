"""The package, installed far from the checkout. It borrows the dependencies, to need no network."""

import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from broker.salt import bundle
from tests.cli.shell import background

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """By way of a source archive, which must therefore be whole too."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    shutil.copytree(
        ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests")
    )
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *arguments)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_installed_command_has_all_that_it_needs(origin, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    # Python follows no .pth file in a borrowed folder, so the checkout stays out of reach.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(
        venv / "bin/pip",
        "--disable-pip-version-check",
        "install",
        *offline,
        origin(tmp_path / "from"),
    )
    where = run(venv / "bin/python", "-c", "import broker; print(broker.__file__)")
    assert where.startswith(str(packages))

    broker = venv / "bin/broker"
    assert run(broker, "guest-script") == (ROOT / "terraform/modules/guest/guest.sh").read_text()
    assert run(broker, "salt", "engine") == bundle.engine()
    with background([broker, "demo", "--port", "0"]) as demo:
        setup = demo.until(r"(?s)(export .*?)\n\n.*Ctrl-C")[1]
        assert str(venv) in setup
        assert run("bash", "-c", f"{setup}\nbroker get web-1 my-namespace/my-key") == "Hello world"
        link = demo.until(r"Dashboard +(\S+)")[1]
        with httpx.Client(follow_redirects=True, trust_env=False) as browser:
            assert "acme-prod" in browser.get(link).text
        assert demo.stop(signal.SIGTERM) == 0
