package geminga.client;

import static geminga.Broker.differs;
import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import geminga.Broker;
import geminga.Suite;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.ProducerAccessMode;
import org.apache.pulsar.client.api.PulsarClientException.IncompatibleSchemaException;
import org.apache.pulsar.client.api.PulsarClientException.ProducerBusyException;
import org.apache.pulsar.client.api.PulsarClientException.TopicTerminatedException;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SubscriptionType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.parallel.Isolated;

/**
 * What outlives the broker's process. Restarts are slow, so there is one: each method here prepares
 * a topic, and returns what to check afterwards.
 */
@Isolated
class RestartTest extends Suite {
  @Test
  @Timeout(400)
  void durableStateSurvives() throws Exception {
    var checks =
        List.of(
            acks(),
            sequenceIds(),
            redeliveryCounts(),
            schemas(),
            termination(),
            attachedClients(),
            openTransaction());
    // Prepared last and checked first, so that the delay is still running if the restart is quick.
    var delays = delays();
    Broker.restart();
    assertAll(Stream.concat(Stream.of(delays), checks.stream()));
  }

  private Executable acks() throws Exception {
    String topic = topic();
    var builder = consumer(topic, SubscriptionType.Shared).enableBatchIndexAcknowledgment(true);
    try (var consumer = builder.subscribe()) {
      fillBatches(topic, 1, 1, 1, 3);
      var messages = receive(consumer, 6);
      for (int acked : List.of(0, 2, 4)) {
        consumer.acknowledge(messages.get(acked));
      }
    }
    // Acks inside a batch survive a restart, where Pulsar forgets them.
    var unacked = differs(List.of("m1", "m3", "m5"), List.of("m1", "m3", "m4", "m5"));
    return () -> assertReceivesOnly(unacked, open(builder));
  }

  private Executable openTransaction() throws Exception {
    String topic = topic();
    var own = closeLater(clientBuilder().enableTransaction(true).build());
    var transaction = await(own.newTransaction().withTransactionTimeout(1, TimeUnit.HOURS).build());
    try (var consumer = own.newConsumer().topic(topic).subscriptionName(SUB).subscribe();
        var producer = own.newProducer().topic(topic).enableBatching(false).create()) {
      producer.send(bytes("acked"));
      await(consumer.acknowledgeAsync(receive(consumer).getMessageId(), transaction));
      producer.newMessage(transaction).value(bytes("sent")).send();
    }
    return () -> {
      var consumer = open(consumer(topic));
      assertQuiet(consumer);
      await(transaction.commit());
      assertReceivesOnly(List.of("sent"), consumer);
    };
  }

  private Executable sequenceIds() throws Exception {
    String topic = topicIn(namespaceWith("deduplication", "true"));
    consumer(topic).subscribe().close();
    try (var producer = batchingProducer(topic).producerName("p").create()) {
      send(producer, numbered(0, 3));
    }
    return () -> {
      var producer = open(producer(topic).producerName("p"));
      assertEquals(2, producer.getLastSequenceId());
      producer.newMessage().sequenceId(2).value(bytes("repeat")).send();
      producer.newMessage().sequenceId(3).value(bytes("m3")).send();
      assertReceivesOnly(numbered(0, 4), open(consumer(topic)));
    };
  }

  private Executable redeliveryCounts() throws Exception {
    String topic = topic();
    var builder = consumer(topic, SubscriptionType.Shared);
    try (var consumer = builder.subscribe()) {
      fill(topic, 1);
      consumer.negativeAcknowledge(receive(consumer));
      consumer.negativeAcknowledge(receive(consumer));
      assertEquals(2, receive(consumer).getRedeliveryCount());
      // A nack has no receipt, so wait for that of a later ack on the same cursor.
      fill(topic, 1);
      consumer.acknowledge(receive(consumer));
    }
    // Redelivery counts survive a restart.
    return () -> assertEquals(differs(2, 0), receive(open(builder)).getRedeliveryCount());
  }

  private Executable schemas() throws Exception {
    String topic = partitionedTopic(2);
    consumer(topic, Schema.INT32).subscribe().close();
    try (var producer = client.newProducer(Schema.INT32).topic(topic).create()) {
      producer.send(5);
    }
    return () -> {
      assertEquals(2, await(client.getPartitionsForTopic(topic, false)).size());
      assertThrows(
          IncompatibleSchemaException.class,
          client.newProducer(Schema.STRING).topic(topic)::create);
      assertEquals(
          5, receive(open(consumer(topic, Schema.AUTO_CONSUME()))).getValue().getNativeObject());
    };
  }

  private Executable termination() throws Exception {
    String topic = topic();
    fill(topic, 1);
    Broker.post(Broker.path(topic) + "/terminate", "");
    return () -> assertThrows(TopicTerminatedException.class, producer(topic)::create);
  }

  private Executable attachedClients() throws Exception {
    String topic = topic();
    var consumer = open(consumer(topic));
    var producer = open(producer(topic).accessMode(ProducerAccessMode.Exclusive));
    MessageId before = producer.send(bytes("m0"));
    receive(consumer);
    return () -> {
      assertTrue(before.compareTo(producer.send(bytes("m1"))) < 0);
      assertReceivesOnly(numbered(0, 2), consumer);
      assertThrows(ProducerBusyException.class, producer(topic)::create);
      assertNotEquals(producer.getProducerName(), open(producer(topic())).getProducerName());
    };
  }

  private Executable delays() throws Exception {
    String topic = topic();
    var builder = consumer(topic, SubscriptionType.Shared);
    builder.subscribe().close();
    long dueMs = System.currentTimeMillis() + 4000;
    try (var producer = producer(topic).create()) {
      producer.newMessage().deliverAfter(1, TimeUnit.HOURS).value(bytes("in an hour")).send();
      producer.newMessage().deliverAt(dueMs).value(bytes("soon")).send();
    }
    return () -> {
      var consumer = open(builder);
      assertEquals("soon", text(receive(consumer)));
      assertTrue(dueMs - System.currentTimeMillis() <= DelayTest.EARLY_MS);
      assertQuiet(consumer);
    };
  }
}
