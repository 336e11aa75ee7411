package geminga.admin;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;

import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.apache.pulsar.client.admin.LongRunningProcessStatus.Status;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.common.policies.data.RetentionPolicies;
import org.junit.jupiter.api.Test;

/** Compaction, and the policies that say how long messages live. */
class CompactionTest extends AdminSuite {
  private void compact(String topic) throws Exception {
    topics.triggerCompaction(topic);
    awaitEquals(Status.SUCCESS, () -> topics.compactionStatus(topic).status);
  }

  /** Keys and values in turn. */
  private static void write(Producer<byte[]> producer, String... pairs) throws Exception {
    for (int at = 0; at < pairs.length; at += 2) {
      producer.newMessage().key(pairs[at]).value(bytes(pairs[at + 1])).sendAsync();
    }
    producer.flush();
  }

  private String heldTopic() throws Exception {
    String topic = topic();
    topics.createSubscription(topic, "holder", MessageId.earliest);
    return topic;
  }

  private List<String> latest(String topic) throws Exception {
    return readAvailable(open(reader(topic, MessageId.earliest).readCompacted(true)));
  }

  @Test
  void readLoopEndsAtTheLastSurvivorOfABatch() throws Exception {
    String topic = heldTopic();
    var producer = open(batchingProducer(topic).compressionType(CompressionType.LZ4));
    write(producer, "a", "old".repeat(100), "b", "kept", "a", "new", "c", "doomed");
    write(producer, "c", "");
    compact(topic);
    assertEquals(List.of("kept", "new"), latest(topic));
    write(producer, "a", "");
    compact(topic);
    assertEquals(List.of("kept"), latest(topic));
  }

  @Test
  void tableViewStartsFromTheCompactedTopic() throws Exception {
    String topic = heldTopic();
    write(open(producer(topic)), "a", "old", "b", "doomed", "a", "new", "b", "");
    compact(topic);
    var client = closeLater(clientBuilder().build());
    var table = closeLater(client.newTableView(Schema.BYTES).topic(topic).create());
    assertEquals(
        Map.of("a", "new"),
        table.entrySet().stream()
            .collect(Collectors.toMap(Map.Entry::getKey, one -> new String(one.getValue()))));
  }

  @Test
  void policiesReadBackAndTheTopicsOverrideTheNamespaces() throws Exception {
    String namespace = namespace();
    String topic = topicIn(namespace);
    var own = admin.topicPolicies();
    var retention = new RetentionPolicies(60, 100);
    namespaces.setRetention(namespace, retention);
    namespaces.setNamespaceMessageTTL(namespace, 60);
    namespaces.setCompactionThreshold(namespace, 1 << 20);
    topics.createNonPartitionedTopic(topic);
    assertEquals(retention, namespaces.getPolicies(namespace).retention_policies);
    assertEquals(retention, own.getRetention(topic, true));
    assertEquals(1L << 20, own.getCompactionThreshold(topic, true));
    assertNull(own.getMessageTTL(topic));

    own.setMessageTTL(topic, 30);
    awaitEquals(30, () -> own.getMessageTTL(topic, true));
    own.removeMessageTTL(topic);
    awaitEquals(60, () -> own.getMessageTTL(topic, true));
  }
}
