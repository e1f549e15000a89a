import re


def confirm(client, action, key):
    """Ask for an action on a key, and send back the confirmation as a browser would."""
    asked = client.post(f"/review/{action}", data={"key": key}).text
    confirmation = re.search(r'name="confirmation" value="(\w+)"', asked)[1]
    return client.post(
        f"/review/{action}/confirmed", data={"key": key, "confirmation": confirmation}
    )
