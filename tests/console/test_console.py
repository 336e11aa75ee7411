"""The console, in Chromium."""

import re
import signal

import pytest
from confluent_kafka import Producer
from playwright.sync_api import expect
from steps import (
    MARKUP,
    column,
    confirm,
    expect_tile,
    follow,
    full,
    log_in,
    press,
    region,
    rows,
    visit,
)


def test_an_empty_broker_says_how_to_begin_and_a_message_is_then_seen(page, broker):
    page.goto(broker.admin_url)
    expect(region(page, "Topics").last).to_contain_text("geminga produce demo")
    broker.run("produce", "demo", lines=[b"hello"])
    follow(page, "Topics", "public/default/demo")
    expect(rows(page, "Messages")).to_contain_text(["hello"])
    expect(region(page, "Subscriptions")).to_contain_text("no subscriptions")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_charts_follow_the_traffic(page, broker, scheme):
    broker.spawn("bench", "--rate=2000", "--partitions=2", "--duration=1m")
    page.emulate_media(color_scheme=scheme)
    page.goto(broker.admin_url)
    expect(region(page, "Messages a second")).to_contain_text(re.compile(r"in [12][.\d]*K"))
    expect(region(page, "Time until durable")).to_contain_text(re.compile(r"p99 \d"))
    expect(region(page, "Load per core")).to_contain_text(re.compile(r"core 1 \d+%"))
    expect(region(page, "Bytes a second").locator("path").first).to_have_attribute(
        "d", re.compile("L")
    )

    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 28)"

    assert is_dark() == (scheme == "dark")
    page.get_by_label("Theme").select_option("dark")
    assert is_dark()
    page.get_by_label("Theme").select_option("")


def test_it_leads_from_a_tenant_to_a_consumer_and_names_stay_text(page, broker):
    topic = f"shop/eu/{MARKUP}"
    broker.run("tenants", "create", "shop", "--max-topics=4")
    broker.run("namespaces", "create", "shop/eu", "--backlog-quota=1K")
    broker.run("subscriptions", "create", topic, MARKUP)
    labels = [f"--key={MARKUP}", f"--property=p={MARKUP}", "--delay=1h"]
    broker.run("produce", topic, *labels, lines=[MARKUP.encode(), b"\xff\x00"])
    broker.spawn("consume", topic, "--subscription", MARKUP, "--type=shared", "--name", MARKUP)
    page.goto(broker.admin_url)
    follow(page, "Tenants", "shop")
    expect(region(page, "Limits and quotas")).to_contain_text("25%")
    expect(region(page, "Namespaces").locator("meter")).to_have_count(1)
    follow(page, "Namespaces", "shop/eu")
    expect(page.get_by_role("heading", level=1)).to_have_text("All / shop / eu")
    follow(page, "Topics", topic)
    expect(rows(page, "Messages")).to_contain_text([f"{MARKUP}p = {MARKUP}{MARKUP}", "hex ff 00"])
    follow(page, "Subscriptions", MARKUP)
    expect(rows(page, "Consumers")).to_contain_text([MARKUP])
    expect(page.locator(".why")).to_contain_text("2 delayed messages")
    expect(page.locator("main img")).to_have_count(0)


def test_the_browser_filters_turns_pages_and_consumes_nothing(page, broker):
    broker.run("subscriptions", "create", "t", "s")
    broker.run("produce", "t", "--property=region=us", lines=[b"m%d" % n for n in range(30)])
    broker.run("produce", "t", "--property=region=eu", lines=[b"wanted"])
    page.goto(broker.admin_url)
    follow(page, "Topics", "public/default/t")
    expect(rows(page, "Messages")).to_have_count(25)
    region(page, "Messages").get_by_role("button", name="Next").click()
    expect(rows(page, "Messages")).to_have_count(6)
    for text, result in [
        ("region =", "position|character|end"),
        ("a = 1", "No message"),
        ("region = 'eu'", "wanted.*1 message"),
    ]:
        page.get_by_label("Filter").fill(text)
        page.keyboard.press("Enter")
        expect(region(page, "Messages")).to_contain_text(re.compile(result))
    assert broker.backlog("t", "s") == 31


