"""A fleet under `auto_accept` is adopted as it runs."""

import shutil
import time

from tests.boots.test_life import MAIN_PID, run_as_documented
from tests.salt.sites import Site, id_of
from tests.support.broker import LABELS
from tests.support.guest import SCRIPT
from tests.support.machine import Machine
from tests.support.salt import eventually


def test_minions_with_mixed_ids_are_adopted_with_no_reboot_and_one_is_rebuilt(tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    # Left alone, the broker would read these old VMs again in half an hour.
    with Site(tmp_path, compute={"settled_seconds": 1800}) as site:
        settings = {"auto_accept": True, "file_roots": {"base": [str(tmp_path)]}}
        master = site.master("3008", **settings).start()
        fleet = {}
        for own_id in (None, "legacy-db"):
            vm = site.vm(age_seconds=86_400)
            fleet[own_id or id_of(vm)] = machine = site.enter_context(
                Machine(site.cloud, vm, master)
            )
            own = f"master: 127.0.0.1\nid: {own_id or id_of(vm)}\n"
            machine.write("/etc/salt/minion", own, append=True)
            machine.boot()
            site.cloud.set_metadata(vm, {"bootstrap-proof": "serial"})
        eventually(lambda: all(map(master.starts, fleet)) and master.pings(*fleet))
        eventually(lambda: all(site.broker.instance(m.vm)["read_at"] for m in fleet.values()))

        def state():
            return [(master.key(i), machine.run(MAIN_PID).stdout) for i, machine in fleet.items()]

        before, began = state(), time.time()
        run_as_documented(master, "--publish", "*")
        assert "Adopted 2 keys." in site.command("salt", "adopt", master.pki, "--yes", "--keep-ids")
        site.await_applied(master)
        assert master.pings(*fleet)
        assert (state(), master.rotations()) == (before, 0)
        events = master.events("salt/key") + master.events("salt/auth")
        assert not [event for event in events if event["at"] > began]
        assert all(key["proven"] for key in site.broker.keys(state="approved"))

        old = fleet.pop("legacy-db")
        old.power_off()
        site.cloud.delete(old.vm)
        metadata = {"startup-script": SCRIPT.read_text(), "bootstrap-proof": "serial"}
        metadata |= {"bootstrap-minion-id": "legacy-db", **site.metadata_for(master)}
        master.stop()  # the manual's last step
        master.configure({"url": site.broker.url, "token": site.token}, auto_accept=False)
        master.start()
        vm = site.cloud.create(
            old.vm.project, old.vm.zone, old.vm.name, labels=LABELS, metadata=metadata
        )
        rebuilt = site.enter_context(Machine(site.cloud, vm, master)).boot()
        eventually(lambda: master.pings("legacy-db", *fleet))
        assert master.key("legacy-db") == rebuilt.public_key
