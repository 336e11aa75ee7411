package geminga.admin;

import static geminga.Broker.differs;
import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import org.apache.pulsar.common.policies.data.AuthAction;
import org.apache.pulsar.common.policies.data.BacklogQuota;
import org.apache.pulsar.common.policies.data.DelayedDeliveryPolicies;
import org.apache.pulsar.common.policies.data.DispatchRate;
import org.apache.pulsar.common.policies.data.InactiveTopicDeleteMode;
import org.apache.pulsar.common.policies.data.InactiveTopicPolicies;
import org.apache.pulsar.common.policies.data.Policies;
import org.apache.pulsar.common.policies.data.PublishRate;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** Limits and grants, and the policies that Geminga refuses because it would not enforce them. */
class LimitPoliciesTest extends AdminSuite {
  private static final BacklogQuota QUOTA =
      BacklogQuota.builder()
          .limitSize(1 << 20)
          .retentionPolicy(BacklogQuota.RetentionPolicy.producer_exception)
          .build();
  private static final Set<AuthAction> PRODUCE = Set.of(AuthAction.produce);
  private static final PublishRate PUBLISH_RATE = new PublishRate(1000, 1 << 20);
  private static final DispatchRate DISPATCH_RATE =
      DispatchRate.builder().dispatchThrottlingRateInMsg(1000).build();
  private static final DelayedDeliveryPolicies DELAYS =
      DelayedDeliveryPolicies.builder().active(false).tickTime(500).build();
  private static final InactiveTopicPolicies INACTIVITY =
      new InactiveTopicPolicies(InactiveTopicDeleteMode.delete_when_no_subscriptions, 3600, true);

  private static void assertOnlyPulsarTakes(Call write) {
    // A policy that is not enforced is refused, with a reason.
    assertEquals(differs(412, 204), status(write));
  }

  private static Executable policy(Call write, Callable<Object> read) {
    return () -> {
      assertFalse(isSet(read.call()));
      assertEquals(204, status(write));
      awaitEquals(true, () -> isSet(read.call()));
    };
  }

  private static Executable unenforced(Call write, Callable<Object> read) {
    return () -> {
      assertFalse(isSet(read.call()));
      assertOnlyPulsarTakes(write);
      // What was refused reads as unset.
      awaitEquals(differs(false, true), () -> isSet(read.call()));
    };
  }

  private static boolean isSet(Object value) {
    return value != null && !value.equals(Map.of());
  }

  @Test
  void namespacePoliciesAreEnforcedOrRefused() throws Exception {
    String name = namespace();
    var all = namespaces;
    assertAll(
        policy(() -> all.setBacklogQuota(name, QUOTA), () -> all.getBacklogQuotaMap(name)),
        policy(
            () -> all.grantPermissionOnNamespace(name, "role", PRODUCE),
            () -> all.getPermissions(name)),
        policy(() -> all.setMaxProducersPerTopic(name, 5), () -> all.getMaxProducersPerTopic(name)),
        policy(() -> all.setMaxConsumersPerTopic(name, 5), () -> all.getMaxConsumersPerTopic(name)),
        policy(() -> all.setPublishRate(name, PUBLISH_RATE), () -> all.getPublishRate(name)),
        policy(() -> all.setDispatchRate(name, DISPATCH_RATE), () -> all.getDispatchRate(name)),
        unenforced(
            () -> all.setDelayedDeliveryMessages(name, DELAYS), () -> all.getDelayedDelivery(name)),
        policy(
            () -> all.setInactiveTopicPolicies(name, INACTIVITY),
            () -> all.getInactiveTopicPolicies(name)));
  }

  @Test
  void topicPoliciesAreEnforcedOrRefused() throws Exception {
    String name = topicIn(namespace());
    topics.createNonPartitionedTopic(name);
    var all = admin.topicPolicies();
    assertAll(
        policy(() -> all.setBacklogQuota(name, QUOTA), () -> all.getBacklogQuotaMap(name)),
        policy(
            () -> topics.grantPermission(name, "role", PRODUCE), () -> topics.getPermissions(name)),
        policy(() -> all.setMaxProducers(name, 5), () -> all.getMaxProducers(name)),
        policy(() -> all.setMaxConsumers(name, 5), () -> all.getMaxConsumers(name)),
        policy(
            () -> all.setMaxUnackedMessagesOnConsumer(name, 5),
            () -> all.getMaxUnackedMessagesOnConsumer(name)),
        unenforced(() -> all.setMaxMessageSize(name, 1024), () -> all.getMaxMessageSize(name)),
        policy(() -> all.setPublishRate(name, PUBLISH_RATE), () -> all.getPublishRate(name)),
        policy(() -> all.setDispatchRate(name, DISPATCH_RATE), () -> all.getDispatchRate(name)),
        unenforced(
            () -> all.setDelayedDeliveryPolicy(name, DELAYS),
            () -> all.getDelayedDeliveryPolicy(name)),
        policy(
            () -> all.setInactiveTopicPolicies(name, INACTIVITY),
            () -> all.getInactiveTopicPolicies(name)));
  }

  @Test
  void newNamespaceCannotBringAnUnenforcedOneAlong() {
    var policies = new Policies();
    policies.replication_clusters = Set.of("standalone");
    policies.delayed_delivery_policies = DELAYS;
    assertOnlyPulsarTakes(() -> namespaces.createNamespace("public/" + unique(), policies));
  }

  @Test
  void dynamicConfigurationIsRefused() {
    // This is the setting's default, so that other tests see no change.
    assertOnlyPulsarTakes(
        () -> admin.brokers().updateDynamicConfiguration("dispatcherMaxReadBatchSize", "100"));
  }
}
