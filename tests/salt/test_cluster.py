"""A real Salt master cluster: two masters on one key folder, each with an engine."""

import pytest

from tests.salt.sites import Site, fingerprint, id_of
from tests.support.broker import KEY
from tests.support.salt import Minion, eventually, form_cluster


@pytest.mark.slow
def test_every_file_holds_its_own_key_and_a_revoked_one_stays_out(tmp_path):
    with Site(tmp_path, compute={"calls_per_minute": 60_000}) as site:
        one, other = masters = [site.master("3008") for _ in range(2)]
        form_cluster(masters, tmp_path)
        for master in masters:
            site.report(master.start())

        approved = site.approve_many(200, masters)
        assert [site.report(master)["conflicts"] for master in masters] == [[], []]
        assert {minion_id: one.key(minion_id) for minion_id in approved} == approved

        vm = site.vm()
        minion = site.enter_context(Minion(other, id_of(vm)))
        site.cloud.publish(vm, KEY, minion.public_key)
        minion.start()
        eventually(lambda: one.starts(minion.id) and one.pings(minion.id))
        eventually(lambda: len(site.broker.events(types="minion.joined")) == 2)
        assert [site.report(master)["warnings"] for master in masters] == [[], []]
        assert site.report(one)["fingerprint"] == fingerprint((one.pki / "cluster.pub").read_text())

        other.token_file.write_text("wrong")  # its engine hears no more from the broker
        other.stop()
        other.start()
        eventually(lambda: "answered 401" in other.log())
        site.act(vm, "reject", minion.public_key)
        eventually(lambda: not one.key(minion.id) and one.events("rotate_cluster_aes_key"))
        for _ in range(2):
            assert not minion.signs_in()
        assert other.events("salt/auth", id=minion.id, act="pend")
        assert one.key(minion.id) is None
