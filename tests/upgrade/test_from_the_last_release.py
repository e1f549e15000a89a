"""The steps of CHANGELOG.md, in their order."""

import shutil
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from broker import pem
from broker.store.tables import metadata
from tests.salt.sites import id_of
from tests.support.broker import PROJECT, STATUS, ZONE, on_both_databases
from tests.support.guest import Guest
from tests.support.salt import Master, eventually, minion_settings, write_config
from tests.support.ssh import await_host_keys
from tests.support.terraform import Terraform

pytestmark = pytest.mark.slow

MODULES = Path(__file__).parents[2] / "terraform/modules"
MAIN = """
provider "google" {
  project = "acme-prod"
  zone    = "europe-west1-c"
}
variable "url" {}
variable "token" {}
variable "finger" {}

module "guest" {
  source = "./modules/guest"
  labels = { salt = "minion", role = "web" }
  salt   = { masters = ["127.0.0.1"], master_finger = var.finger }
}
resource "google_compute_instance" "web" {
  name         = "web-1"
  machine_type = "e2-small"
  labels       = module.guest.labels
  metadata     = module.guest.metadata
  boot_disk {
    initialize_params { image = "debian-cloud/debian-12" }
  }
  network_interface { network = "default" }
}
module "one" {
  source   = "./modules/wait"
  url      = var.url
  token    = var.token
  timeout  = 30
  wait_for = "key"
  instance = google_compute_instance.web
}
module "fleet" {
  source   = "./modules/wait"
  url      = var.url
  token    = var.token
  timeout  = 30
  wait_for = "ready"
  fleet    = { project = "acme-prod", labels = { role = "web" }, min_size = 2 }
}
resource "terraform_data" "downstream" {
  triggers_replace = [module.one.value, module.one.minion_id, module.fleet.instances]
}
"""


@on_both_databases
def test_the_broker_keeps_every_key_event_token_and_delivery(site, released):
    broker = site.broker
    conflict = {"minion_id": id_of(site.vms["waived"]), "detail": "Another key ☃"}
    report = {"revision": broker.get("/v1/keys")["revision"], "conflicts": [conflict]}
    broker.http.put("/v1/masters/salt-1", json=report).raise_for_status()
    eventually(lambda: site.stages()["approved"] == ("ready", []))
    assert broker.wait("ready", site.vms["held"]).status_code == 200
    site.check_webhook()
    site.receiver.stop()
    site.add("undelivered", "approved")
    decisions, stages, events = site.decisions(), site.stages(), broker.events()
    tokens = broker.get("/v1/tokens")["tokens"]

    with site.always_ready(site.vms["approved"], site.vms["stopped"]):
        site.upgrade_broker()
        site.read_again()
        await_host_keys(broker, site.vms["approved"], "pinned")
        eventually(lambda: broker.instance(site.vms["approved"])["external_ip"])

    with broker.open_database() as database, database.read() as db:
        database.verify()
        assert compare_metadata(MigrationContext.configure(db.session.connection()), metadata) == []
    assert site.decisions() == decisions
    assert site.stages() == stages
    assert broker.keys(site.vms["waived"])[0]["facts"]["labels"] == {"salt": "minion"}
    assert broker.events()[: len(events)] == events
    since = broker.events()[len(events) :]
    kinds = {(event["type"], *(event["data"].get("changed") or ())) for event in since}
    assert kinds == {("host_keys.pinned",), ("instance.updated", "external_ip")}
    assert broker.get("/v1/masters")["masters"][0]["conflicts"] == [conflict]
    assert [t["name"] for t in broker.get("/v1/tokens")["tokens"]] == [t["name"] for t in tokens]
    assert broker.client(site.salt_token).get("/v1/keys").status_code == 200
    assert broker.client(site.revoked_token).get("/v1/keys").status_code == 401
    for name in ("approved", "stopped"):
        assert broker.wait("ready", site.vms[name]).status_code == 200
    assert broker.wait("ready", site.vms["held"]).json()["code"] == "key_held"
    site.receiver.start()
    broker.http.post(f"/v1/webhooks/{site.hook['id']}/resume").raise_for_status()
    site.add("new", "approved")
    site.check_webhook()

    # The way back.
    broker.code = released
    broker.restart(database=f"sqlite:///{broker.folder}/before.db")
    assert decisions.items() <= site.decisions().items()


