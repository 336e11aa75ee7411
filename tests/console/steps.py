"""What a user does in the console."""

from urllib.parse import quote

from playwright.sync_api import expect

MARKUP = '<img src=x onerror="alert(1)"> +%2F?#&'


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def follow(page, place, name):
    region(page, place).get_by_role("link", name=name, exact=True).click()


def rows(page, place):
    return region(page, place).locator("tbody tr")


def confirm(page, verb):
    page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Log in").click()


def visit(page, broker, *route):
    page.goto(f"{broker.admin_url}/console/#/" + "/".join(quote(part, safe="") for part in route))


def full(topic):
    return f"persistent://public/default/{topic}"


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def fill_in(page, opener, fields):
    """Opens a dialog, and fills in its fields by their labels."""
    press(page, opener)
    for label, text in fields.items():
        page.get_by_role("dialog").get_by_label(label, exact=True).fill(text)


def column(page, place, heading):
    return region(page, place).locator(f'td[data-label="{heading}"]')


def expect_tile(page, name, value):
    expect(page.locator(".tiles").get_by_role("region", name=name, exact=True)).to_have_text(
        f"{name}{value}"
    )
