"""Lets a form act only once, however often a browser sends it, and to whichever replica."""

import secrets
from datetime import timedelta

from sqlalchemy import delete, insert

from broker.auth import tokens
from broker.errors import Problem
from broker.store.tables import SentForm
from broker.store.transaction import Transaction

FIELD = "form_id"
REMEMBERED_FOR = timedelta(days=30)


def new_id() -> str:
    return secrets.token_urlsafe(16)


def claim(tx: Transaction, form_id: str) -> None:
    digest = tokens.digest(form_id)
    if tx.session.get(SentForm, digest):
        detail = (
            "This form was sent before, so nothing was done this time. "
            "Go back to see how things stand."
        )
        raise Problem(409, "sent_twice", detail)
    tx.session.execute(delete(SentForm).where(SentForm.sent_at < tx.now - REMEMBERED_FOR))
    tx.session.execute(insert(SentForm).values(digest=digest, sent_at=tx.now))
