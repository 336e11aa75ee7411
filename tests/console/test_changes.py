"""Creating and editing topics, subscriptions and policies, skipping, and dead letters."""

import re

import pytest
from playwright.sync_api import expect
from steps import (
    MARKUP,
    column,
    confirm,
    expect_tile,
    fill_in,
    follow,
    full,
    press,
    region,
    rows,
    visit,
)

TOPIC = "persistent/public/default/t"


def refused(page, verb, words):
    press(page.get_by_role("dialog"), verb)
    expect(page.get_by_role("dialog")).to_contain_text(words)


@pytest.mark.parametrize("flags", [[], ["--partitions=3"]])
def test_skipping_all_leaves_what_has_arrived_since_the_dialog_opened(page, broker, flags):
    broker.run("topics", "create", "t", *flags)
    broker.run("subscriptions", "create", "t", "s")
    broker.run("produce", "t", lines=[b"old"] * 3)
    visit(page, broker, "subscription", full("t"), "s")
    press(page, "Skip…")
    expect(page.get_by_role("dialog")).to_contain_text("Its backlog is 3 messages.")
    broker.run("produce", "t", lines=[b"new"] * 5000)
    confirm(page, "Skip")
    expect(page.locator("main")).to_contain_text("Skipped 3 messages.")
    assert broker.backlog("t", "s") == 5000
    for body, status in [
        ([], 400),
        ([{"partition": 9, "to": 0}], 400),
        ([{"partition": 0, "to": 0}] * 2, 400),
        ([{"partition": 0, "to": 10_000}], 412),
    ]:
        assert broker.call(f"{TOPIC}/subscription/s/skip_to", body) == status
    assert broker.call(f"{TOPIC}/subscription/none/skip_to", [{"partition": 0, "to": 0}]) == 404


def test_dead_letters_are_counted_while_stuck_and_after_a_restart(page, broker):
    for name in ("s", "other"):
        broker.run(
            "subscriptions", "create", "t", name, "--max-length=2", "--dead-letter-topic=dead"
        )
    broker.run("produce", "t", lines=[b"x"] * 5)
    visit(page, broker, "subscription", full("t"), "s")
    letters = region(page, "Dead letters")
    expect(letters).to_contain_text("public/default/dead has 3 dead letters to redrive.")
    expect(rows(page, "Dead letters")).to_have_text(["The subscription was full3"])
    assert broker.call("persistent/public/default/dead/limits", {"max-storage": 1}) is None
    broker.run("produce", "t", lines=[b"x"] * 4)
    stuck = re.compile("yet to move 4 dead letters.*failed: .*storage")
    expect(letters).to_contain_text(stuck)
    expect_tile(page, "Dead-lettered", 7)
    broker.kill()
    broker.start()
    page.reload()
    expect(letters).to_contain_text(stuck)
    expect_tile(page, "Dead-lettered", 7)
    visit(page, broker, "subscriptions")
    expect(column(page, "Subscriptions and groups", "Stuck dead letters")).to_have_text(["4", "4"])
    follow(page, "Subscriptions and groups", "s")
    assert broker.call("persistent/public/default/dead/limits", {"max-storage": None}) is None
    expect(letters).to_contain_text("has 7 dead letters to redrive.")
    assert broker.call(f"{TOPIC}/subscription/s/policy", {"maxLength": 100})["maxLength"] == 100
    fill_in(page, "Redrive…", {"How many": "5"})
    confirm(page, "Redrive")
    expect_tile(page, "Dead-lettered", 2)


def test_a_topic_is_created_grown_and_deleted(page, broker):
    visit(page, broker)
    fill_in(page, "Create a topic…", {"Name": "..", "Partitions": "2"})
    refused(page, "Create", "A name may not be")
    page.get_by_role("textbox", name="Name", exact=True).fill("a/b")
    refused(page, "Create", "a/b")
    page.get_by_role("textbox", name="Name", exact=True).fill(MARKUP)
    confirm(page, "Create")
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    expect_tile(page, "Partitions", 2)
    fill_in(page, "Add partitions…", {"Partitions in all": "5"})
    confirm(page, "Add")
    expect_tile(page, "Partitions", 5)
    fill_in(page, "Delete…", {"Type its name": "wrong"})
    refused(page, "Delete", "To delete the topic, type")
    page.get_by_label("Type its name").fill(MARKUP)
    confirm(page, "Delete")
    expect(page.get_by_role("heading", level=1)).to_have_text("All / public / default")
    assert broker.call("namespaces/public/default/topics") == []


def test_a_subscription_is_created_edited_and_deleted(page, broker):
    broker.run("produce", "t", lines=[b"x"] * 3)
    visit(page, broker, "topic", full("t"))
    fields = {"Name": "s", "Delivery limit": "5", "First back-off": "soon", "Filter": "a IS NULL"}
    fill_in(page, "Create a subscription…", fields)
    page.get_by_label("Start at").select_option("earliest")
    refused(page, "Create", "First back-off must be a time")
    page.get_by_label("First back-off").fill("1.5s")
    confirm(page, "Create")
    follow(page, "Subscriptions", "s")
    expect_tile(page, "Backlog", 3)
    policy = f"{TOPIC}/subscription/s/policy"
    assert broker.call(policy) == {"deliveryLimit": 5, "backoffMs": 1500, "filter": "a IS NULL"}
    fill_in(page, "Edit policy…", {"Delivery limit": "", "Filter": "", "Most bytes": "2MiB"})
    expect(page.get_by_label("First back-off")).to_have_value("1500ms")
    confirm(page, "Save")
    expect(rows(page, "Filter and policy")).to_have_text(["First back-off1500ms", "Most bytes2M"])
    assert broker.call(policy) == {"backoffMs": 1500, "maxLengthBytes": 2 << 20}
    press(page, "Delete…")
    confirm(page, "Delete")
    expect(region(page, "Subscriptions").last).to_contain_text("It has no subscriptions.")


def test_policies_are_edited_and_a_loss_of_messages_is_confirmed_first(page, broker):
    broker.run("subscriptions", "create", "t", "s")
    broker.run("produce", "t", lines=[b"x"] * 3)
    visit(page, broker, "namespace", "public/default")
    fields = {"Retention time": "unlimited", "Retention size": "unlimited", "Backlog quota": "1G"}
    fill_in(page, "Edit policies…", fields)
    page.get_by_label("At a full backlog").select_option("hold")
    confirm(page, "Save")
    expect(rows(page, "Limits and quotas")).to_contain_text(
        [re.compile("backlog-quota1 GiB.*hold")]
    )
    fill_in(page, "Edit policies…", {"Backlog quota": "2G"})
    confirm(page, "Save")
    expect(rows(page, "Limits and quotas")).to_contain_text(
        [re.compile("backlog-quota2 GiB.*hold")]
    )
    visit(page, broker, "topic", full("t"))
    fill_in(page, "Edit policies…", {"Message TTL": "1ms"})
    expect(page.get_by_label("Retention time")).to_have_attribute("placeholder", "unlimited")
    page.get_by_label("Deduplication").select_option("true")
    refused(page, "Save", "Nothing has been saved.")
    assert (broker.call(f"{TOPIC}/messageTTL"), broker.backlog("t", "s")) == (None, 3)
    confirm(page, "Save")
    expect(column(page, "Subscriptions", "Backlog")).to_have_text(["0"])
    assert broker.call(f"{TOPIC}/deduplicationEnabled") is True
    fill_in(page, "Edit policies…", {"Message TTL": ""})
    confirm(page, "Save")
    assert broker.call(f"{TOPIC}/messageTTL") is None
