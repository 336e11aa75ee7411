"""Browsing, opening and sending messages."""

import json
import re
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pulsar
import pytest
from playwright.sync_api import expect
from pulsar.schema import AvroSchema, Long, Record, String
from steps import MARKUP, column, confirm, fill_in, full, log_in, press, region, visit

TOPIC = "persistent/public/default/t"


def send_in_turn(broker, numbers):
    """Message N goes to partition N % 3. Each is stored in a later millisecond than the one before."""
    for number in numbers:
        message = {"payload": f"m{number}", "properties": {"n": f"{number}"}}
        assert broker.call(f"{TOPIC}-partition-{number % 3}/send", message)["copies"] == 1
        time.sleep(0.002)


def expect_messages(page, numbers):
    expect(column(page, "Messages", "Payload")).to_have_text([f"m{n}" for n in numbers])


def test_a_partitioned_topic_is_paged_both_ways_and_by_partition(page, broker):
    broker.run("topics", "create", "t", "--partitions=3")
    send_in_turn(broker, range(60))
    visit(page, broker, "topic", full("t"))
    expect_messages(page, range(25))
    for button, numbers in [
        ("Next", range(25, 50)),
        ("Previous", range(25)),
        ("Latest", range(35, 60)),
        ("Previous", range(10, 35)),
        ("Previous", range(10)),
        ("Next", range(10, 35)),
    ]:
        press(region(page, "Messages"), button)
        expect_messages(page, numbers)
    page.get_by_role("combobox", name="Partition").select_option("1")
    expect_messages(page, range(1, 60, 3))
    page.get_by_role("combobox", name="Partition").select_option("")
    page.get_by_label("Filter").fill("n = '2' OR n = '58'")
    page.get_by_role("combobox", name="From").select_option("latest")
    expect_messages(page, [2, 58])
    for query in ("at=x", "at=1.2.3.4", "at=-1", "filter=%28"):
        assert broker.call(f"{TOPIC}/browse?{query}") in (400, 412)


def test_the_live_tail_follows_new_messages(page, broker):
    broker.run("topics", "create", "t", "--partitions=3")
    send_in_turn(broker, range(30))
    visit(page, broker, "topic", full("t"))
    expect_messages(page, range(25))
    page.get_by_label("Live tail").check()
    expect_messages(page, range(5, 30))
    send_in_turn(broker, range(30, 33))
    expect_messages(page, range(8, 33))
    broker.run("produce", "t", "--key=k", lines=[b"m%d" % n for n in range(33, 5000)])
    expect_messages(page, range(4975, 5000))
    page.get_by_label("Live tail").uncheck()
    press(region(page, "Messages"), "Previous")
    expect_messages(page, range(4950, 4975))


def test_a_filter_searches_backwards_through_more_than_one_call_reads(broker):
    broker.run("produce", "t", "--property=rare=yes", lines=[b"first"])
    broker.run("produce", "t", lines=[b"x" * 10_000] * 5000)
    query, calls, found = "", 0, []
    while query is not None:
        answer = broker.call(f"{TOPIC}/browse?backwards=true&filter=rare%3D%27yes%27{query}")
        calls, found = calls + 1, found + [one["payload"] for one in answer["messages"]]
        query = f"&at={answer['before']}" if answer["hasEarlier"] else None
    assert found == ["first"]
    assert 1 < calls < 20


def test_a_topic_with_very_many_partitions_is_browsed_one_at_a_time(page, broker):
    broker.run("topics", "create", "t", "--partitions=300")
    broker.call(f"{TOPIC}-partition-299/send", {"payload": "m1"})
    visit(page, broker, "topic", full("t"))
    expect(region(page, "Messages")).to_contain_text("no messages there")
    page.get_by_role("combobox", name="Partition").select_option("299")
    expect_messages(page, [1])
    assert broker.call(f"{TOPIC}/browse") == 412


def downloaded(page):
    with page.expect_download() as download:
        press(page, "Download")
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_a_message_is_shown_whole_as_json_text_or_hex_and_is_downloaded(page, broker):
    order = {
        "id": 2**63 - 1,
        "lines": [{"n": n, "note": 'é, "[{'} for n in range(250)],
        "end": MARKUP,
    }
    text = json.dumps(order, ensure_ascii=False)
    assert len(text) > 7000
    broker.run("produce", "t", lines=[text.encode(), b"\x00\x01\x02ab", b"\xff\xfe"])
    visit(page, broker, "topic", full("t"))
    expect(column(page, "Messages", "Payload")).to_contain_text(
        ["…", "hex 00 01 02 61 62", "hex ff fe"]
    )
    payload = region(page, "Payload")
    press(page, "Open offset 0 of partition 0")
    assert payload.text_content() == json.dumps(order, ensure_ascii=False, indent=2)
    page.get_by_label("Show as").select_option("Text")
    assert payload.text_content() == text
    assert downloaded(page) == ("t-0.json", text.encode())
    press(page, "Close")
    press(page, "Open offset 1 of partition 0")
    expect(payload).to_have_text("00000000 00 01 02 61 62 ...ab")
    press(page, "Close")
    press(page, "Open offset 2 of partition 0")
    assert downloaded(page) == ("t-2.bin", b"\xff\xfe")


class Order(Record):
    item = String()
    cents = Long()


