"""The Dockerfile, and the Compose file as Compose reads it."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.broker import PROJECT
from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PASSWORD = "p@ss/w:rd"


def compose(*arguments, **variables):
    command = [tool("docker-compose"), "--env-file", os.devnull, *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def services(*options, **variables):
    done = compose(*options, "config", "--format=json", POSTGRES_PASSWORD=PASSWORD, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def write_settings(file, endpoint, **more):
    file.write_text(
        "".join(f"{name} = {json.dumps(value, default=str)}\n" for name, value in more.items())
        + f'compute.endpoint = "{endpoint}"\n'
        + f'[[sources]]\nproject = "{PROJECT}"\nlabels.salt = "minion"\nservice_accounts = ["*"]\n'
    )
