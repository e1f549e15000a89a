"""Real masters serve the example that gives each role its own secret, to real minions."""

from pathlib import Path

import pytest

from tests.salt.sites import NAMES, QUICK_VERSIONS, Site, id_of
from tests.support.broker import KEY, LABELS, PROJECT, SOURCE, ZONE
from tests.support.salt import Minion, eventually

EXAMPLE = Path(__file__).parents[2] / "examples/role-secrets/pillar"
DB, WEB = (f"{role}@acme-prod.iam.gserviceaccount.com" for role in ("db", "web"))
CLAIM = {"bootstrap": {"service_account": DB, "labels": {"role": "db", "extra": "x"}}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    sources = [{**SOURCE, "service_accounts": [DB, WEB]}]
    with Site(tmp_path_factory.mktemp("site"), sources=sources) as site:
        yield site


@pytest.fixture(scope="module", params=QUICK_VERSIONS)
def master(request, site):
    with site.master(request.param).serve_pillar(EXAMPLE) as master:
        yield master.start()


@pytest.fixture
def new_minion(site):
    def new_minion(master, account, name=None, **labels):
        spec = {"service_account": account, "labels": LABELS | labels}
        vm = site.cloud.create(PROJECT, ZONE, name or next(NAMES), **spec)
        minion = site.enter_context(Minion(master, id_of(vm)))
        made.append(minion)
        site.cloud.publish(vm, KEY, minion.public_key)
        eventually(lambda: master.key(minion.id) == minion.public_key)
        return vm, minion

    made = []
    yield new_minion
    for minion in made:
        minion.stop()


def secrets(pillar):
    assert "_errors" not in pillar, pillar["_errors"]
    return {"db_password", "session_key"} & pillar.keys()


def test_nothing_that_a_minion_sends_or_relabels_gets_it_another_role(site, master, new_minion):
    vm, web = new_minion(master, WEB, role="web")
    labels = {**LABELS, "role": "web"}
    facts = {
        "project": PROJECT,
        "zone": ZONE,
        "name": vm.name,
        "instance_id": vm.instance_id,
        "source": PROJECT,
        "service_account": WEB,
        "group": None,
        "labels": labels,
        "current_labels": labels,
    }
    honest = {"bootstrap": facts, "session_key": "example-web-secret"}
    assert web.pillar() == honest
    assert web.pillar(grains={"role": "db", **CLAIM}) == honest
    assert web.pillar(sent={"own": 1, **CLAIM}) == {"own": 1, **honest}
    assert web.pillar(sent={"bootstrap": [CLAIM["bootstrap"]]}) == honest

    site.cloud.set_service_account(vm, DB)
    site.cloud.relabel(vm, {**LABELS, "role": "db"})
    eventually(lambda: web.pillar()["bootstrap"]["current_labels"]["role"] == "db")
    facts["current_labels"] = {**LABELS, "role": "db"}
    assert web.pillar() == honest

    shown = site.command("keys", "approve", vm.name, "--yes")
    assert f'service_account: "{WEB}" -> "{DB}"' in shown
    eventually(lambda: secrets(web.pillar()) == {"db_password"})
    assert web.pillar()["bootstrap"]["labels"]["role"] == "db"


def test_salt_targets_by_the_facts_and_states_use_them(master, new_minion):
    vm, db = new_minion(master, DB, **{"db-role": "primary"})
    db.start()
    eventually(lambda: master.starts(db.id))
    state = "{{ pillar.bootstrap.name }}-{{ pillar.db_is_primary }}: test.nop"
    target = f"bootstrap:instance_id:{vm.instance_id}"
    done = master.command("salt", "-t", "60", "-I", target, "state.template_str", state)
    assert f"ID: {vm.name}-True" in done.stdout, done.stdout + done.stderr


def test_a_key_accepted_by_hand_gets_no_facts_even_under_an_approved_id(master, new_minion):
    _, db = new_minion(master, DB)
    for minion_id in (db.id, "outsider"):
        with Minion(master, minion_id) as stranger:
            master.put_key(minion_id, stranger.public_key)
            assert stranger.pillar(sent=CLAIM) == {}


@pytest.mark.parametrize("version", QUICK_VERSIONS)
def test_a_cache_keeps_no_old_role_and_faults_are_loud(site, version, new_minion):
    with site.master(version, pillar_cache=True).serve_pillar(EXAMPLE).start() as master:
        vm, db = new_minion(master, DB, role="db")
        assert secrets(db.pillar()) == {"db_password"}
        site.cloud.relabel(vm, LABELS)
        eventually(lambda: db.pillar()["bootstrap"]["current_labels"] == LABELS)

        site.cloud.delete(vm)
        _, successor = new_minion(master, WEB, name=vm.name, role="db")
        assert successor.id == db.id
        assert secrets(successor.pillar(sent=CLAIM)) == {"session_key"}
        assert successor.pillar()["bootstrap"]["service_account"] == WEB

        # The broker is out of reach from here on.
        master.stop()
        master.configure({"url": "http://127.0.0.1:1", "token": "x"}, pillar_cache=False)
        master.start()
        successor.stop()
        assert secrets(successor.pillar()) == {"session_key"}

        ledger = master.pki / "bootstrap_broker.db"
        for damage in (lambda: ledger.write_text("noise" * 1000), ledger.unlink, ledger.touch):
            damage()
            pillar = successor.pillar(sent=CLAIM)
            assert list(pillar) == ["_errors"]
            assert f"can't read this minion's facts from {ledger}" in pillar["_errors"][0]
