"""Loads the command to run, and prints any error as one line."""

import sys
from importlib import import_module
from typing import NoReturn

import click

from broker.cli import terminal
from broker.cli.failures import Exit, Failure
from broker.errors import CannotStart, Problem

# Each command's module. Only the one that runs is imported.
SECTIONS = {
    "Run it": {
        "demo": "demo",
        "serve": "serve",
        "doctor": "doctor",
        "token": "tokens",
        "db": "db",
        "emulator": "serve",
    },
    "Ask it": {
        "instances": "instances",
        "get": "instances",
        "why": "instances",
        "wait": "waiting",
        "events": "events",
        "sources": "sources",
        "refresh": "instances",
        "keys": "keys",
        "host-keys": "ssh",
    },
    "Connect it": {
        "salt": "salt",
        "guest-script": "salt",
        "external": "external",
        "known-hosts": "ssh",
        "inventory": "inventory",
        "webhooks": "webhooks",
        "completion": "completion",
    },
}
MODULES = {name: module for section in SECTIONS.values() for name, module in section.items()}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in MODULES else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:
            raise click.NoSuchCommand(error.command_name, possibilities=MODULES, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name, _load(name).get_short_help_str(80)) for name in names])


def _load(name: str) -> click.Command:
    module = import_module(f"broker.cli.{MODULES[name]}")
    command: click.Command = getattr(module, name.replace("-", "_"))
    return command


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExit codes:\n" + "\n".join(f"{code:>5}  {code.meaning}" for code in Exit),
)
@click.version_option(package_name="bootstrap-broker")
def broker() -> None:
    """Trusts new Compute Engine VMs for Salt, and waits for them for Terraform.

    New here? Run `broker demo`. Clients find the broker by BROKER_URL and BROKER_TOKEN.
    """


def main() -> None:
    try:
        sys.exit(broker.main(prog_name="broker", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(Exit.USAGE)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "broker"
        _fail(f"{' '.join(error.format_message().split())} See `{command} --help`.", Exit.USAGE)
    except Failure as failure:
        _fail(str(failure), failure.exit)
    except Problem as problem:
        _fail(problem.detail, Exit.of(problem))
    except CannotStart as error:
        _fail(str(error), Exit.FAILED)
    except OSError as error:  # such as a full disk under standard output
        _fail(str(error), Exit.FAILED)
    except click.Abort:
        sys.exit(Exit.INTERRUPTED)


def _fail(message: str, code: Exit) -> NoReturn:
    terminal.note(f"broker: {message}")
    sys.exit(code)
