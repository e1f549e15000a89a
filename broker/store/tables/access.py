"""Tokens, and who is signed in to the dashboard."""

from datetime import datetime

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from broker.model import Scope
from broker.store.columns import Base, unique_where


class Token(Base):
    __tablename__ = "tokens"

    digest: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    scope: Mapped[Scope]
    projects: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    created_at: Mapped[datetime]
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]

    __table_args__ = (unique_where("one_live_token_for_a_name", "name", "revoked_at IS NULL"),)


class SignIn(Base):
    """A browser's session, or a link that can be traded for one. Only the hash is stored."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    token_digest: Mapped[str] = mapped_column(ForeignKey("tokens.digest", ondelete="CASCADE"))
    is_link: Mapped[bool]
    expires_at: Mapped[datetime]


class SentForm(Base):
    """A form of the dashboard that has acted, by the hash of its id."""

    __tablename__ = "sent_forms"

    digest: Mapped[str] = mapped_column(primary_key=True)
    sent_at: Mapped[datetime]
