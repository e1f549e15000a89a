"""The ways in, in Chromium: over TLS, through Identity-Aware Proxy, and across replicas."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import press, sign_in
from tests.support.broker import KEY, new_key


def test_over_tls_the_cookie_is_secure_and_an_earlier_session_ends(
    start_broker, browser, certify, visit
):
    broker = start_broker(**certify())
    url = broker.url.replace("http:", "https:")
    with browser.new_context(base_url=url, ignore_https_errors=True) as context:
        page, secrets = context.new_page(), []
        for _ in range(2):
            sign_in(page, broker.token, "/sign-in")
            [cookie] = context.cookies()
            assert (cookie["secure"], cookie["httpOnly"], cookie["sameSite"]) == (True, True, "Lax")
            secrets.append(cookie["value"])
        assert page.evaluate("document.cookie") == ""

        def opens(secret):
            return visit(broker).get(url, headers={"cookie": f"broker_session={secret}"}).is_success

        assert list(map(opens, secrets)) == [False, True]
        press(page, "Sign out")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert list(map(opens, secrets)) == [False, False]


def test_through_identity_aware_proxy_a_person_acts_under_their_address(
    start_broker, browser, boot, cloud
):
    google = {
        "iap_audience": "/projects/1/apps/broker",
        "iap_certs_url": f"{cloud.url}/iap/verify/public_key",
        "callers": [{"email": "ops@example.com", "scope": "approve"}],
    }
    broker = start_broker(google=google)
    vm = boot(age_seconds=86_400, attributes={KEY: new_key()})
    # The proxy adds this header to each request that it lets through.
    assertion = cloud.iap_assertion(aud=google["iap_audience"], email="ops@example.com")
    headers = {"x-goog-iap-jwt-assertion": assertion}
    with browser.new_context(base_url=broker.url, extra_http_headers=headers) as context:
        page = context.new_page()
        page.goto("/review")
        press(page, "Approve")
        press(page, "Approve 1 key")
        expect(page.get_by_role("status")).to_have_text("Approved 1 key.")
        expect(page.get_by_role("button", name="Sign out")).to_have_count(0)
    assert broker.keys(vm, "approved")[0]["decided_by"] == "ops@example.com"


@pytest.mark.parametrize("backend", ["postgresql"])
def test_one_session_and_one_form_span_two_replicas(start_broker, browser, visit):
    first, second = start_broker(), start_broker()
    with browser.new_context() as context:
        page = context.new_page()
        sign_in(page, first.token, first.url)
        page.goto(f"{second.url}/tokens")
        page.get_by_label("Name").fill("ci")
        with page.expect_request(lambda request: request.method == "POST") as sent:
            press(page, "Create token")
        assert first.client(page.locator("#secret code").inner_text()).get("/v1/keys").is_success
        form = {"content-type": sent.value.headers["content-type"]}
        again = visit(first, first.token).post(
            "/tokens", content=sent.value.post_data, headers=form
        )
        assert "This form was sent before" in again.text

        press(page, "Sign out")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        page.goto(first.url)
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
