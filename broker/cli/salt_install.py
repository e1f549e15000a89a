"""`broker salt install`. The work on the master's files is in `broker/salt/installer.py`."""

import json
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import click

from broker.cli import client as connection
from broker.cli import options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.model import Scope
from broker.salt import bundle

_FILE_NAMES = {
    "token_file": "broker.token",
    "iap_token_file": "broker-iap.token",
    "ca_file": "broker-ca.pem",
}


@click.command()
@click.option(
    "--config-dir",
    type=click.Path(path_type=Path),
    default="/etc/salt",
    show_default=True,
    help="The folder with the master's configuration.",
)
@click.option("--python", help="Salt's own Python. [default: that of salt-master on the PATH]")
@options.as_json
def install(config_dir: Path, python: str | None, as_json: bool) -> None:
    """Install or upgrade the engine and the pillar module on this master.

    Run it as root. The master gets the broker and the token in BROKER_URL and BROKER_TOKEN, and
    keeps its other engines and external pillars. Restart it afterwards.

    \b
    Example:
      sudo -E broker salt install
    """
    if not (config_dir / "master").is_file():
        message = (
            f"There is no {config_dir / 'master'}. Run this on a master, or give --config-dir."
        )
        raise Failure(Exit.USAGE, message)
    client = Client()
    sources = client.get("/sources")["sources"]
    engine_options, files = connection.as_engine_options()
    warnings = list(_check_token(client))
    if "iap_token_file" in files:
        warnings.append("BROKER_IAP_TOKEN will expire. Renew iap_token_file every half hour.")
    report = _run_installer(
        python or _python_of_salt(),
        config_dir=str(config_dir.absolute()),
        modules={"engines": bundle.engine(), "pillar": bundle.pillar()},
        options=engine_options,
        files={option: (_FILE_NAMES[option], text) for option, text in files.items()},
    )
    warnings += report["warnings"]
    if not report["fingerprint"]:
        warnings.append("The master has no key yet. Start it, and run this again for the metadata.")
    minions = [source for source in sources if source["key_attribute"] and report["fingerprint"]]
    metadata = {source["name"]: _metadata(source, report) for source in minions}
    if as_json:
        terminal.show_json(
            {"changed": report["changed"], "warnings": warnings, "metadata": metadata}
        )
    else:
        _show(report["changed"], warnings, metadata)


def _check_token(client: Client) -> Iterator[str]:
    scope = Scope(client.get("/whoami")["scope"])
    if not scope.includes(Scope.SALT):
        fix = "Make one with `broker token create NAME --scope salt`."
        raise Failure(Exit.DENIED, f"A master needs a token with the scope salt. {fix}")
    if scope is not Scope.SALT:
        yield f"The master now has a token with the scope {scope}. It needs only the scope salt."


def _python_of_salt() -> str:
    program = shutil.which("salt-master")
    if not program:
        message = "salt-master is not on the PATH. Install it, or name Salt's Python with --python."
        raise Failure(Exit.USAGE, message)
    folder = Path(program).resolve().parent
    # Salt's packages bring their own. Otherwise it is beside the script, or is the system's.
    return next(
        (str(p) for p in (folder / "bin/python3", folder / "python3") if p.exists()), "python3"
    )


def _run_installer(python: str, **request: object) -> Record:
    command = [python, "-B", "-c", bundle.installer()]
    try:
        # The token goes by standard input, since any user can see a command's arguments.
        done = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, cwd="/"
        )
    except OSError as error:
        raise Failure(Exit.USAGE, f"Can't run {python}: {error.strerror}.") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        message = (
            f"Nothing was changed. {python} failed: {cause}. --python names Salt's own Python."
        )
        raise Failure(Exit.FAILED, message)
    report: Record = json.loads(done.stdout.splitlines()[-1])
    if "refused" in report:
        raise Failure(Exit.FAILED, f"Nothing was changed. {report['refused']}")
    return report


def _metadata(source: Record, report: Record) -> dict[str, str]:
    anywhere = report["interface"] in ("0.0.0.0", "::")
    return {
        "enable-guest-attributes": "TRUE",
        "bootstrap-proof": "serial",
        "bootstrap-salt-master": socket.getfqdn() if anywhere else report["interface"],
        "bootstrap-salt-master-finger": report["fingerprint"],
        "bootstrap-minion-id": source["minion_id"],
        "bootstrap-key-attribute": source["key_attribute"],
    }


def _show(changed: list[str], warnings: list[str], metadata: dict[str, dict[str, str]]) -> None:
    for path in changed:
        terminal.say(f"Changed {path}")
    done = "Restart the master to use them." if changed else "Nothing was changed."
    terminal.say(f"Salt loads the engine and the pillar module, and the broker answers. {done}")
    sources_by_lines: dict[tuple[str, ...], list[str]] = {}
    for source, pairs in metadata.items():
        lines = tuple(f"  {key}={value}" for key, value in pairs.items())
        sources_by_lines.setdefault(lines, []).append(source)
    for lines, sources in sources_by_lines.items():
        for line in ("", f"Give the VMs of {', '.join(sources)} this metadata:", "", *lines):
            terminal.say(line)
    if metadata:
        terminal.say()
        terminal.say("Their startup-script is the output of `broker guest-script`.")
    for warning in warnings:
        terminal.note(f"Warning: {warning}")
