"""The calls of RabbitMQ's management API that tools make, and importing definitions.json."""

import base64
import json
import os
from urllib.parse import quote, urlencode

import pytest
from harness import (
    Consumer,
    connect,
    connect_securely,
    declare_queue,
    drain,
    expect_channel_error,
    get,
    numbered,
    open_channel,
    publish,
    unique,
    wait_for,
)
from operators import attempt, geminga, request, secure_variables, token_for
from pika.exceptions import NackError, ProbableAccessDeniedError

API = f"{os.environ['AMQP_MANAGEMENT_URL']}/api"
SECURE_API = f"{os.environ['SECURE_ADMIN_URL']}/api"


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def call(path, **query):
    url = f"{API}/{path}?{urlencode(query)}".rstrip("?")
    status, body = request(url, Authorization=basic("guest", "guest"))
    assert status == 200, body
    return json.loads(body)


def names(items):
    return sorted(item["name"] for item in items)


def test_keda_reads_the_counts_of_one_queue(channel):
    queue = declare_queue(channel, unique("a b/é+%"), max_length=9)
    publish(channel, queue, *numbered(5))
    Consumer(channel, queue, prefetch=2).take(2)
    expected = {"messages": 5, "messages_ready": 3, "messages_unacknowledged": 2, "consumers": 1}
    expected |= {"name": queue, "vhost": "/", "durable": True, "arguments": {"x-max-length": 9}}
    path = f"queues/%2F/{quote(queue, safe='')}"
    wait_for(lambda: {key: call(path)[key] for key in expected}, expected)


def test_keda_reads_the_publish_rate(channel, queue):
    def rate():
        publish(channel, queue, "hello")
        return call(f"queues/%2F/{queue}")["message_stats"]["publish_details"]["rate"]

    assert rate() == 0
    wait_for(lambda: rate() > 0)


def test_a_list_is_filtered_by_name_and_paged(channel):
    prefix = unique()
    queues = [declare_queue(channel, f"{prefix}.{number}") for number in range(3)]
    first, second = (call("queues/%2F", page=page, page_size=2, name=prefix) for page in (1, 2))
    assert (names(first["items"]), names(second["items"])) == (queues[:2], queues[2:])
    assert (first["page_count"], first["filtered_count"]) == (2, 3)


@pytest.mark.parametrize("path", ["queues", "queues/%2F"])
def test_flower_lists_the_queues_with_their_lengths(channel, queue, path):
    publish(channel, queue, "hello")
    assert [one["messages"] for one in call(path) if one["name"] == queue] == [1]


def test_looking_at_a_topic_does_not_subscribe_to_it():
    geminga("topics", "create", topic := unique(), "--retention-time=1h")
    geminga("produce", topic, stdin=b"0\n1\n")
    assert call(f"queues/%2F/{topic}")["messages_ready"] == 2
    assert "amqp" not in geminga("subscriptions", "list", topic)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("queues/%2F/missing", 404),
        ("queues/missing", 404),
        ("exchanges/missing", 404),
        ("aliveness-test/missing", 404),
        ("queues/%2F?page=1&use_regex=true&name=(", 400),
        ("queues/%2F?page=x", 400),
    ],
)
def test_a_wrong_call_is_refused(path, status):
    assert request(f"{API}/{path}")[0] == status


@pytest.mark.parametrize(
    "path",
    [
        "aliveness-test/%2F",
        "health/checks/alarms",
        "health/checks/local-alarms",
        "health/checks/ready-to-serve-clients",
    ],
)
def test_a_health_check_passes(path):
    assert call(path)["status"] == "ok"


def test_the_broker_describes_itself(exchange):
    assert call("overview")["product_name"] == "Geminga"
    assert "/" in names(call("vhosts"))
    kinds = {one["name"]: one["type"] for one in call("exchanges/%2F")}
    assert (kinds[exchange], kinds["amq.topic"]) == ("direct", "topic")


