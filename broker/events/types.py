"""The types of event. A subject emits its own with `tx.emit`."""

from enum import StrEnum


class EventType(StrEnum):
    INSTANCE_DISCOVERED = "instance.discovered"
    INSTANCE_UPDATED = "instance.updated"
    INSTANCE_DELETED = "instance.deleted"
    ATTRIBUTE_SET = "attribute.set"
    ATTRIBUTE_DELETED = "attribute.deleted"
    KEY_APPROVED = "key.approved"
    KEY_HELD = "key.held"
    KEY_REJECTED = "key.rejected"
    KEY_REVOKED = "key.revoked"
    KEY_BANNED = "key.banned"
    KEY_UNBANNED = "key.unbanned"
    MINION_JOINED = "minion.joined"
    MINION_HIGHSTATE = "minion.highstate"
    SOURCE_PAUSED = "source.paused"
    SOURCE_RESUMED = "source.resumed"
    HOST_KEYS_PINNED = "host_keys.pinned"
    HOST_KEYS_CHANGED = "host_keys.changed"
    SOURCE_FAILING = "source.failing"
    SOURCE_RECOVERED = "source.recovered"
    ZONE_FAILING = "zone.failing"
    ZONE_RECOVERED = "zone.recovered"
    DATABASE_RESTORED = "database.restored"
    TOKEN_CREATED = "token.created"
    TOKEN_REVOKED = "token.revoked"
    WEBHOOK_CHANGED = "webhook.changed"


FOR_ADMINS = (EventType.TOKEN_CREATED, EventType.TOKEN_REVOKED, EventType.WEBHOOK_CHANGED)
