"""Every page, filled with awkward text: accessible, inert, and no wider than a phone."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.broker import KEY, STATUS, eventually, free_port, new_key

MARKUP = '<img src=x id="injected">"\'</pre></code>'
AWKWARD = f"{MARKUP}\u202edesrever\x1b[31m\x00{'W' * 200}"


def check(page):
    assert page.locator("#injected").count() == 0, page.url
    assert not {"\u202e", "\x1b", "\x00"} & set(page.content()), page.url
    acting = "form[method=post]:not([action^='/sign-'], :has([formaction]), :has([name=form_id]))"
    assert page.locator(acting).count() == 0, page.url
    for scheme, width in (("light", 1280), ("dark", 320)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url
        faults = Axe().run(page).response["violations"]
        serious = [fault for fault in faults if fault["impact"] in ("serious", "critical")]
        found = [(fault["id"], fault["nodes"][0]["html"]) for fault in serious]
        assert found == [], (page.url, scheme)


def test_the_pages_of_an_empty_broker(page):
    for path in ("/", "/sources", "/sign-in"):
        page.goto(path)
        check(page)


@pytest.mark.slow
def test_the_pages_of_a_troubled_fleet(page, broker, boot, cloud):
    hook = {"url": f"http://127.0.0.1:{free_port()}/{'w' * 200}", "description": MARKUP}
    endpoint = broker.http.post("/v1/webhooks", json=hook).json()["id"]
    published = {
        KEY: new_key(),
        STATUS: f"failed: {AWKWARD}",
        "salt/minion-id": AWKWARD,
        "app/short": AWKWARD[:50],
        "app/huge": AWKWARD.ljust(256 * 1024 - 2, "W"),
    }
    vm = boot("w" * 63, group="web", template="web-v1", attributes=published)
    approved = broker.await_key(vm, "approved")
    cloud.publish(vm, KEY, AWKWARD)
    broker.await_key(vm, "held")
    broker.await_key(boot("late", age_seconds=86_400, attributes={KEY: new_key()}), "held")
    conflict = {"minion_id": approved["minion_id"], "detail": AWKWARD}
    for name, said in (("a", {}), ("b", {"problem": AWKWARD, "conflicts": [conflict]})):
        report = {"revision": approved["revision"], "salt_version": MARKUP, **said}
        assert broker.http.put(f"/v1/masters/{name}", json=report).is_success
    cloud.fault(status=403, reason="forbidden", message=MARKUP)
    eventually(lambda: broker.get("/v1/sources")["sources"][0]["faults"])

    one_vm = f"/vms/{vm.project}/{vm.zone}/{vm.name}"
    hooks = ("/webhooks", f"/webhooks/{endpoint}", f"/webhooks/{endpoint}/edit")
    for path in (
        "/",
        one_vm,
        "/sources",
        "/events",
        *hooks,
        "/tokens",
        "/incident?group=web",
        "/review",
    ):
        page.goto(path)
        check(page)
    page.get_by_label("Select all on this page").check()
    page.get_by_role("button", name="Approve selected").click()
    expect(page.get_by_text("Skipped. This key can't be approved.")).to_be_visible()
    check(page)

    page.goto(one_vm)
    expect(page.locator("#attributes")).to_contain_text(MARKUP + r"\u202edesrever\x1b[31m\x00")
    page.get_by_role("link", name="Open the whole value").click()
    expect(page.locator("body")).to_contain_text("W" * 1000)
    assert page.locator("#injected").count() == 0


def test_peoples_text_stays_whole_and_one_vm_squeezes_no_other(page, broker, boot):
    persian, family = "می\u200cگیرم", "👨\u200d👩\u200d👧 ❤️\u200d🔥"
    published = {"a/persian": persian, "a/emoji": family, "a/hidden": "ad\u200dmin", "a/none": ""}
    vm = boot("plain", attributes=published)
    eventually(lambda: (broker.instance(vm) or {}).get("guest_attributes"))
    page.goto(f"/vms/{vm.project}/{vm.zone}/{vm.name}")
    expect(page.locator("#attributes pre")).to_have_count(4)
    shown = page.locator("#attributes pre").all_text_contents()
    assert sorted(shown) == sorted([persian, family, r"ad\u200dmin", "empty"])

    page.goto("/")
    cell = page.get_by_role("cell").filter(has_text="plain")
    before = cell.bounding_box()
    boot("wordy", labels={"salt": "minion"} | {f"k{n}".ljust(63, "k"): "v" * 63 for n in range(63)})
    expect(page.locator("#vms tbody tr")).to_have_count(2)
    after = cell.bounding_box()
    assert after["width"] == before["width"]
    assert abs(after["height"] - before["height"]) <= 1  # it now shares a border
    assert page.get_by_role("row").filter(has_text="wordy").bounding_box()["height"] < 100
