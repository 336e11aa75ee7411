package geminga.client;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;

import geminga.Broker;
import geminga.Suite;
import java.util.List;
import java.util.concurrent.ExecutionException;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.PulsarClientException.SubscriptionNotFoundException;
import org.apache.pulsar.client.api.PulsarClientException.TopicDoesNotExistException;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SubscriptionInitialPosition;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Finding topics: both kinds of lookup, partitions, and creation on first use. */
class LookupTest extends Suite {
  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void everyPartitionIsReachedThroughEitherLookup(boolean http) throws Exception {
    String topic = partitionedTopic(4);
    var own = closeLater(clientBuilder().serviceUrl(http ? Broker.ADMIN_URL : Broker.URL).build());
    var consumer = open(own.newConsumer().topic(topic).subscriptionName(SUB));
    send(open(own.newProducer().topic(topic).enableBatching(false)), numbered(0, 8));

    var messages = receive(consumer, 8);
    assertEquals(numbered(0, 8), sorted(texts(messages)));
    assertEquals(4, messages.stream().map(Message::getTopicName).distinct().count());
    for (var message : messages) {
      int index = parts(message.getMessageId()).getPartitionIndex();
      assertEquals(partition(topic, index), message.getTopicName());
    }
  }

  @Test
  void httpLookupCreatesATopicAndFetchesItsSchema() throws Exception {
    String topic = topic();
    var own = closeLater(clientBuilder().serviceUrl(Broker.ADMIN_URL).build());
    open(own.newProducer(Schema.STRING).topic(topic)).send("hello");
    var reader =
        open(own.newReader(Schema.AUTO_CONSUME()).topic(topic).startMessageId(MessageId.earliest));
    assertEquals("hello", read(reader).getValue().getNativeObject());
  }

  @Test
  void shortNameMeansTheDefaultNamespace() throws Exception {
    String name = unique();
    fill(name, 1);
    assertEquals("m0", text(receive(open(consumer("persistent://public/default/" + name)))));
  }

  @Test
  void onePartitionIsStillAPartitionedTopic() throws Exception {
    String topic = partitionedTopic(1);
    assertEquals(List.of(partition(topic, 0)), await(client.getPartitionsForTopic(topic, false)));
  }

  @Test
  void askingWithoutAutoCreationReportsAMissingTopic() throws Exception {
    String topic = topic();
    var error =
        assertThrows(
            ExecutionException.class, () -> await(client.getPartitionsForTopic(topic, false)));
    assertInstanceOf(TopicDoesNotExistException.class, error.getCause());
    fill(topic, 1);
    assertEquals(List.of(topic), await(client.getPartitionsForTopic(topic, false)));
  }

  @Test
  void runningClientsFindAddedPartitions() throws Exception {
    String topic = partitionedTopic(1);
    var consumer = open(consumer(topic).autoUpdatePartitionsInterval(1, SECONDS));
    var producer = open(producer(topic).autoUpdatePartitionsInterval(1, SECONDS));
    Broker.post(Broker.path(topic) + "/partitions", "3");
    awaitEquals(3, producer::getNumOfPartitions);

    send(producer, numbered(0, 6));
    var messages = receive(consumer, 6);
    assertEquals(numbered(0, 6), sorted(texts(messages)));
    assertEquals(3, messages.stream().map(Message::getTopicName).distinct().count());
  }

  @Test
  void addedPartitionsInheritSubscriptions() throws Exception {
    String topic = partitionedTopic(1);
    consumer(topic).subscribe().close();
    Broker.post(Broker.path(topic) + "/partitions", "2");
    fill(partition(topic, 1), 2);

    var late =
        open(consumer(topic).subscriptionInitialPosition(SubscriptionInitialPosition.Latest));
    assertEquals(numbered(0, 2), texts(receive(late, 2)));
  }

  @Test
  void policyCanMakeNewTopicsPartitioned() throws Exception {
    String topic =
        topicIn(
            namespaceWith(
                "autoTopicCreation",
                """
{"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 3}
"""));
    assertEquals(3, open(producer(topic)).getNumOfPartitions());
    assertEquals(3, Broker.get(Broker.path(topic) + "/partitions").get("partitions").asInt());
  }

  @Test
  void policyCanForbidNewTopics() throws Exception {
    String topic =
        topicIn(namespaceWith("autoTopicCreation", "{\"allowAutoTopicCreation\": false}"));
    assertThrows(TopicDoesNotExistException.class, producer(topic)::create);
    assertThrows(TopicDoesNotExistException.class, consumer(topic)::subscribe);

    Broker.put(Broker.path(topic), "");
    fill(topic, 1);
    assertEquals("m0", text(receive(open(consumer(topic)))));
  }

  @Test
  void policyCanForbidNewSubscriptions() throws Exception {
    String topic =
        topicIn(
            namespaceWith(
                "autoSubscriptionCreation", "{\"allowAutoSubscriptionCreation\": false}"));
    fill(topic, 1);
    assertThrows(SubscriptionNotFoundException.class, consumer(topic)::subscribe);
    assertEquals("m0", text(read(open(reader(topic, MessageId.earliest)))));

    Broker.put(Broker.path(topic) + "/subscription/" + SUB, "{\"ledgerId\": -1, \"entryId\": -1}");
    assertEquals("m0", text(receive(open(consumer(topic)))));
  }

  @Test
  void namespacesAreNotCreatedOnFirstUse() {
    assertThrows(TopicDoesNotExistException.class, producer(topicIn("public/" + unique()))::create);
  }
}
