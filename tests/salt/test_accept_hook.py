"""examples/accept-hook, with a real salt-api and reactor and no engine running."""

import base64
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
import yaml
from standardwebhooks import Webhook

from tests.salt.records import record
from tests.salt.sites import QUICK_VERSIONS, Site, id_of
from tests.support.broker import free_port
from tests.support.salt import Master, eventually, listening

EXAMPLE = Path(__file__).parents[2] / "examples/accept-hook"


@pytest.fixture(scope="module", params=QUICK_VERSIONS)
def hook(request, tmp_path_factory):
    allowed = {"allow_networks": ["127.0.0.0/8"]}
    with Site(tmp_path_factory.mktemp("site"), webhooks=allowed) as site:
        master = site.master = site.enter_context(Master(request.param))
        text = (EXAMPLE / "master.conf").read_text().replace("/etc/salt", str(master.config))
        settings, port = yaml.safe_load(text), free_port()
        settings["rest_cherrypy"].update(host="127.0.0.1", port=port, disable_ssl=True)
        master.configure(**settings)
        shutil.copy(EXAMPLE / "accept-hook.sls", master.config)

        site.url = f"http://127.0.0.1:{port}/hook/bootstrap-broker"
        site.secret = site.broker.http.post("/v1/webhooks", json={"url": site.url}).json()["secret"]
        (master.config / "accept-hook.secret").write_text(f"\ufeff{site.secret}\r\n", "utf-8")
        master.start().daemon("salt-api")
        eventually(lambda: listening(port))
        eventually(lambda: post(site, "probe") and master.key("probe"))  # the reactor is up
        yield site


def post(hook, minion_id, secrets=None, age=0, change=lambda body: body, **headers):
    """An approval as the broker would send it, unless told otherwise."""
    key = record("approved", minion_id, 1, vm=minion_id, minion_id=minion_id, by="Zoë")
    body = json.dumps({"type": "key.approved", "data": key}, ensure_ascii=False)
    sent = datetime.now(UTC) - timedelta(seconds=age)
    signatures = (Webhook(secret).sign("id", sent, body) for secret in secrets or [hook.secret])
    headers = {
        "content-type": "application/json",
        "webhook-id": "id",
        "webhook-timestamp": str(int(sent.timestamp())),
        "webhook-signature": " ".join(signatures),
        **{name.replace("_", "-"): value for name, value in headers.items()},
    }
    return httpx.post(hook.url, content=change(body), headers=headers, trust_env=False).is_success


def test_a_webhook_gets_a_real_minion_accepted_and_another_removes_it(hook):
    master = hook.master
    with hook.guest(master) as guest:
        minion_id = id_of(guest.vm)
        guest.boot()
        eventually(lambda: master.starts(minion_id) and master.pings(minion_id))
        assert master.events("salt/key", act="accept", id=minion_id)

        guest.systemctl("stop")
        (master.pki / "minions" / minion_id).unlink()  # as a racing sign-in does on 3008
        guest.systemctl("start")
        eventually(lambda: len(master.starts(minion_id)) > 1)

        hook.act(guest.vm, "reject", guest.public_key)
        eventually(lambda: not master.key(minion_id) and master.rotations())


def test_only_a_fresh_and_rightly_signed_request_changes_anything(hook):
    other = "whsec_" + base64.b64encode(b"another secret").decode()
    forgeries = {
        "wrong-secret": {"secrets": [other]},
        "unsigned": {"webhook_signature": ""},
        "old": {"age": 600},
        "early": {"age": -600},
        "no-time": {"webhook_timestamp": "soon"},
        "other-id": {"webhook_id": "other"},
        "changed": {"change": lambda body: body.replace("Zoë", "Eve")},
    }
    for minion_id, how in forgeries.items():
        assert post(hook, minion_id, **how)
    post(hook, "rotating", secrets=[other, hook.secret])
    eventually(lambda: hook.master.key("rotating"))  # the reactor works in order
    assert [minion_id for minion_id in forgeries if hook.master.key(minion_id)] == []
    assert hook.master.log().count("wrong signature or an old timestamp") == len(forgeries)
    assert "Traceback" not in hook.master.log()
