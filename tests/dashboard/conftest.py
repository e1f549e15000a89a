"""Browsers for the dashboard's tests: real Chromium, and a plain client that keeps cookies."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import sign_in
from tests.support.browser import chromium

expect.set_options(timeout=30_000)


# Playwright holds the thread's event loop, so it must not outlive these tests.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def broker(start_broker):
    return start_broker(webhooks={"allow_networks": ["127.0.0.0/8"]})


@pytest.fixture
def complaints():
    """What the browser's console logs as errors. A test that expects some clears them."""
    logged = []
    yield logged
    assert logged == []


@pytest.fixture
def page(broker, browser, complaints):
    """Signed in as an admin, through the form."""
    with browser.new_context(base_url=broker.url) as context:
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
        page.on(
            "request",
            lambda sent: sent.url.startswith((broker.url, "data:")) or complaints.append(sent.url),
        )
        sign_in(page, broker.token)
        yield page


@pytest.fixture
def visit():
    """Opens a client with no credentials, or one that has signed in with a token."""
    clients = []

    def visit(broker, token=None):
        client = httpx.Client(base_url=broker.url, timeout=60, trust_env=False, verify=False)
        clients.append(client)
        if token:
            assert client.post("/sign-in", data={"token": token}).status_code == 303
        return client

    yield visit
    for client in clients:
        client.close()
