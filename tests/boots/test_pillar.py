"""Root on a booted web VM tries for the database's secret, in the example that the manual gives."""

import json
import shlex

import pytest

from tests.salt.test_pillar import CLAIM, DB, EXAMPLE, WEB, secrets
from tests.support.broker import LABELS
from tests.support.machine import Machine
from tests.support.salt import eventually
from tests.support.tools import SALT_VERSIONS


@pytest.fixture(scope="module", params=SALT_VERSIONS)
def master(request, site):
    with site.master(request.param, {"rotate_seconds": 1}).serve_pillar(EXAMPLE) as master:
        yield master.start()


def pillar(machine):
    """As asked for with the database's facts in the grains, and in the request too."""
    claim = json.dumps(CLAIM)
    machine.write("/etc/salt/grains", claim)
    asked = machine.run(f"salt-call --out json pillar.items pillar={shlex.quote(claim)}")
    return json.loads(asked.stdout)["local"]


def test_no_claim_relabelling_or_inherited_name_gets_another_role(site, master, new_machine, joins):
    db = new_machine(vm={"service_account": DB}).boot()
    joins(db)
    assert secrets(pillar(db)) == {"db_password"}

    db.power_off()
    successor = site.cloud.recreate(db.vm)
    site.cloud.set_service_account(successor, WEB)
    with Machine(site.cloud, successor, master) as web:
        joins(web.boot())
        site.cloud.relabel(successor, {**LABELS, "role": "db"})
        relabelled = eventually(
            lambda: "role" in (found := pillar(web))["bootstrap"]["current_labels"] and found
        )
        assert secrets(relabelled) == {"session_key"}
        assert "role" not in relabelled["bootstrap"]["labels"]  # Salt 3008 masks the values
