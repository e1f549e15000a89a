"""What a person does in the browser."""

from playwright.sync_api import expect


def press(scope, name):
    """No sooner than the page's scripts have run, since no person is that quick."""
    button = scope.get_by_role("button", name=name, exact=True).first
    button.wait_for()
    button.page.wait_for_load_state()
    button.click()


def press_and_confirm(page, scope, name, note=None):
    press(scope, name)
    if note:
        page.get_by_role("dialog").get_by_label("Note").fill(note)
    press(page.get_by_role("dialog"), name)


def sign_in(page, token, address="/"):
    page.goto(address)
    page.get_by_label("Token").fill(token)
    press(page, "Sign in")
    expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
    page.wait_for_load_state()