def test_the_calls_need_a_login_and_show_only_what_it_may_see():
    hidden, shown = unique(), unique()
    for vhost, queue in [("/", hidden), ("secure/ns", shown)]:
        connect_securely("", token_for("admin"), vhost).channel().queue_declare(queue, durable=True)

    def ask(path, body=None):
        login = basic("ops", os.environ["SECURE_PASSWORD"])
        return request(f"{SECURE_API}/{path}", body, Authorization=login)

    assert request(f"{SECURE_API}/queues")[0] == 401
    assert json.loads(ask("whoami")[1])["name"] == "ops"
    assert names(json.loads(ask("vhosts")[1])) == ["secure/ns"]
    assert {hidden, shown} & {*names(json.loads(ask("queues")[1]))} == {shown}
    assert ask(f"queues/secure%2Fns/{shown}")[0] == 200
    for path in (f"queues/%2F/{hidden}", "queues/%2F", "exchanges/%2F", "policies/%2F"):
        assert ask(path)[0] in (401, 403), path
    assert ask("definitions", {"queues": []})[0] in (401, 403)


def definitions(vhost, **sections):
    """A file as rabbitmqctl exports it. Each item is in the one virtual host."""
    items = {name: [{"vhost": vhost} | one for one in some] for name, some in sections.items()}
    return {"rabbit_version": "4.2.5", "vhosts": [{"name": vhost}]} | items


def queue_item(name, **arguments):
    return {"name": name, "durable": True, "auto_delete": False, "arguments": arguments}


def exchange_item(name, kind):
    return queue_item(name) | {"type": kind, "internal": False}


def binding(source, destination, key="", kind="queue"):
    ends = {"source": source, "destination": destination, "destination_type": kind}
    return ends | {"routing_key": key, "arguments": {}}


def policy(name, pattern, definition, priority=0, to="queues"):
    rule = {"pattern": pattern, "apply-to": to, "priority": priority}
    return rule | {"name": name, "definition": definition}


def run_import(content, *flags, **variables):
    """Returns all that the command prints."""
    done = attempt("import", "-", *flags, stdin=json.dumps(content).encode(), **variables)
    assert done.returncode == 0, done
    return (done.stdout + done.stderr).decode()


@pytest.fixture
def vhost():
    return unique()


@pytest.fixture
def shop(vhost):
    return definitions(
        vhost,
        exchanges=[
            exchange_item("front", "fanout"),
            exchange_item("events", "topic"),
            exchange_item("dead", "fanout"),
        ],
        queues=[queue_item("jobs", **{"x-queue-type": "quorum"}), queue_item("letters")],
        bindings=[
            binding("front", "events", kind="exchange"),
            binding("events", "jobs", "a.*"),
            binding("dead", "letters"),
        ],
        policies=[
            policy("low", "^jo", {"max-length": 1}),
            policy("high", "^jobs$", {"dead-letter-exchange": "dead"}, priority=5),
            policy("strays", "^events$", {"alternate-exchange": "dead"}, to="exchanges"),
        ],
    )


def test_an_import_routes_as_its_bindings_and_highest_policies_say(shop, vhost):
    run_import(shop)
    assert names(call(f"policies/{vhost}")) == ["high", "low", "strays"]
    channel = open_channel(connect(virtual_host=vhost))
    # The application declares its own arguments, and not those of the policies.
    channel.queue_declare("jobs", durable=True, arguments={"x-queue-type": "quorum"})
    channel.exchange_declare("events", "topic", durable=True)
    publish(channel, "a.b", "bad", "good", exchange="front")
    publish(channel, "other", "stray", exchange="front")
    channel.basic_reject(get(channel, "jobs", auto_ack=False).tag, requeue=False)
    assert [get(channel, "letters").text for _ in range(2)] == ["stray", "bad"]
    assert drain(channel, "jobs") == ["good"]


def test_a_policy_applies_to_later_queues_and_the_lower_limit_wins(vhost):
    run_import(definitions(vhost, policies=[policy("short", "^q", {"max-length": 2})]))
    channel = open_channel(connect(virtual_host=vhost))
    for name, limit, kept in [("q1", 1, ["2"]), ("q9", 9, ["1", "2"]), ("other", 9, numbered(3))]:
        channel.queue_declare(name, durable=True, arguments={"x-max-length": limit})
        publish(channel, name, *numbered(3))
        assert drain(channel, name) == kept, name


