"""A form acts once, on what its sender saw, and says what came of it. In Chromium."""

import re

from playwright.sync_api import expect

from tests.dashboard.browsing import press, press_and_confirm
from tests.dashboard.reading import ref_of
from tests.support.broker import KEY, eventually, new_key
from tests.support.receiver import emit, hang

LATE = {"age_seconds": 86_400}


def add_endpoint(broker, receiver, **fields):
    made = broker.http.post("/v1/webhooks", json={"url": receiver.url, **fields}).json()
    return f"/webhooks/{made['id']}"


def changes(broker):
    return [event["data"]["change"] for event in broker.events(types="webhook.changed")]


def expect_refusal(complaints, status):
    """The browser logs each answer that is an error."""
    assert any(str(status) in said for said in complaints)
    complaints[:] = [said for said in complaints if str(status) not in said]


def test_a_double_click_a_reload_and_a_repeat_act_once(page, broker, receiver, visit):
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    # The second click comes once the first request has left.
    twice = "button => { button.click(); setTimeout(() => button.click(), 10) }"
    page.goto("/tokens")
    page.get_by_label("Name").fill("ci")
    page.get_by_role("button", name="Create token").evaluate(twice)
    assert broker.client(page.locator("#secret code").inner_text()).get("/v1/keys").is_success

    page.goto("/webhooks")
    page.get_by_label("URL").fill(receiver.url)
    page.get_by_role("button", name="Add endpoint").evaluate(twice)
    page.get_by_role("link", name="Done").click()
    press_and_confirm(page, page, "Rotate secret", note="Ticket 7")
    secret = page.locator("#secret code").inner_text()
    expect(page).to_have_url(re.compile(r"/webhooks/wh_\w+$"))
    page.reload()
    press(page, "Send a test")
    assert receiver.await_deliveries(1)[0].verify(secret)

    # Without the page's script, the browser would send each of them again.
    elsewhere = visit(broker, broker.token)
    for request in sent[:3]:
        again = elsewhere.post(request.url, content=request.post_data, headers=request.headers)
        assert (again.status_code, "nothing was done this time" in again.text) == (409, True)
    assert changes(broker) == ["created", "rotated"]
    assert broker.events(types="webhook.changed")[-1]["note"] == "Ticket 7"


def test_cancel_keeps_the_ticks_and_back_opens_the_list(page, broker, boot):
    for name in ("a", "b", "c"):
        broker.await_key(boot(name, attributes={KEY: new_key()}, **LATE), "held")
    page.goto("/review")
    expect(page.locator("#cases > li").first).to_contain_text("salt=minion")
    expect(page.locator("#cases > li").first).to_contain_text("acme-prod · europe-west1-c")
    for name in ("a", "c"):
        page.get_by_label(f"Select the key of {name}").check()
    press(page, "Reject selected")
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_text("2 selected")).to_be_visible()

    press(page, "Reject selected")
    press(page, "Reject 2 keys")
    expect(page.get_by_role("status")).to_have_text("Rejected 2 keys.")
    page.go_back()
    expect(page.get_by_role("heading", name="Review")).to_be_visible()
    expect(page.locator("#cases > li")).to_have_count(1)
    assert [key["name"] for key in broker.keys(state="rejected")] == ["a", "c"]


def test_a_confirmation_acts_on_what_was_asked_when_its_row_has_gone(
    page, broker, receiver, complaints
):
    path = add_endpoint(broker, receiver)
    emit(broker)
    page.goto(path)
    press(page, "Replay")
    first = receiver.await_deliveries(1)[0].revision
    emit(broker, 25)
    expect(page.locator("#attempt-1")).to_have_count(0)
    press(page.get_by_role("dialog"), "Replay")
    eventually(lambda: receiver.revisions.count(first) == 2)

    expect(page.locator("#attempts tbody tr")).to_have_count(20)
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="Newest")).to_be_visible()

    broker.create_token("ci", "read")
    page.goto("/tokens")
    press(page.get_by_role("row", name=re.compile("^ci ")), "Revoke")
    broker.http.delete("/v1/tokens/ci").raise_for_status()
    successor = broker.create_token("ci", "read")
    expect(page.locator("tbody tr", has_text="ci")).to_have_count(2)
    press(page.get_by_role("dialog"), "Revoke")
    expect(page.get_by_text("so nothing was revoked")).to_be_visible()
    assert broker.client(successor).get("/v1/keys").is_success
    expect_refusal(complaints, 409)


def test_a_form_sent_after_signing_out_says_that_nothing_was_done(page, broker):
    page.goto("/tokens")
    page.get_by_label("Name").fill("ci")
    page.context.clear_cookies()
    press(page, "Create token")
    expect(page.get_by_text("You were signed out, so nothing was done")).to_be_visible()
    page.get_by_label("Token").fill(broker.token)
    press(page, "Sign in")
    expect(page).to_have_url("/tokens")
    assert len(broker.get("/v1/tokens")["tokens"]) == 1


def test_on_a_phone_a_refusal_and_a_webhooks_controls_are_in_reach(
    page, broker, receiver, complaints
):
    for number in range(20):
        broker.create_token(f"token-{number}", "read")
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto("/tokens")
    page.get_by_label("Name").fill("two words")
    press(page, "Create token")
    expect(page.locator("#refusal")).to_be_in_viewport()
    expect(page.locator("#refusal")).to_contain_text("letters, digits, dots")
    expect_refusal(complaints, 422)

    path = add_endpoint(broker, receiver)
    emit(broker, 30)
    page.goto(path)
    expect(page.locator("#attempts tbody tr")).to_have_count(20)
    recover = page.get_by_role("button", name="Recover").bounding_box()
    assert recover["y"] < page.locator("#attempts").bounding_box()["y"]


def test_an_edit_keeps_the_secret_and_another_operators_change(page, broker, start_receiver):
    old, new = start_receiver(), start_receiver()
    made = broker.http.post("/v1/webhooks", json={"url": old.url, "types": ["key.held"]}).json()
    page.goto(f"/webhooks/{made['id']}")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("URL").fill(new.url)
    page.get_by_label("key.held").uncheck()
    broker.http.patch(f"/v1/webhooks/{made['id']}", json={"description": "Audit"})
    press(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Audit")
    emit(broker)
    assert new.await_deliveries(1)[0].verify(made["secret"])


def test_pages_claim_only_what_happens(page, broker, boot, cloud, start_receiver):
    paused = add_endpoint(broker, start_receiver(), types=["key.banned"])
    hanging = add_endpoint(broker, start_receiver(otherwise=hang))
    broker.http.post(f"/v1{paused}/pause").raise_for_status()
    vm = boot(attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")

    page.goto(paused)
    expect(page.locator("main")).not_to_contain_text("behind")
    page.get_by_label("Send all events after revision").fill("0")
    press_and_confirm(page, page, "Recover")
    expect(page.get_by_role("status")).to_contain_text("It is paused, so nothing is sent yet")

    conflict = {"minion_id": key["minion_id"], "detail": "Another key is accepted."}
    broker.http.put(
        "/v1/masters/salt-1", json={"revision": key["revision"], "conflicts": [conflict]}
    )
    page.goto("/sources")
    expect(page.locator("#master-salt-1 .chip.warn")).to_have_text("1 conflict")

    cloud.relabel(vm, {})
    page.goto(f"/vms/{ref_of(vm)}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Not selected")
    press(page, "Refresh")
    expect(page.get_by_role("status")).to_contain_text("so it is not read")

    page.goto(hanging)
    expect(page.get_by_role("heading", level=1)).to_contain_text(
        re.compile("No answer yet|Failing")
    )