def test_nothing_is_moved_skipped_or_sent_back_until_it_is_confirmed(page, broker):
    broker.run("subscriptions", "create", "t", "s", "--max-length=10", "--dead-letter-topic=dead")
    broker.run("produce", "t", lines=[b"x"] * 13)
    page.goto(broker.admin_url)
    follow(page, "Topics", "public/default/t")
    follow(page, "Subscriptions", "s")
    expect(region(page, "Dead-lettered")).to_have_text("Dead-lettered3")
    for verb in ("Seek…", "Skip…", "Redrive…"):
        page.get_by_role("button", name=verb).click()
        confirm(page, "Cancel")
    assert broker.backlog("t", "s") == 10
    page.get_by_role("button", name="Skip…").click()
    page.get_by_label("How many").fill("4")
    confirm(page, "Skip")
    assert broker.backlog("t", "s") == 6
    page.get_by_role("button", name="Redrive…").click()
    confirm(page, "Redrive")
    expect(region(page, "Backlog")).to_have_text("Backlog9")
    page.get_by_role("button", name="Seek…").click()
    page.get_by_role("dialog").get_by_role("combobox").select_option("offset")
    page.get_by_role("spinbutton", name="Offset").fill("14")
    confirm(page, "Seek")
    assert broker.backlog("t", "s") == 2
    page.get_by_role("button", name="Skip…").click()