@pytest.mark.timeout(600)
def test_minions_and_terraform_go_on_working_after_each_step(site, released, cloud, tmp_path):
    broker = site.broker
    options = {"url": broker.url, "token": site.salt_token, "name": "salt-1"}
    master = site.enter_context(Master("3008", options))
    (master.config / "engines/bootstrap_broker.py").write_text(broker.command("salt", "engine"))
    # Where that release's manual put them.
    engines = {name: master.settings.pop(name) for name in ("engines", "engines_dirs")}
    write_config(master.config / "master.d/broker.conf", engines)
    write_config(master.config / "master", master.settings)
    master.start()

    (folder := tmp_path / "terraform").mkdir()
    shutil.copytree(released / "terraform/modules", folder / "modules")
    terraform = Terraform(folder, cloud.url)
    terraform.write(MAIN)
    finger = pem.parse((master.pki / "master.pub").read_text()).fingerprint
    terraform.variables = {"url": broker.url, "token": broker.token, "finger": finger}
    terraform.init().apply("-target=google_compute_instance.web")

    def boot(guest):
        guest.systemctl("stop")
        guest.boot(script=guest.write("startup", cloud.metadata(guest.vm)["startup-script"]))

    def new_minion(vm):
        guest = site.enter_context(Guest(vm))
        guest.install_salt(master.version, **minion_settings(master))
        boot(guest)
        return guest

    def another_vm(name):
        labels = {"salt": "minion", "role": "web"}
        return site.boot(name, labels=labels, metadata=cloud.metadata(web))

    def answer(*vms):
        eventually(lambda: master.pings(*map(id_of, vms)))
        eventually(lambda: all(site.stages()[vm.name] == ("ready", []) for vm in vms))

    def accepted():
        return {file.name: file.read_text() for file in (master.pki / "minions").iterdir()}

    def nothing_is_lost():
        site.read_again()
        answer(web, other)
        assert (site.decisions(), site.stages(), accepted()) == before
        [report] = broker.get("/v1/masters")["masters"]
        assert (report["name"], report["conflicts"], report["problem"]) == ("salt-1", [], None)
        site.check_webhook()

    web = cloud.get(PROJECT, ZONE, "web-1")
    other = another_vm("web-2")
    guest, _ = new_minion(web), new_minion(other)
    answer(web, other)
    terraform.apply()
    before = site.decisions(), site.stages(), accepted()

    with site.always_ready(web, other):
        site.upgrade_broker()
        nothing_is_lost()
        assert terraform.changes() == {}

        where = ["--config-dir", master.config, "--python", master.bin / "python"]
        broker.command("salt", "install", *where, token=site.salt_token)
        master.stop()
        master.start()
        eventually(lambda: not broker.get("/v1/masters")["masters"][0]["outdated"])
        nothing_is_lost()

        shutil.rmtree(folder / "modules")
        shutil.copytree(MODULES, folder / "modules")
        assert terraform.init().changes() == {"google_compute_instance.web": "update"}
        terraform.apply()
        assert terraform.changes() == {}
        nothing_is_lost()

    boot(guest)
    assert cloud.attributes(web)[STATUS] == "ready"
    eventually(lambda: broker.keys(web)[0]["proven"] and broker.instance(web)["joined_at"])
    nothing_is_lost()

    pillars = master.job([id_of(web)], "pillar.items", "unmask=True", timeout=60)
    assert pillars[id_of(web)]["bootstrap"]["labels"]["role"] == "web"

    new = another_vm("web-3")
    new_minion(new)
    answer(new)
    cloud.delete(other)
    eventually(lambda: master.key(id_of(other)) is None)
