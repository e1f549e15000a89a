"""Terraform's `external` protocol: one JSON object of strings in, and one out."""

import json
import sys

import click

from broker.cli import naming, terminal, waiting
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure

MAX_QUERY_BYTES = 2**20

_NAMES = ("project", "zone", "group", "template")
_PARAMETERS = (
    "for",
    "name",
    *_NAMES,
    "equals",
    "instance_id",
    "count",
    "max_failed",
    "gate",
    "label",
    "timeout",
    "until",
    "include",
)
_GCLOUDS_WORDS = {"instance": "name", "query_path": "for"}
_EXAMPLE = '{"name": "web-1", "for": "my-namespace/my-key"}'


@click.command()
def external() -> None:
    """Wait as the program of Terraform's `data "external"`.

    The query on standard input takes the parameters of /v1/wait, or gcloud's `instance` and
    `query_path` for `name` and `for`. The result has `value`. The token stays out of the state.

    \b
    Example:
      echo '{"name": "web-1", "for": "my-namespace/my-key"}' | broker external
    """
    if sys.stdin.isatty():
        raise Failure(Exit.USAGE, f"Send a query on standard input, such as {_EXAMPLE}.")
    query = _query(sys.stdin.buffer.read(MAX_QUERY_BYTES + 1))
    ready = waiting.hold(Client(), query)
    found = ready["instances"]
    if "value" in ready:
        result = found[0]
    else:
        result = {"value": {naming.address(vm): vm["value"] for vm in found}, "instances": found}
    terminal.show_json({key: _as_text(value) for key, value in result.items()}, indent=None)


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _query(text: bytes) -> Record:
    query: Record = {}
    for typed, value in _pairs(text):
        word = typed.strip().lower()
        name = _GCLOUDS_WORDS.get(word, word)
        if name not in _PARAMETERS:
            raise _malformed(f"has the unknown key {typed!r}; it takes {', '.join(_PARAMETERS)}")
        if not isinstance(value, str | None):
            raise _malformed(f"must have a string for {typed!r}")
        # Terraform sends null or "" for an unset variable. Only for `equals` is "" a value.
        if value is None or (name != "equals" and not (value := value.strip())):
            continue
        if word == "query_path" and "/" not in value:
            value += "/"
        if name in _NAMES:
            value = value.lower()
        if query.setdefault(name, value) != value:
            raise _malformed(f"gives {name!r} twice")
    if "for" not in query:
        raise _malformed("needs `for`, such as key, ready or NAMESPACE/KEY")
    for name in query.keys() & {"label", "include"}:
        query[name] = ["".join(each.split()) for each in query[name].split(",")]
    if "name" in query:
        query |= waiting.place(query["name"])
    return query


def _pairs(text: bytes) -> tuple[tuple[str, object], ...]:
    if len(text) > MAX_QUERY_BYTES:
        raise _malformed("is over 1 MiB")
    try:
        pairs = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except ValueError, RecursionError:
        pairs = None
    if not isinstance(pairs, tuple):
        raise _malformed(f"must be one JSON object, such as {_EXAMPLE}")
    return pairs


def _malformed(how: str) -> Failure:
    return Failure(Exit.USAGE, f"The query {how}.")
