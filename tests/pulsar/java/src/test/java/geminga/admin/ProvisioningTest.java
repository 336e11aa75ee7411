package geminga.admin;

import static geminga.Broker.differs;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.EnumSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SubscriptionType;
import org.apache.pulsar.common.policies.data.AuthAction;
import org.apache.pulsar.common.policies.data.DelayedDeliveryPolicies;
import org.apache.pulsar.common.policies.data.InactiveTopicDeleteMode;
import org.apache.pulsar.common.policies.data.InactiveTopicPolicies;
import org.apache.pulsar.common.policies.data.PersistencePolicies;
import org.apache.pulsar.common.policies.data.SubscriptionAuthMode;
import org.junit.jupiter.api.Test;

/** The calls of provisioning scripts, and those that operators make every day. */
class ProvisioningTest extends AdminSuite {
  @Test
  void policiesThatAskForWhatTheBrokerDoesAnywayAreAccepted() throws Exception {
    String name = namespace();
    namespaces.setPersistence(name, new PersistencePolicies(1, 1, 1, 0));
    namespaces.setDelayedDeliveryMessages(
        name, DelayedDeliveryPolicies.builder().active(true).tickTime(1000).build());
    namespaces.setInactiveTopicPolicies(
        name,
        new InactiveTopicPolicies(InactiveTopicDeleteMode.delete_when_no_subscriptions, 60, false));
    namespaces.setDeduplicationSnapshotInterval(name, 60);
    namespaces.setSubscriptionAuthMode(name, SubscriptionAuthMode.None);
    namespaces.setSubscriptionTypesEnabled(name, EnumSet.allOf(SubscriptionType.class));
    namespaces.setOffloadThreshold(name, -1);
    namespaces.setSubscriptionExpirationTime(name, 90);
    namespaces.grantPermissionOnNamespace(
        name, "app", Set.of(AuthAction.produce, AuthAction.functions));

    assertFalse(namespaces.getInactiveTopicPolicies(name).isDeleteWhileInactive());
    assertEquals(90, namespaces.getPolicies(name).subscription_expiration_time_minutes);
    assertTrue(namespaces.getPermissions(name).get("app").contains(AuthAction.produce));
    assertEquals(
        differs(412, 204),
        status(() -> namespaces.setSubscriptionAuthMode(name, SubscriptionAuthMode.Prefix)));
  }

  @Test
  void namespacePropertiesAreSetAndRemoved() throws Exception {
    String name = namespace();
    namespaces.setProperty(name, "team", "payments");
    namespaces.setProperties(name, Map.of("tier", "gold"));
    assertEquals(Map.of("team", "payments", "tier", "gold"), namespaces.getProperties(name));
    assertEquals("gold", namespaces.getProperty(name, "tier"));
    assertEquals("gold", namespaces.removeProperty(name, "tier"));
    namespaces.clearProperties(name);
    assertEquals(Map.of(), namespaces.getProperties(name));
  }

  @Test
  void subscriptionGrantsAreListedAndRevoked() throws Exception {
    String name = namespace();
    namespaces.grantPermissionOnSubscription(name, "billing", Set.of("a", "b"));
    namespaces.revokePermissionOnSubscription(name, "billing", "a");
    assertEquals(Map.of("billing", Set.of("b")), namespaces.getPermissionOnSubscription(name));
  }

  @Test
  void backlogIsExaminedMeasuredAndTruncated() throws Exception {
    String topic = topicIn(namespace());
    topics.createSubscription(topic, SUB, MessageId.earliest);
    var ids = fill(topic, 5);

    assertEquals(entry(ids.get(1)), entry(topics.examineMessage(topic, "earliest", 2).getMessageId()));
    assertEquals(entry(ids.get(4)), entry(topics.examineMessage(topic, "latest", 1).getMessageId()));
    assertEquals(5, topics.analyzeSubscriptionBacklog(topic, SUB, Optional.empty()).getMessages());
    assertTrue(
        topics.getBacklogSizeByMessageId(topic, ids.get(3))
            < topics.getBacklogSizeByMessageId(topic, MessageId.earliest));
    topics.trimTopic(topic);
    assertEquals("NOT_RUN", topics.offloadStatus(topic).getStatus().name());
    topics.truncate(topic);
    assertEquals(0, backlog(topic));
  }

  @Test
  void oneSubscriptionIsClearedAndRemovedAcrossANamespace() throws Exception {
    String name = namespace();
    var both = List.of(topicIn(name), topicIn(name));
    for (String topic : both) {
      topics.createSubscription(topic, SUB, MessageId.earliest);
      topics.createSubscription(topic, "other", MessageId.earliest);
      fill(topic, 2);
    }
    namespaces.clearNamespaceBacklogForSubscription(name, "other");
    var cleared = topics.getStats(both.get(1)).getSubscriptions();
    assertEquals(0, cleared.get("other").getMsgBacklog());
    assertEquals(2, cleared.get(SUB).getMsgBacklog());
    namespaces.unsubscribeNamespace(name, "other");
    for (String topic : both) {
      assertEquals(List.of(SUB), topics.getSubscriptions(topic));
    }
  }

  @Test
  void namespaceIsDeletedByForce() throws Exception {
    String name = namespace();
    topics.createPartitionedTopic(topicIn(name), 2);
    // Pulsar allows this only with forceDeleteNamespaceAllowed.
    assertEquals(differs(204, 405), status(() -> namespaces.deleteNamespace(name, true)));
    assertEquals(differs(false, true), namespaces.getNamespaces("public").contains(name));
  }

  @Test
  void topicPoliciesAreDeletedTogether() throws Exception {
    String topic = topicIn(namespace());
    topics.createPartitionedTopic(topic, 2);
    topics.createMissedPartitions(topic);
    var policies = admin.topicPolicies();
    policies.setMaxProducers(topic, 5);
    policies.setMessageTTL(topic, 60);
    policies.deleteTopicPolicies(topic);
    awaitEquals(null, () -> policies.getMaxProducers(topic));
    assertNull(policies.getMessageTTL(topic));
  }

  @Test
  void brokerReportsOnItself() throws Exception {
    String topic = topicIn(namespace());
    fill(topic, 1);
    admin.schemas().createSchema(topic, Schema.STRING.getSchemaInfo());

    assertTrue(admin.brokerStats().getTopics().contains(topic));
    assertTrue(admin.brokerStats().getMetrics().startsWith("["));
    assertNotNull(admin.brokerStats().getLoadReport().getWebServiceUrl());
    assertNotNull(admin.brokers().getInternalConfigurationData());
    String broker = admin.brokers().getActiveBrokers().get(0);
    assertFalse(admin.brokers().getOwnedNamespaces("standalone", broker).isEmpty());
    assertTrue(namespaces.getBundles("public/default").getNumBundles() > 0);
    assertEquals(0, admin.schemas().getSchemaMetadata(topic).info.getVersion());
  }

  @Test
  void subscriptionCountersOutliveItsConsumers() throws Exception {
    String topic = topicIn(namespace());
    try (var consumer = consumer(topic).subscribe()) {
      fill(topic, 3);
      consumer.acknowledgeCumulative(receive(consumer, 3).get(2));
      awaitEquals(0L, () -> backlog(topic));
    }
    var stats = topics.getStats(topic);
    var own = stats.getSubscriptions().get(SUB);
    assertEquals(List.of(3L, 3L), List.of(stats.getMsgOutCounter(), own.getMsgOutCounter()));
    assertTrue(own.getLastAckedTimestamp() > 0 && own.getLastConsumedTimestamp() > 0);
  }
}
