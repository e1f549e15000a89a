#!py
"""A reactor that checks a webhook from the bootstrap broker, and has the engine apply its key.

The work is done here and not in a runner, so that events keep their order and a forged request
starts no job.
"""

import base64
import hmac
import json
import logging
import time
from pathlib import Path

# Not `import salt`: the renderer gives that name another meaning.
from salt.loader import engines
from salt.utils.stringutils import to_bytes

log = logging.getLogger(__name__)

TOLERANCE_SECONDS = 300
KEY_EVENTS = ("key.approved", "key.revoked", "key.rejected", "key.held", "key.unbanned")


def is_signed(headers, body):
    """Standard Webhooks 1.0. While a secret is being rotated there are two signatures."""
    headers = {name.lower(): value for name, value in headers.items()}
    sent = headers.get("webhook-timestamp", "")
    if not sent.isdecimal() or abs(time.time() - float(sent)) > TOLERANCE_SECONDS:
        return False
    secret = Path(__opts__["accept_hook_secret_file"]).read_text("utf-8-sig").strip()
    if not secret.startswith("whsec_"):
        log.error("accept-hook: accept_hook_secret_file must hold the webhook's whsec_ secret")
        return False
    key = base64.b64decode(secret.removeprefix("whsec_"))
    signed = f"{headers.get('webhook-id')}.{sent}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256"))
    offered = headers.get("webhook-signature", "").encode().split()
    return any(hmac.compare_digest(expected, signature) for signature in offered)


def apply(records=(), minion_ids=()):
    opts = dict(__opts__)
    found = engines(opts, {}, {}, None)["bootstrap_broker.apply"](opts, records, minion_ids)
    for minion_id, status in found.items():
        if status.conflict:
            log.warning("accept-hook: %r: %s", minion_id, status.conflict)


def run():
    if tag == "salt/auth":
        if data.get("act") != "accept":  # a sign-in that races with an accept can undo it
            apply(minion_ids=[data["id"]])
        return {}

    body = to_bytes(data.get("body", ""))
    if not is_signed(data.get("headers", {}), body):
        log.warning("accept-hook: ignored a request with a wrong signature or an old timestamp")
    elif (event := json.loads(body))["type"] in KEY_EVENTS:
        apply(records=[event["data"]])
    return {}