def test_a_message_is_decoded_by_its_schema(page, stopped):
    broker = stopped.serve("pulsar").start()
    with closing(pulsar.Client(f"pulsar://{broker.address('pulsar')}")) as client:
        producer = client.create_producer("t", schema=AvroSchema(Order))
        producer.send(Order(item=MARKUP, cents=2**63 - 1))
    broker.run("produce", "t", lines=[b"\xff", b"x" * 200_000])
    (large,) = broker.call(f"{TOPIC}/peek?from=2&decode=true")["messages"]
    assert "over 128 KiB" in large["decode_error"]
    visit(page, broker, "topic", full("t"))
    press(page, "Open offset 1 of partition 0")
    expect(page.get_by_role("dialog")).to_contain_text("The schema does not decode it")
    expect(region(page, "Payload")).to_contain_text("00000000 ff")
    press(page, "Close")
    press(page, "Open offset 0 of partition 0")
    assert json.loads(region(page, "Payload").text_content()) == {
        "item": MARKUP,
        "cents": 2**63 - 1,
    }
    expect(page.get_by_role("dialog")).to_contain_text("AVRO, version 0")


@pytest.mark.parametrize("page", [{"timezone_id": "Asia/Kolkata"}], indirect=True)
def test_times_have_their_zone(page, broker):
    broker.run("produce", "t", lines=[b"m1"])
    visit(page, broker, "topic", full("t"))
    shown = column(page, "Messages", "Stored at").text_content()
    stored = datetime.strptime(shown, "%Y-%m-%d %H:%M:%S UTC%z")
    assert shown.endswith(" UTC+05:30")
    assert abs(datetime.now(UTC) - stored) < timedelta(minutes=2)
    page.get_by_role("combobox", name="From").select_option("time")
    page.get_by_label("Time (UTC+05:30)").fill(f"{stored + timedelta(minutes=5):%Y-%m-%dT%H:%M}")
    press(page, "Show")
    expect(region(page, "Messages")).to_contain_text("no messages there")


def test_a_test_message_reaches_a_consumer(page, broker):
    broker.run("topics", "create", "t", "--partitions=4")
    broker.run("subscriptions", "create", "t", "s")
    broker.run("produce", "t", "--key=k", lines=[b"by the client"])
    visit(page, broker, "topic", full("t"))
    fill_in(page, "Send a message…", {"Payload": "ff0", "Key": "k", "Properties": "a=1=2\nb"})
    press(page, "Send")
    expect(page.get_by_role("dialog")).to_contain_text("name=value")
    page.get_by_label("Properties").fill("a=1=2")
    page.get_by_label("Written as").select_option("hex")
    press(page, "Send")
    expect(page.get_by_role("dialog")).to_contain_text("pairs of hex digits")
    page.get_by_role("textbox", name="Payload").fill("ff 00")
    confirm(page, "Send")
    expect(column(page, "Messages", "Payload")).to_have_text(["by the client", "hex ff 00"])
    lines = broker.run("consume", "t", "--subscription=s", "--count=2", "--json").splitlines()
    first, second = map(json.loads, lines)
    assert second["partition"] == first["partition"]
    assert (second["key"], second["properties"], second["payload_base64"]) == (
        "k",
        {"a": "1=2"},
        "/wA=",
    )
    for bad in ({}, {"payload": 1}, {"payload_base64": "!"}, {"payload": "", "keys": "k"}):
        assert broker.call(f"{TOPIC}/send", bad) == 400
    assert broker.call(f"{TOPIC}-missing/send", {"payload": ""}) == 404


def test_sending_needs_the_right_to_produce_and_keeps_to_the_limits(page, stopped):
    broker = stopped.secure().start()
    broker.run("topics", "create", "t")
    for role, action in [("reader", "consume"), ("writer", "produce")]:
        broker.run("namespaces", "grant", "public/default", f"--role={role}", f"--actions={action}")
    visit(page, broker, "topic", full("t"))
    log_in(page, broker.token_of("reader"))
    fill_in(page, "Send a message…", {"Payload": "forbidden"})
    press(page, "Send")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        re.compile("reader.*produce")
    )
    writer = broker.token_of("writer")
    assert broker.call(f"{TOPIC}/send", {"payload": "allowed"}, writer)["copies"] == 1
    assert broker.call(f"{TOPIC}/browse", token=writer) == 403
    assert [one["payload"] for one in broker.call(f"{TOPIC}/peek")["messages"]] == ["allowed"]
    slow = {"publish-rate": {"amount": 1, "periodSeconds": 3600}}
    assert broker.call("namespaces/public/default/limits", slow) is None
    assert [broker.call(f"{TOPIC}/send", {"payload": ""}) for _ in range(3)][-1] == 429


@pytest.mark.parametrize(
    "flag, sentence, outcome",
    [
        ("--unroutable=drop", "is dropped", "it has been dropped"),
        ("--unroutable=refuse", "is refused", "has no binding for a message"),
        (
            "--alternate-topic=strays",
            "is sent to public/default/strays",
            "sent to public/default/strays",
        ),
    ],
    ids=["drop", "refuse", "alternate"],
)
def test_a_router_says_what_happens_to_unroutable_messages(page, broker, flag, sentence, outcome):
    broker.run("routers", "create", "r", "--type=direct", flag)
    broker.run("routers", "bind", "r", "t", "--key=known")
    visit(page, broker, "router", full("r"))
    expect(region(page, "Unroutable messages")).to_contain_text(sentence)
    fill_in(page, "Send a message…", {"Key": "known"})
    confirm(page, "Send")
    expect(page.get_by_role("status")).to_have_text(
        "The message has been sent to public/default/t."
    )
    fill_in(page, "Send a message…", {"Key": "unknown"})
    press(page, "Send")
    expect(page.locator("main")).to_contain_text(outcome)
    expect(region(page, "Unroutable messages")).to_contain_text("happened to 1 message.")