def change_policy(vhost, name, definition=None, **fields):
    """Sets a policy for everything, or deletes it. Returns the status."""
    body = definition and {"pattern": ".*", "definition": definition} | fields
    url = f"{API}/policies/{vhost}/{name}"
    return request(url, body, method="PUT" if body else "DELETE")[0]


def test_a_policy_changes_the_queues_that_exist_until_it_is_deleted(vhost):
    run_import(definitions(vhost, queues=[queue_item("jobs"), queue_item("letters")]))
    channel = open_channel(connect(virtual_host=vhost))
    publish(channel, "jobs", "aa", "bb", "cc")
    limit = {
        "max-length-bytes": 4,
        "dead-letter-exchange": "",
        "dead-letter-routing-key": "letters",
    }
    assert change_policy(vhost, "small", limit, pattern="^jobs$") == 201
    assert get(channel, "letters").text == "aa"
    assert call(f"queues/{vhost}/jobs")["policy"] == "small"
    assert change_policy(vhost, "small", {"max-length": 2, "overflow": "reject-publish"}) == 204
    with pytest.raises(NackError):
        publish(channel, "jobs", "refused")
    assert [change_policy(vhost, "small") for _ in range(2)] == [204, 404]
    publish(channel, "jobs", "dd")
    assert drain(channel, "jobs") == ["bb", "cc", "dd"]


def test_a_policy_gives_an_exchange_that_exists_an_alternate(shop, vhost):
    run_import(shop | {"policies": []})
    channel = open_channel(connect(virtual_host=vhost))
    assert change_policy(vhost, "strays", {"alternate-exchange": "dead"}, pattern="^events$") == 201
    publish(channel, "other", "caught", exchange="events")
    assert change_policy(vhost, "strays") == 204
    publish(channel, "other", "dropped", exchange="events")
    assert drain(channel, "letters") == ["caught"]


@pytest.mark.parametrize("definition", [{"federation-upstream": "a"}, {"max-length": "many"}])
def test_a_policy_that_cannot_be_honoured_is_refused(vhost, definition):
    run_import(definitions(vhost))
    assert 400 <= change_policy(vhost, "bad", definition) < 500
    assert call(f"policies/{vhost}") == []


def test_an_import_applies_only_the_highest_policy_to_a_queue_that_exists(vhost):
    run_import(definitions(vhost, queues=[queue_item("jobs")]))
    channel = open_channel(connect(virtual_host=vhost))
    publish(channel, "jobs", *numbered(4))
    low, high = policy("low", ".*", {"max-length": 1}), policy("high", ".*", {"max-length": 3}, 1)
    run_import(definitions(vhost, policies=[low, high]))
    assert drain(channel, "jobs") == numbered(1, 4)


def test_a_default_queue_type_applies_to_durable_queues(vhost):
    run_import({"vhosts": [{"name": vhost, "metadata": {"default_queue_type": "quorum"}}]})
    channel = open_channel(connect(virtual_host=vhost))
    for _ in range(2):
        channel.queue_declare("lasting", durable=True, arguments={"x-delivery-limit": 1})
        channel.queue_declare("passing", exclusive=True)
    kinds = {queue["name"]: queue["type"] for queue in call(f"queues/{vhost}")}
    assert kinds == {"lasting": "quorum", "passing": "classic"}


def test_a_second_import_changes_nothing(shop, vhost):
    run_import(shop)
    channel = open_channel(connect(virtual_host=vhost))
    publish(channel, "a.b", "before", exchange="front")
    before = call(f"exchanges/{vhost}"), call(f"policies/{vhost}")
    run_import(shop)
    assert (call(f"exchanges/{vhost}"), call(f"policies/{vhost}")) == before
    publish(channel, "a.b", "after", exchange="front")
    assert drain(channel, "jobs") == ["before", "after"]


