"""All that commands print. Guests write much of it, so nothing reaches a terminal unescaped."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import click

from broker.cli.failures import Exit, Failure

_COLOURS = {
    **dict.fromkeys(
        ["ok", "ready", "pinned", "approved", "adopted", "matches", "active", "enabled"], "green"
    ),
    **dict.fromkeys(
        [
            "warning",
            "held",
            "changed",
            "unproven",
            "not_approved",
            "degraded",
            "behind",
            "stale",
            "stalled",
            "paused",
        ],
        "yellow",
    ),
    **dict.fromkeys(
        ["fault", "broken", "failed", "failing", "rejected", "silent", "disabled"], "red"
    ),
}


class State(str):
    """A word that is shown in the colour of its meaning."""


def safe(text: str) -> str:
    """Spells out what a terminal would obey or hide: escapes, line breaks, bidi controls."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    _write(safe(line))


def note(line: str) -> None:
    """A message for the user. It goes to standard error, to stay out of pipes."""
    click.echo(safe(line), err=True)


def show_json(document: object, indent: int | None = 2) -> None:
    _write(json.dumps(document, indent=indent))  # all ASCII, so it needs no further escaping


def show_json_list(pages: Iterator[dict[str, Any]], field: str) -> None:
    """Prints the pages of a list as one list, and keeps none of them."""
    page = next(pages)
    click.echo(f'{{\n  "revision": {page["revision"]},\n  "{field}": [', nl=False)
    before = "\n"
    for item in chain(page.pop(field), (item for later in pages for item in later[field])):
        click.echo(before + textwrap.indent(json.dumps(item, indent=2), "    "), nl=False)
        before = ",\n"
    click.echo('\n  ],\n  "next": null\n}')


def show_value(value: str | Mapping[str, str]) -> None:
    """A file or a program gets a guest's value byte for byte."""
    if not isinstance(value, str):
        show_json(value)
    elif sys.stdout.isatty():
        for line in value.removesuffix("\n").split("\n"):
            say(line)
    else:
        click.echo(value.encode(), nl=False)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    if not cells:
        note(empty)
        return
    if heads:
        cells.insert(0, [head.upper() for head in heads])
    *widths, _ = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join(map(_paint, row, [*widths, 0], strict=True)).rstrip() for row in cells]
    if heads:
        lines[0] = click.style(lines[0], bold=True)
    _write("\n".join(lines))


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Failure(Exit.FAILED, "Nothing was changed. To go ahead, add --yes.")
    if not click.confirm(safe(question), err=True):
        raise Failure(Exit.FAILED, "Nothing was changed.")


def ago(timestamp: str | None) -> str:
    if timestamp is None:
        return "never"
    seconds = max(0, (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds())
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cell(value: object) -> str:
    if isinstance(value, State):
        return State(safe(value))
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list):
        value = ",".join(value) or None
    return "-" if value is None else safe(str(value))


def _paint(cell: str, width: int) -> str:
    colour = _COLOURS.get(cell) if isinstance(cell, State) else None
    return (click.style(cell, fg=colour) if colour else cell) + " " * (width - len(cell))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    click.echo(printable, color=False if os.environ.get("NO_COLOR") else None)
