package geminga.client;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;

import geminga.Broker;
import geminga.TransactionSuite;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.PulsarClientException.TransactionConflictException;
import org.apache.pulsar.client.api.SubscriptionType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Transactions over sends and acks. */
class TransactionTest extends TransactionSuite {
  private static void assertConflict(CompletableFuture<Void> ack) {
    var error = assertThrows(ExecutionException.class, () -> await(ack));
    assertInstanceOf(TransactionConflictException.class, error.getCause());
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void sendsToManyPartitionsTakeEffectTogether(boolean batches) throws Exception {
    String topic = partitionedTopic(3);
    var consumer = open(consumer(topic));
    var producer = open(client.newProducer().topic(topic).enableBatching(batches));
    var aborted = begin();
    var committed = begin();
    var receipts = new ArrayList<CompletableFuture<MessageId>>();
    for (String text : numbered(0, 30)) {
      receipts.add(producer.newMessage(aborted).key(text).value(bytes("aborted")).sendAsync());
      receipts.add(producer.newMessage(committed).key(text).value(bytes(text)).sendAsync());
    }
    receipts.forEach(CompletableFuture::join);
    await(aborted.abort());
    assertQuiet(consumer);
    await(committed.commit());
    assertEquals(sorted(numbered(0, 30)), sorted(texts(receive(consumer, 30))));
    assertQuiet(consumer);
  }

  @Test
  void aReaderStopsBeforeAnOpenTransaction() throws Exception {
    String topic = topic();
    var consumer = open(consumer(topic));
    var producer = open(producer(topic));
    var transaction = begin();
    producer.newMessage(transaction).value(bytes("aborted")).send();
    producer.send(bytes("behind"));
    var reader = open(reader(topic, MessageId.earliest));
    assertFalse(reader.hasMessageAvailable());
    await(transaction.abort());
    assertReceivesOnly(List.of("behind"), consumer);
    assertEquals("behind", text(read(reader)));
  }

  @Test
  void aClientThatLooksUpOverHttpFindsTheCoordinators() throws Exception {
    var own =
        closeLater(clientBuilder().serviceUrl(Broker.ADMIN_URL).enableTransaction(true).build());
    String topic = topic();
    var consumer = open(consumer(topic));
    var transaction = await(own.newTransaction().build());
    open(own.newProducer().topic(topic)).newMessage(transaction).value(bytes("m")).send();
    await(transaction.commit());
    assertReceivesOnly(List.of("m"), consumer);
  }

  @ParameterizedTest
  @EnumSource(names = {"Shared", "Key_Shared", "Exclusive"})
  void ackedMessagesComeAgainOnlyAfterAnAbort(SubscriptionType type) throws Exception {
    String topic = topic();
    var builder = consumer(topic, type).enableBatchIndexAcknowledgment(true);
    var aborted = begin();
    var committed = begin();
    try (var first = builder.subscribe()) {
      fill(topic, 3);
      var messages = receive(first, 3);
      await(first.acknowledgeAsync(messages.get(0).getMessageId(), aborted));
      await(first.acknowledgeAsync(messages.get(1).getMessageId(), committed));
    }
    var second = open(builder);
    second.acknowledge(assertReceivesOnly(List.of("m2"), second).get(0));
    await(committed.commit());
    await(aborted.abort());
    // Pulsar redelivers through the consumer that made the ack, which has left.
    second.redeliverUnacknowledgedMessages();
    assertEquals("m0", text(receive(second)));
  }

  @Test
  void aPartOfABatchIsAckedAndRedelivered() throws Exception {
    String topic = topic();
    var consumer =
        open(consumer(topic, SubscriptionType.Shared).enableBatchIndexAcknowledgment(true));
    fillBatches(topic, 4);
    var messages = receive(consumer, 4);
    var aborted = begin();
    var committed = begin();
    for (int i = 0; i < 4; i++) {
      var id = messages.get(i).getMessageId();
      await(consumer.acknowledgeAsync(id, i % 2 == 0 ? committed : aborted));
    }
    await(committed.commit());
    await(aborted.abort());
    assertReceivesOnly(List.of("m1", "m3"), consumer);
  }

  @Test
  void aMessageIsAckedByOnlyOneTransaction() throws Exception {
    String topic = topic();
    var consumer = open(consumer(topic, SubscriptionType.Shared));
    var ids = fill(topic, 2);
    receive(consumer, 2);
    consumer.acknowledge(ids.get(0));
    assertConflict(consumer.acknowledgeAsync(ids.get(0), begin()));
    var first = begin();
    await(consumer.acknowledgeAsync(ids.get(1), first));
    assertConflict(consumer.acknowledgeAsync(ids.get(1), begin()));
    await(first.commit());
    awaitEquals(0L, () -> backlog(topic));
    assertConflict(consumer.acknowledgeAsync(ids.get(1), begin()));
  }

  @Test
  void aCumulativeAckIsRedeliveredOnRequestAfterAnAbort() throws Exception {
    String topic = topic();
    var consumer = open(consumer(topic));
    fillBatches(topic, 2, 3);
    var aborted = begin();
    var id = receive(consumer, 5).get(3).getMessageId();
    await(consumer.acknowledgeCumulativeAsync(id, aborted));
    assertConflict(consumer.acknowledgeCumulativeAsync(id, begin()));
    await(aborted.abort());
    assertQuiet(consumer);
    consumer.redeliverUnacknowledgedMessages();
    var again = assertReceivesOnly(numbered(0, 5), consumer);
    var committed = begin();
    await(consumer.acknowledgeCumulativeAsync(again.get(4).getMessageId(), committed));
    await(committed.commit());
    awaitEquals(0L, () -> backlog(topic));
  }

  @Test
  void aTimeoutAbortsSendsAndAcks() throws Exception {
    String topic = topic();
    var consumer = open(consumer(topic, SubscriptionType.Shared));
    var producer = open(producer(topic));
    producer.send(bytes("m"));
    var id = receive(consumer).getMessageId();
    var transaction = await(client.newTransaction().withTransactionTimeout(3, SECONDS).build());
    await(consumer.acknowledgeAsync(id, transaction));
    producer.newMessage(transaction).value(bytes("aborted")).send();
    producer.send(bytes("behind"));
    assertEquals(List.of("behind", "m"), sorted(texts(receive(consumer, 2))));
    assertQuiet(consumer);
    assertThrows(ExecutionException.class, () -> await(transaction.commit()));
  }
}
