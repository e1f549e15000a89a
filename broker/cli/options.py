"""Options and kinds of value that several commands share."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def duration(typed: str) -> float:
    """In seconds."""
    match = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?) ?([smhd]?)", typed.strip().lower())
    if match is None:
        raise ValueError(f"{typed!r} is not a duration such as 90, 90s, 5m, 12h or 30d.")
    return float(match[1]) * _UNITS[match[2]]


def label(typed: str) -> str:
    key, equals, value = typed.partition("=")
    if not equals:
        raise ValueError(f"{typed!r} is not KEY=VALUE.")
    return f"{key.strip()}={value.strip()}"


def one_of(words: Iterable[str]) -> click.Choice[str]:
    return click.Choice(list(map(str, words)), case_sensitive=False)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes = click.option("--yes", "-y", is_flag=True, help="Go ahead without asking.")
note = click.option("--note", help="Why. It is kept in the event.")
config = click.option(
    "--config",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The settings.  [default: broker.toml, if there is one]",
)
project = click.option("--project", help="Only in this project.")
zone = click.option("--zone", help="Only in this zone.")
group = click.option("--group", help="Only members of this instance group.")
template = click.option("--template", help="Only VMs made from this template.")
labels = click.option(
    "--label",
    "labels",
    type=label,
    multiple=True,
    metavar="KEY=VALUE",
    help="Only VMs with this label; * is any value. Repeatable.",
)
sources = click.option("--source", "sources", multiple=True, help="Only this source. Repeatable.")


def fleet(command: Callable[..., Any]) -> Callable[..., Any]:
    """The filters that choose a set of VMs."""
    source = click.option("--source", help="Only this source.")
    return project(zone(labels(group(template(source(command))))))


def list_if_alone(context: click.Context, listing: click.Command, as_json: bool) -> None:
    """For a command group that runs `list` when it is given no subcommand."""
    if context.invoked_subcommand is None:
        listing.invoke(listing.make_context("list", ["--json"] if as_json else [], context))
    elif as_json:
        raise click.UsageError(f"Put --json after `{context.invoked_subcommand}`.")
