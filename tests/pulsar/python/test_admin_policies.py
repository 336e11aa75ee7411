"""Policies: Geminga stores those that it enforces, and refuses the others."""

import pytest
from harness import admin, differs, eventually, get, ok, refusal, rest_path

QUOTA = {"limitSize": 1_000_000, "limitTime": -1, "policy": "producer_exception"}
PUBLISH_RATE = {"publishThrottlingRateInMsg": 10, "publishThrottlingRateInByte": 1000}
DISPATCH_RATE = {
    "dispatchThrottlingRateInMsg": 10,
    "dispatchThrottlingRateInByte": 1000,
    "ratePeriodInSecond": 1,
}
DELAYS = {"active": False, "tickTime": 500}
AUTO_CREATION = {
    "allowAutoTopicCreation": True,
    "topicType": "partitioned",
    "defaultNumPartitions": 4,
}


def by_name(*rows):
    return [pytest.param(*row, id=row[0]) for row in rows]


@pytest.mark.parametrize(
    ("policy", "value"),
    by_name(
        ("deduplication", True),
        ("autoTopicCreation", AUTO_CREATION),
        ("autoSubscriptionCreation", {"allowAutoSubscriptionCreation": False}),
    ),
)
def test_an_optional_policy_is_set_read_and_removed(namespace, policy, value):
    path = f"/namespaces/{namespace}/{policy}"
    assert get(path) is None
    ok("POST", path, value)
    assert get(path) == value
    ok("DELETE", path)
    assert get(path) is None


@pytest.mark.parametrize(
    ("policy", "method", "default", "value"),
    by_name(
        ("schemaCompatibilityStrategy", "PUT", "UNDEFINED", "BACKWARD"),
        ("schemaValidationEnforced", "POST", False, True),
        ("isAllowAutoUpdateSchema", "POST", True, False),
        ("encryptionRequired", "POST", False, True),
    ),
)
def test_a_policy_with_a_default_is_replaced(namespace, policy, method, default, value):
    path = f"/namespaces/{namespace}/{policy}"
    assert get(path) == default
    ok(method, path, value)
    assert get(path) == value


def test_a_quoted_boolean_is_understood(namespace):
    ok("POST", f"/namespaces/{namespace}/encryptionRequired", "true")
    assert get(f"/namespaces/{namespace}/encryptionRequired") is True


@pytest.mark.parametrize("topic_type", ["partitioned", "unheard-of"])
def test_an_incomplete_auto_creation_policy_gives_412(namespace, topic_type):
    policy = {"allowAutoTopicCreation": True, "topicType": topic_type}
    assert refusal("POST", f"/namespaces/{namespace}/autoTopicCreation", policy) == 412


def test_a_topic_inherits_a_policy_until_it_has_its_own(namespace):
    ok("POST", f"/namespaces/{namespace}/deduplication", True)
    ok("PUT", f"/persistent/{namespace}/t")
    path = f"/persistent/{namespace}/t/deduplicationEnabled"
    assert (get(path), get(f"{path}?applied=true")) == (None, True)
    ok("POST", path, False)
    eventually(lambda: (get(path), get(f"{path}?applied=true")), (False, False))


def test_policies_of_a_missing_namespace_or_topic_give_404(topic):
    assert refusal("GET", "/namespaces/public/missing/retention") == 404
    assert refusal("POST", "/namespaces/public/missing/deduplication", True) == 404
    assert refusal("GET", f"{rest_path(topic)}/maxProducers") == 404
    assert refusal("POST", f"{rest_path(topic)}/deduplicationEnabled", True) == 404


def check_unenforced(path, value):
    unset = admin("GET", path)
    # For a few unset topic policies Pulsar gives 204, and clients take either.
    assert (unset.status in (200, 204), unset.json) == (True, None)

    reply = admin("POST", path, value)
    assert reply.status == differs(geminga=412, pulsar=204), reply.body
    assert bool(reply.body and reply.json["reason"]) == differs(geminga=True, pulsar=False)
    eventually(lambda: admin("GET", path).json is None, differs(geminga=True, pulsar=False))


def test_a_policy_that_would_not_be_enforced_is_refused(namespace, topic):
    ok("PUT", rest_path(topic))
    check_unenforced(f"/namespaces/{namespace}/delayedDelivery", DELAYS)
    check_unenforced(f"{rest_path(topic)}/delayedDelivery", DELAYS)


@pytest.mark.parametrize(
    ("name", "on_topic", "value"),
    [
        ("maxProducersPerTopic", "maxProducers", 5),
        ("maxConsumersPerTopic", "maxConsumers", 5),
        ("maxConsumersPerSubscription", "maxConsumersPerSubscription", 5),
        ("maxSubscriptionsPerTopic", "maxSubscriptionsPerTopic", 5),
        ("maxUnackedMessagesPerConsumer", "maxUnackedMessagesOnConsumer", 5),
        ("maxUnackedMessagesPerSubscription", "maxUnackedMessagesOnSubscription", 5),
        ("publishRate", "publishRate", PUBLISH_RATE),
        ("dispatchRate", "dispatchRate", DISPATCH_RATE),
        ("subscriptionDispatchRate", "subscriptionDispatchRate", DISPATCH_RATE),
    ],
)
def test_a_limit_reads_back_as_it_was_set(namespace, topic, name, on_topic, value):
    ok("PUT", rest_path(topic))
    for path in [f"/namespaces/{namespace}/{name}", f"{rest_path(topic)}/{on_topic}"]:

        def read(path=path):
            found = admin("GET", path).json
            return {key: found[key] for key in value} if isinstance(found, dict) else found

        assert read() is None
        ok("POST", path, value)
        eventually(read, value)
        ok("DELETE", path)
        eventually(read, None)


def test_a_quota_and_a_grant_read_back_as_they_were_set(namespace):
    base = f"/namespaces/{namespace}"
    assert (get(f"{base}/backlogQuotaMap"), get(f"{base}/permissions")) == ({}, {})
    ok("POST", f"{base}/backlogQuota", QUOTA)
    ok("POST", f"{base}/permissions/auditor", ["consume"])
    assert get(f"{base}/backlogQuotaMap")["destination_storage"].items() >= QUOTA.items()
    assert get(f"{base}/permissions") == {"auditor": ["consume"]}


def test_dynamic_configuration_is_either_applied_or_refused():
    # Zero is the default, so this changes nothing for other tests.
    reply = admin("POST", "/brokers/configuration/dispatchThrottlingRatePerTopicInMsg/0")
    assert reply.status == differs(geminga=412, pulsar=200)
