"""Key records as the broker serves them, for tests that have no broker."""

from datetime import UTC, datetime, timedelta

STATES = {
    "approved": "approved",
    "held": "held",
    "turned down": "rejected",
    "banned while held": "held",
    "unbanned while held": "held",
}


def pem(key):
    return f"-----BEGIN PUBLIC KEY-----\n{key}\n{key}\n-----END PUBLIC KEY-----\n"


def record(what, key, at, vm="1", by=None, minion_id="web", name="web-1", **fields):
    """`what` is one of STATES, or why the key was revoked. "rotated" is replaced unattended."""
    decided_at = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=at)
    return {
        "source": "acme",
        "project": "acme",
        "zone": "europe-west1-c",
        "name": name,
        "instance_id": vm,
        "minion_id": minion_id,
        "public_key": pem(key),
        "fingerprint": key,
        "state": STATES.get(what, "revoked"),
        "reasons": ["banned"] if what == "banned while held" else [],
        "revoked_because": None if what in STATES else what.replace("rotated", "replaced"),
        "decided_at": decided_at.isoformat().replace("+00:00", "Z"),
        "decided_by": by if what in ("approved", "held", "gone", "rotated") else "ops",
        **fields,
    }