def test_an_open_transaction_is_named_and_can_be_aborted(page, stopped):
    broker = stopped.serve("kafka").start()
    broker.run("subscriptions", "create", "t", "s")
    address = broker.address("kafka")
    producer = Producer({"bootstrap.servers": address, "transactional.id": MARKUP})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce("t", b"aborted")
    assert producer.flush(30) == 0
    broker.run("produce", "t", lines=[b"held back"])
    page.goto(broker.admin_url)
    follow(page, "Topics", "public/default/t")
    expect(rows(page, "Open transactions")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Abort…").click()
    confirm(page, "Abort")
    expect(region(page, "Open transactions")).to_contain_text("None is open.")
    assert broker.backlog("t", "s") == 1


def test_a_role_logs_in_and_sees_only_its_own(page, stopped):
    broker = stopped.secure().start()
    for tenant in ("ours", "theirs"):
        broker.run("tenants", "create", tenant)
        broker.run("namespaces", "create", f"{tenant}/n")
        broker.run("produce", f"{tenant}/n/t", lines=[b"secret"])
    broker.run("namespaces", "grant", "ours/n", "--role=writer", "--actions=produce")
    page.goto(broker.admin_url)
    log_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("token")
    log_in(page, broker.token_of("writer"))
    expect(rows(page, "Tenants")).to_contain_text(["ours"])
    expect(page.locator("body")).not_to_contain_text(re.compile("theirs|public|Load per core"))
    follow(page, "Topics", "ours/n/t")
    expect(region(page, "Messages")).to_contain_text("may not consume")
    page.get_by_role("button", name="Log out").click()
    page.reload()
    log_in(page, broker.token_of("admin", "--expiry=8s"))
    follow(page, "Topics", "ours/n/t")
    expect(rows(page, "Messages")).to_contain_text(["secret"])
    expect(region(page, "Log in")).to_contain_text("expired")


def test_it_says_when_the_broker_is_away_or_a_topic_is_gone(page, broker):
    broker.run("produce", "t", lines=[b"x"])
    page.goto(broker.admin_url)
    follow(page, "Topics", "public/default/t")
    expect(rows(page, "Messages")).to_have_count(1)
    broker.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    broker.start()
    expect(page.get_by_role("alert")).to_have_count(0)
    broker.run("topics", "delete", "t")
    expect(page.locator("#trouble")).to_contain_text("does not exist")


def test_another_tenant_starts_at_the_overview(page, stopped):
    broker = stopped.secure().start()
    for tenant in ("ours", "theirs"):
        broker.run("tenants", "create", tenant, f"--admin-roles={tenant}")
        broker.run("namespaces", "create", f"{tenant}/n")
        broker.run("produce", f"{tenant}/n/t", lines=[b"x"])
    visit(page, broker, "topic", "persistent://ours/n/t")
    log_in(page, broker.token_of("ours"))
    expect(rows(page, "Messages")).to_have_count(1)
    press(page, "Log out")
    assert "ours" not in page.url
    log_in(page, broker.token_of("theirs", "--expiry=8s"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    expect(page.get_by_role("alert")).to_have_count(0)
    follow(page, "Topics", "theirs/n/t")
    expect(region(page, "Log in")).to_contain_text("expired")
    log_in(page, broker.token_of("ours"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    expect(page.locator("body")).not_to_contain_text("theirs")


def test_the_figures_of_a_paused_broker_are_marked_stale_and_recover(page, broker):
    broker.run("produce", "t", lines=[b"x"])
    visit(page, broker, "topic", full("t"))
    expect(rows(page, "Messages")).to_have_count(1)
    broker.process.send_signal(signal.SIGSTOP)
    stale = re.compile(r"does not answer\. What you see is from .* UTC")
    expect(page.locator("#trouble")).to_contain_text(stale, timeout=10_000)
    expect(page.locator(".tiles")).to_have_css("opacity", "0.45")
    broker.process.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator(".tiles")).to_have_css("opacity", "1")


def test_the_messages_recover_from_a_restart(page, broker):
    broker.run("produce", "t", lines=[b"x"])
    visit(page, broker, "topic", full("t"))
    expect(rows(page, "Messages")).to_have_count(1)
    broker.kill()
    press(page, "Show")
    expect(region(page, "Messages")).to_contain_text("does not answer")
    broker.start()
    expect(rows(page, "Messages")).to_have_count(1)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_topic_is_found_by_its_full_name_and_in_any_letter_case(page, broker):
    for name in ("Überweisung", "Straße", "ΟΔΟΣ", "other"):
        broker.run("topics", "create", name)
    visit(page, broker)
    for search, found in [
        (full("other"), "other"),
        ("üBERWEISUNG", "Überweisung"),
        ("public/default/other", "other"),
        ("STRASSE", "Straße"),
        ("default/οδος", "ΟΔΟΣ"),
    ]:
        page.get_by_role("searchbox").fill(search)
        expect(column(page, "Topics", "Name")).to_have_text([f"public/default/{found}"])


def test_subscriptions_are_ranked_across_topics(page, broker):
    broker.run("topics", "create", "wide", "--partitions=4")
    for topic, name, added in [("wide", "most", 4), ("narrow", "middle", 5), ("wide", "least", 3)]:
        broker.run("subscriptions", "create", topic, name)
        broker.run("produce", topic, lines=[b"x"] * added)
    visit(page, broker)
    page.get_by_role("navigation").get_by_role("link", name="Subscriptions").click()
    ranked = "Subscriptions and groups"
    expect(column(page, ranked, "Name")).to_have_text(["most", "middle", "least"])
    expect(column(page, ranked, "Backlog")).to_have_text(["7", "5", "3"])
    page.get_by_label("Search").fill("WIDE")
    expect(column(page, ranked, "Name")).to_have_text(["most", "least"])
    follow(page, ranked, "least")
    expect_tile(page, "Backlog", 3)
    (row,) = broker.call("overview?by=subscription&sort=backlog&skip=1&count=1")["rows"]
    assert (row["topic"], row["subscription"], row["backlog"]) == (full("narrow"), "middle", 5)


@pytest.mark.long
def test_a_hundred_thousand_topics_are_searched_and_paged(page, broker):
    broker.run("apply", "-", "--timeout=5m", lines=[b"[topics.t%06d]" % n for n in range(100_000)])
    broker.run("subscriptions", "create", "t077777", "late")
    broker.run("produce", "t077777", lines=[b"x"])
    page.goto(broker.admin_url)
    topics = region(page, "Topics").last
    expect(topics).to_contain_text("1 to 25 of 100,000")
    press(topics, "Next")
    expect(topics.locator("tbody tr").first).to_contain_text("t000025")
    topics.get_by_label("Search").fill("T09999")
    expect(topics.locator("tbody tr")).to_have_count(10)
    topics.get_by_label("Search").fill(full("t012345"))
    expect(topics.locator("tbody tr")).to_have_count(1)
    page.get_by_role("navigation").get_by_role("link", name="Subscriptions").click()
    follow(page, "Subscriptions and groups", "public/default/t077777")
    expect(column(page, "Messages", "Payload")).to_have_text(["x"])