def test_the_report_names_each_item_that_is_skipped(vhost):
    everything = {"configure": ".*", "write": ".*", "read": ".*"}
    content = definitions(
        vhost,
        users=[{"name": "alice", "password_hash": "c2VjcmV0", "tags": []}],
        permissions=[everything | {"user": "narrow-bob", "write": "^bob"}],
        topic_permissions=[{"user": "topic-carol", "exchange": "e", "write": "^a", "read": "^a"}],
        parameters=[{"component": "shovel", "name": "my-shovel", "value": {}}],
        policies=[policy("federated", ".*", {"federation-upstream-set": "all"})],
        exchanges=[exchange_item("dice", "x-random")],
        queues=[queue_item("sized", **{"x-max-age": "1D"}), queue_item("fine")],
        bindings=[binding("amq.direct", "nowhere")],
    )
    report = attempt("import", "-", stdin=json.dumps(content).encode()).stdout.decode()
    skipped = "alice narrow-bob topic-carol my-shovel federated dice sized nowhere"
    assert [name for name in skipped.split() if name not in report] == [], report
    assert "c2VjcmV0" not in report
    assert names(call(f"queues/{vhost}")) == ["fine"]


def test_an_import_reports_a_queue_that_differs_and_keeps_it(vhost):
    run_import(definitions(vhost, queues=[queue_item("jobs", **{"x-max-length": 1})]))
    changed = definitions(vhost, queues=[queue_item("jobs", **{"x-max-length": 2})])
    assert b"x-max-length" in attempt("import", "-", stdin=json.dumps(changed).encode()).stdout
    assert call(f"queues/{vhost}/jobs")["arguments"] == {"x-max-length": 1}


def test_imported_permissions_are_never_widened(vhost):
    patterns = {"all": (".*", ".*", ".*"), "reads": ("^$", "^$", ".*"), "some": ("^a", "^a", "^a")}
    permissions = [
        {"user": user, "configure": configure, "write": write, "read": read}
        for user, (configure, write, read) in patterns.items()
    ]
    content = definitions(vhost, permissions=permissions, queues=[queue_item("jobs")])
    attempt("import", "-", stdin=json.dumps(content).encode(), **secure_variables("admin"))

    def channel_of(role):
        return open_channel(connect_securely("", token_for(role), vhost))

    publish(channel_of("all"), "jobs", "hello")
    reader = channel_of("reads")
    assert drain(reader, "jobs") == ["hello"]
    with expect_channel_error(403):
        publish(reader, "jobs", "refused")
    with pytest.raises(ProbableAccessDeniedError):
        channel_of("some")


def test_a_file_from_windows_is_imported(shop, vhost, tmp_path):
    file = tmp_path / "my definitions.json"
    file.write_text(json.dumps(shop, indent=2), encoding="utf-8-sig", newline="\r\n")
    geminga("import", file)
    assert names(call(f"queues/{vhost}")) == ["jobs", "letters"]


def test_definitions_are_posted(shop, vhost):
    assert request(f"{API}/definitions", shop)[0] in (200, 204)
    assert names(call(f"queues/{vhost}")) == ["jobs", "letters"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not JSON"),
        (b"[]", "definitions"),
        (b'{"queues": [', "line 1 column 12"),
        (b'{"queues": 5}', "definitions"),
        (b'{"name": "package"}', "definitions"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["empty", "list", "cut", "wrong-type", "other-json", "utf-16"],
)
def test_a_bad_file_is_refused_with_a_reason(content, reason, tmp_path):
    (file := tmp_path / "bad.json").write_bytes(content)
    done = attempt("import", file)
    assert done.returncode == 1, done
    assert reason in done.stderr.decode()


def test_keda_pages_through_the_queues_that_match_a_pattern(channel):
    prefix = unique()
    queues = [declare_queue(channel, f"{prefix}.{suffix}") for suffix in "012x"]
    query = {
        "use_regex": "true",
        "pagination": "false",
        "name": rf"^{prefix}\.\d+$",
        "page_size": 2,
    }
    first, second = (call("queues/%2F", page=page, **query) for page in (1, 2))
    assert (names(first["items"]), names(second["items"])) == (queues[:2], queues[2:3])
    assert (first["page_count"], first["filtered_count"]) == (2, 3)


def test_the_default_exchange_is_listed():
    assert "" in names(call("exchanges/%2F"))


@pytest.mark.parametrize("pattern", [r"^q\d+$", r"^\w+$", r"^(?!amq\.).*"])
def test_a_policy_with_a_common_pattern_is_imported(vhost, pattern):
    run_import(definitions(vhost, policies=[policy("short", pattern, {"max-length": 2})]))
    assert names(call(f"policies/{vhost}")) == ["short"]
