import asyncio

import pytest

from broker import config
from broker.pollers import replies
from broker.pollers.compute import LISTING_VERSION, Compute, ComputeError


def listing(compute, vm):
    return asyncio.run(compute.list_page(vm.project, {}, "", detailed=True))


@pytest.fixture
def compute(cloud):
    return Compute(config.Compute(endpoint=cloud.url))


def test_a_listing_asks_for_the_clients_version_and_gives_the_same_facts(compute, boot):
    vm, sent = boot(group="web", template="v1"), []
    compute.session.hooks["response"].append(lambda reply, **_: sent.append(reply.request.headers))
    [listed] = listing(compute, vm).instances
    assert listed.facts == asyncio.run(compute.get(vm.project, vm.zone, vm.name))
    assert [headers["x-goog-api-version"] for headers in sent] == [LISTING_VERSION] * 2


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"items":{"zones/z":{"instances":[{}]}}}'])
def test_a_reply_that_is_no_listing_is_a_fault_and_not_an_empty_project(compute, boot, body):
    compute.session.hooks["response"].append(lambda reply, **_: setattr(reply, "_content", body))
    with pytest.raises(ComputeError, match="No usable answer"):
        listing(compute, boot())


@pytest.mark.parametrize("code", [b"UNREACHABLE", b"PARTIAL_SUCCESS"])
def test_a_zone_with_a_warning_may_lack_vms(code):
    body = b'{"items":{"zones/us-east1-b":{"warning":{"code":"%b"}}}}' % code
    assert replies.page("p", body, detailed=False).unreachable == {"us-east1-b"}
