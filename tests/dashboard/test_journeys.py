"""What operators come to do, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import press, press_and_confirm
from tests.support.broker import KEY, STATUS, eventually, new_key, path_of
from tests.support.receiver import Receiver

LATE = {"age_seconds": 86_400}
IN_PATHS = {"action": "approve"}
MALFORMED = ("invalid_request", "bad_request")


def test_a_new_vm_appears_is_found_and_has_its_held_key_approved(page, broker, boot):
    expect(page.get_by_text("Get your first VM in")).to_be_visible()
    boot("db-1")
    vm = boot(
        "web-1", labels={"salt": "minion", "role": "web"}, attributes={KEY: new_key()}, **LATE
    )
    expect(page.get_by_text("1 key held for review")).to_be_visible()
    expect(page).to_have_title(re.compile(r"^\(1\) Fleet"))

    page.keyboard.press("/")
    page.keyboard.type("role=web")
    expect(page.locator("#vms tbody tr")).to_have_count(1)
    expect(page).to_have_url("/?q=role%3Dweb")
    page.get_by_role("link", name="web-1").click()
    expect(page.locator("#chain")).to_contain_text("broker keys approve")

    press(page, "Approve")
    expect(page.get_by_text("Published late")).to_be_visible()
    assert broker.keys(vm, "approved") == []
    press(page, "Approve 1 key")
    expect(page.get_by_role("status")).to_have_text("Approved 1 key.")
    [key] = broker.keys(vm, "approved")
    page.goto("/events?type=key.approved")
    expect(page.locator("#events tbody tr")).to_contain_text([key["decided_by"]])


def test_an_approval_is_refused_if_the_key_was_swapped_meanwhile(page, broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    first = broker.await_key(vm, "approved")["fingerprint"]
    cloud.publish(vm, KEY, new_key())
    second = broker.await_key(vm, "held")["fingerprint"]
    page.goto("/review")
    expect(page.locator(".compare .fingerprint")).to_have_text([first, second])
    press(page, "Approve")
    expect(page.get_by_text("It replaces the approved key")).to_contain_text(first)

    cloud.publish(vm, KEY, new_key())
    eventually(lambda: second not in [key["fingerprint"] for key in broker.keys(vm)])
    press(page, "Approve 1 key")

    expect(page.get_by_text("It may have published another")).to_be_visible()
    assert [key["fingerprint"] for key in broker.keys(vm, "approved")] == [first]


def test_updates_keep_ticks_typed_text_focus_and_scroll(page, broker, boot):
    for number in range(1, 7):
        boot(f"late-{number}", attributes={KEY: new_key()}, **LATE)
    page.goto("/review")
    page.get_by_label("Search").fill("late")
    expect(page.locator("#cases > li")).to_have_count(6)
    for name in ("late-5", "late-6"):
        page.get_by_label(f"Select the key of {name}").check()
    watched = page.get_by_label("Select the key of late-6")
    place = watched.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0

    boot("late-0", attributes={KEY: new_key()}, **LATE)
    expect(page.locator("#cases > li")).to_have_count(7)

    expect(watched).to_be_focused()
    assert abs(watched.bounding_box()["y"] - place) <= 1
    expect(page.get_by_label("Search")).to_have_value("late")
    expect(page.get_by_text("2 selected")).to_be_visible()
    press(page, "Reject selected")
    press(page, "Reject 2 keys")
    expect(page).to_have_url("/review?q=late")
    assert [key["name"] for key in broker.keys(state="rejected")] == ["late-5", "late-6"]

    page.get_by_label("Select all on this page").check()
    press(page, "Approve selected")
    press(page, "Approve 5 keys")
    expect(page.get_by_text("No key is held")).to_be_visible()


def test_a_page_says_when_it_is_stale_and_recovers(page, broker, complaints):
    broker.stop()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    broker.start()
    expect(page.locator("#stale")).to_be_empty()
    complaints[:] = [said for said in complaints if "net::ERR_" not in said]

    page.context.clear_cookies()
    expect(page.get_by_role("alert")).to_contain_text("signed out")


def test_a_webhook_is_added_tested_replayed_paused_rotated_and_deleted(
    page, broker, boot, complaints
):
    with Receiver() as receiver:
        page.goto("/webhooks")
        page.get_by_label("URL").fill(receiver.url)
        page.get_by_label("key.approved").check()
        press(page, "Add endpoint")
        secret = page.locator("#secret code").inner_text()
        page.get_by_role("link", name="Done").click()

        press(page, "Send a test")
        expect(page.get_by_role("status")).to_have_text("The test event arrived.")
        boot(attributes={KEY: new_key(), STATUS: "ready"})
        press_and_confirm(page, page, "Replay")
        _, sent, again = receiver.await_deliveries(3)
        assert again.verify(secret) == sent.verify(secret)

        expect(page.get_by_role("status")).to_contain_text("It is getting the 1 event")
        press(page, "Pause")
        expect(page.get_by_role("heading", level=1)).to_contain_text("Paused")
        press(page, "Resume")
        expect(page.get_by_role("heading", level=1)).to_contain_text("Delivering")
        press_and_confirm(page, page, "Rotate secret")
        assert page.locator("#secret code").inner_text() != secret
        page.get_by_role("link", name="Done").click()
        assert complaints == []
        press_and_confirm(page, page, "Delete")
        expect(page.get_by_text("No endpoints")).to_be_visible()
        # The endpoint's page may update itself once more before the browser leaves it.
        complaints[:] = [said for said in complaints if "404" not in said]


def test_a_token_is_shown_once_copied_and_revoked_only_when_confirmed(page, broker):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto("/tokens")
    page.get_by_label("Name").fill(" ci ")
    press(page, "Create token")
    press(page, "Copy the secret")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    secret = page.evaluate("navigator.clipboard.readText()")
    page.get_by_role("link", name="Done").click()
    row = page.get_by_role("row", name=re.compile(r"^ci "))
    expect(row).to_contain_text("In force")
    assert secret not in page.content()

    press(row, "Revoke")
    page.keyboard.press("Escape")
    assert broker.client(secret).get("/v1/keys").status_code == 200
    press_and_confirm(page, row, "Revoke")
    expect(row).to_contain_text("Revoked")
    assert broker.client(secret).get("/v1/keys").status_code == 401


def test_a_group_is_cut_off_and_its_replacements_stay_out_until_resumed(page, broker, boot):
    def member(name, group="web"):
        return boot(name, group=group, attributes={KEY: new_key()})

    for vm in (member("web-1"), member("web-2"), member("db-1", "db")):
        broker.await_key(vm, "approved")
    page.goto("/incident")
    page.get_by_label("Group").fill("web")
    expect(page.locator("#chosen")).to_contain_text("2 approved keys: web-1, web-2")
    press(page, "Revoke 2 keys")
    expect(page.get_by_role("heading", name="Revoke 2 keys?")).to_be_visible()
    broker.await_key(member("web-3"), "approved")
    page.get_by_role("textbox", name="Note").fill("Ticket 7")
    press(page, "Revoke 2 keys")
    expect(page.get_by_text("Nothing was done")).to_be_visible()
    assert len(broker.keys(state="approved")) == 4
    press(page, "Revoke 3 keys")
    expect(page.get_by_role("status")).to_have_text("Revoked 3 keys.")
    assert [key["name"] for key in broker.keys(state="approved")] == ["db-1"]

    press_and_confirm(page, page, "Pause approvals", note="Ticket 7")
    expect(page.get_by_text("Approvals paused")).to_be_visible()
    assert broker.await_key(late := member("web-4"), "held")["reasons"] == ["paused"]
    page.goto("/")
    expect(page.locator("#attention")).to_contain_text("The approvals of acme-prod are paused")
    page.goto("/sources")
    press_and_confirm(page, page, "Resume approvals")
    expect(page.get_by_role("status")).to_have_text("Resumed acme-prod, which approved 1 key.")
    assert broker.keys(late, "approved")
    page.goto("/events")
    expect(page.get_by_text("Note: Ticket 7")).to_have_count(4)


def test_events_are_searched_and_exported(page, broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()}, **LATE)
    fingerprint = broker.await_key(vm, "held")["fingerprint"]
    alice = broker.client(broker.create_token("alice", "approve"))
    body = {"fingerprint": fingerprint}
    alice.post(f"{path_of(vm)}/key/approve", json=body).raise_for_status()
    broker.await_key(boot("other", attributes={KEY: new_key()}), "approved")
    cloud.delete(vm)
    broker.await_key(vm, "revoked")

    page.goto("/events")
    page.get_by_label("VM", exact=True).fill("web-1")
    expect(page.locator("#events")).not_to_contain_text("other")
    expect(page.locator("#events")).to_contain_text("instance.deleted")
    page.get_by_label("Actor").fill("alice")
    expect(page.locator("#events tbody tr")).to_have_count(1)
    page.get_by_label("Since").fill("2020-01-01T00:00")
    export = page.get_by_role("link", name="Export as JSON Lines")
    expect(export).to_have_attribute("href", re.compile("since"))
    with page.expect_download() as download:
        export.click()
    [line] = download.value.path().read_text().splitlines()
    assert [json.loads(line)] == broker.events(actor="alice")
    page.get_by_label("Until").fill("2020-01-02T00:00")
    expect(page.get_by_text("No events")).to_be_visible()


def test_an_unknown_address_gets_a_page_but_a_program_gets_json(page, broker, complaints):
    for path in ("/nowhere", "/review/", "/review/approve", "/static/none.css"):
        assert page.goto(path).status == 404
        expect(page.get_by_text("There is no page at this address")).to_be_visible()
    assert broker.http.get("/nowhere").json()["code"] == "not_found"
    assert page.goto("/v1/nowhere").json()["code"] == "not_found"
    complaints[:] = [said for said in complaints if "404" not in said]


@pytest.mark.slow
def test_the_api_reference_has_examples_that_are_taken_and_a_way_back(page, broker):
    page.goto("/docs")
    expect(page.get_by_text("/v1/wait", exact=True).first).to_be_visible()
    taken = 0
    for path, methods in broker.get("/openapi.json")["paths"].items():
        for method, operation in methods.items():
            if "requestBody" in operation:
                block = page.locator(f".opblock[id$='-{operation['operationId']}']")
                block.locator(".opblock-summary-control").click()
                body = block.locator(".body-param__example").inner_text()
                address = re.sub(r"{(\w+)}", lambda part: IN_PATHS.get(part[1], "a"), path)
                headers = {"content-type": "application/json"}
                answer = broker.http.request(method, address, content=body, headers=headers)
                assert answer.status_code < 400 or answer.json()["code"] not in MALFORMED, (
                    answer.text
                )
                taken += 1
    assert taken > 10
    page.get_by_role("link", name="Back to the dashboard").click()
    expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
