"""Tokens. These commands can work on the database, so the first token needs no other."""

import os
from datetime import UTC, datetime
from pathlib import Path

import click

from broker.cli import db, options, terminal
from broker.cli.client import Client, has_credentials, segment
from broker.cli.failures import Exit, Failure
from broker.cli.terminal import State
from broker.model import Scope


@click.group()
def token() -> None:
    """Create, list and revoke tokens.

    With --config, BROKER_DATABASE, or a broker.toml or broker.db in this folder, they work on that
    database, whether or not the broker runs. Otherwise they ask the broker at BROKER_URL, which
    needs the scope admin.
    """


@token.command()
@click.argument("name")
@click.option(
    "--scope", type=options.one_of(Scope), required=True, help="Each includes those before it."
)
@click.option("--project", "projects", multiple=True, help="Limit it to this project. Repeatable.")
@click.option(
    "--expires",
    type=options.duration,
    metavar="DURATION",
    help="Such as 12h or 90d.  [default: never]",
)
@options.note
@options.config
def create(
    name: str,
    scope: str,
    projects: tuple[str, ...],
    expires: float | None,
    note: str | None,
    config: Path | None,
) -> None:
    """Print a new token. Only its hash is kept, so it is shown this once.

    \b
    Examples:
      broker token create salt-1 --scope salt > /etc/salt/broker.token
      broker token create ci --scope read --project acme-staging --expires 90d
    """
    from pydantic import ValidationError

    from broker.auth import tokens

    try:
        new = tokens.NewToken(
            name=name,
            scope=Scope(scope),
            projects=projects or None,
            expires_in_seconds=expires,
            note=note,
        )
    except ValidationError as error:
        rules = {
            "name": "NAME is up to 64 letters, digits, dots, dashes and underscores.",
            "projects": "--project is a project's id, such as acme-prod.",
            "expires_in_seconds": "--expires is more than 0, and at most 100 years.",
            "note": "--note is up to 2,000 characters, with no control characters.",
        }
        raise click.UsageError(rules[str(error.errors()[0]["loc"][0])]) from None
    if client := _broker(config):
        secret = client.post("/tokens", **new.model_dump(mode="json"))["token"]
    else:
        with db.opened(config, create=True) as database, database.write() as tx:
            secret = tokens.create(tx, tokens.OWNER, new)
    terminal.say(secret)


@token.command("list")
@options.config
@options.as_json
def list_tokens(config: Path | None, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    from broker.auth import tokens

    if client := _broker(config):
        found = client.get("/tokens")["tokens"]
    else:
        with db.opened(config) as database, database.read() as snapshot:
            found = tokens.describe(snapshot, tokens.OWNER)
    if as_json:
        terminal.show_json({"tokens": found})
        return
    terminal.table(
        ["name", "state", "scope", "projects", "created", "expires"],
        (
            [
                each["name"],
                State("revoked" if each["revoked_at"] else _by_expiry(each["expires_at"])),
                each["scope"],
                each["projects"] or "all",
                terminal.ago(each["created_at"]),
                f"{each['expires_at'][:19]}Z" if each["expires_at"] else "never",
            ]
            for each in found
        ),
        empty="There are no tokens. `broker token create NAME --scope read` makes one.",
    )


@token.command()
@click.argument("name")
@options.note
@options.config
def revoke(name: str, note: str | None, config: Path | None) -> None:
    """Revoke a token. It fails on every replica within a second."""
    from broker.auth import tokens

    if client := _broker(config):
        client.call("DELETE", f"/tokens/{segment(name)}", body={"note": note} if note else None)
    else:
        with db.opened(config) as database, database.write() as tx:
            tokens.revoke(tx, tokens.OWNER, terminal.safe(name), note=note and terminal.safe(note))
    terminal.note(f"Revoked {name}.")


def _broker(config: Path | None) -> Client | None:
    """A database made here would hold tokens that the broker at BROKER_URL refuses."""
    if not os.environ.get("BROKER_URL", "").strip() or db.is_named(config):
        return None
    if not has_credentials():
        raise Failure(
            Exit.DENIED,
            "There is no database here, and the broker at BROKER_URL needs a token with the scope "
            "admin. Set BROKER_TOKEN, or name its database with --config or BROKER_DATABASE.",
        )
    return Client()


def _by_expiry(expires_at: str | None) -> str:
    over = expires_at and datetime.fromisoformat(expires_at) <= datetime.now(UTC)
    return "expired" if over else "active"
