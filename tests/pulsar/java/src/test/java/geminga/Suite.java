package geminga;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.pulsar.client.api.ClientBuilder;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.ConsumerBuilder;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.MessageIdAdv;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.ProducerBuilder;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException;
import org.apache.pulsar.client.api.Reader;
import org.apache.pulsar.client.api.ReaderBuilder;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.SubscriptionType;
import org.junit.jupiter.api.AfterEach;

/**
 * What every test shares: fresh names, builders whose defaults make runs repeatable, and waits with
 * deadlines. Whatever a test opens through this class is closed after it.
 */
public abstract class Suite {
  /** The subscription that {@link #consumer} uses unless told otherwise. */
  protected static final String SUB = "sub";

  /** How long to wait for what must happen. Only a failing test waits that long. */
  protected static final int DEADLINE_S = 30;

  /** How long to watch for what must not happen. */
  private static final int QUIET_MS = 300;

  /** Classes run side by side, and a socket that one loses must not disturb another. */
  private static final Map<Class<?>, PulsarClient> CLIENTS = new ConcurrentHashMap<>();

  protected final PulsarClient client;
  private final Deque<AutoCloseable> opened = new ArrayDeque<>();

  protected Suite() {
    this(false);
  }

  protected Suite(boolean usesTransactions) {
    client = CLIENTS.computeIfAbsent(getClass(), key -> newClient(usesTransactions));
  }

  @AfterEach
  protected void closeWhatWasOpened() throws Exception {
    while (!opened.isEmpty()) {
      opened.pop().close();
    }
  }

  private static PulsarClient newClient(boolean usesTransactions) {
    try {
      return clientBuilder().enableTransaction(usesTransactions).build();
    } catch (PulsarClientException e) {
      throw new IllegalStateException(e);
    }
  }

  protected static ClientBuilder clientBuilder() {
    return PulsarClient.builder()
        .serviceUrl(Broker.URL)
        .startingBackoffInterval(50, MILLISECONDS)
        .maxBackoffInterval(1, SECONDS);
  }

  protected static String unique() {
    return "java-" + UUID.randomUUID().toString().substring(0, 13);
  }

  protected static String topic() {
    return topicIn("public/default");
  }

  protected static String topicIn(String namespace) {
    return "persistent://" + namespace + "/" + unique();
  }

  protected static String partitionedTopic(int partitions) throws Exception {
    String topic = topic();
    Broker.put(Broker.path(topic) + "/partitions", Integer.toString(partitions));
    return topic;
  }

  protected static String partition(String topic, int index) {
    return topic + "-partition-" + index;
  }

  protected static String namespace() throws Exception {
    String namespace = "public/" + unique();
    Broker.put(
        "namespaces/" + namespace,
        "{\"replication_clusters\": [\"standalone\"], \"bundles\": {\"numBundles\": 1}}");
    return namespace;
  }

  /** A new namespace with one policy set. */
  protected static String namespaceWith(String policy, String json) throws Exception {
    String namespace = namespace();
    Broker.post("namespaces/" + namespace + "/" + policy, json);
    return namespace;
  }

  /** Makes the broker close the topic's producers and consumers, which then reconnect. */
  protected static void unload(String topic) throws Exception {
    Broker.put(Broker.path(topic) + "/unload", "");
  }

  protected static JsonNode subscriptionStats(String topic) throws Exception {
    return Broker.get(Broker.path(topic) + "/stats").path("subscriptions").path(SUB);
  }

  /** A consumer grants its permits after subscribing has returned. */
  protected static void awaitPermits(String topic) throws Exception {
    awaitEquals(
        true, () -> subscriptionStats(topic).at("/consumers/0/availablePermits").asInt() > 0);
  }

  protected static long backlog(String topic) throws Exception {
    return subscriptionStats(topic).required("msgBacklog").asLong();
  }

  /** Sends each message as an entry of its own. */
  protected ProducerBuilder<byte[]> producer(String topic) {
    return client.newProducer().topic(topic).enableBatching(false);
  }

  /** Ends a batch only when flushed, so that a test decides what shares an entry. */
  protected ProducerBuilder<byte[]> batchingProducer(String topic) {
    return client.newProducer().topic(topic).batchingMaxPublishDelay(1, TimeUnit.HOURS);
  }

  /** Starts at the earliest message. When one of its acks returns, the broker has it. */
  protected ConsumerBuilder<byte[]> consumer(String topic) {
    return consumer(topic, Schema.BYTES);
  }

  protected ConsumerBuilder<byte[]> consumer(String topic, SubscriptionType type) {
    return consumer(topic).subscriptionType(type);
  }

  protected <T> ConsumerBuilder<T> consumer(String topic, Schema<T> schema) {
    return client
        .newConsumer(schema)
        .topic(topic)
        .subscriptionName(SUB)
        .subscriptionInitialPosition(SubscriptionInitialPosition.Earliest)
        .acknowledgmentGroupTime(0, SECONDS)
        .isAckReceiptEnabled(true)
        .negativeAckRedeliveryDelay(50, MILLISECONDS);
  }

  protected ReaderBuilder<byte[]> reader(String topic, MessageId start) {
    return client.newReader().topic(topic).startMessageId(start);
  }

  protected <T extends AutoCloseable> T closeLater(T resource) {
    opened.push(resource);
    return resource;
  }

  protected <T> Producer<T> open(ProducerBuilder<T> builder) throws PulsarClientException {
    return closeLater(builder.create());
  }

  protected <T> Consumer<T> open(ConsumerBuilder<T> builder) throws PulsarClientException {
    return closeLater(builder.subscribe());
  }

  protected <T> Reader<T> open(ReaderBuilder<T> builder) throws PulsarClientException {
    return closeLater(builder.create());
  }

  /** The texts "m{from}" up to, but without, "m{to}". */
  protected static List<String> numbered(int from, int to) {
    return IntStream.range(from, to).mapToObj(i -> "m" + i).toList();
  }

  protected static byte[] bytes(String text) {
    return text.getBytes(UTF_8);
  }

  protected static String text(Message<?> message) {
    return new String(message.getData(), UTF_8);
  }

  protected static List<String> texts(List<? extends Message<?>> messages) {
    return messages.stream().map(Suite::text).toList();
  }

  protected static List<String> sorted(Collection<String> texts) {
    return texts.stream().sorted().toList();
  }

  protected static MessageIdAdv parts(MessageId id) {
    return (MessageIdAdv) id;
  }

  /** Sends and flushes, so that a batching producer makes one batch of the texts. */
  protected static List<MessageId> send(Producer<byte[]> producer, List<String> texts)
      throws Exception {
    var receipts = texts.stream().map(text -> producer.sendAsync(bytes(text))).toList();
    producer.flush();
    return receipts.stream().map(CompletableFuture::join).toList();
  }

  /** Writes m0, m1 and so on, an entry for each. */
  protected List<MessageId> fill(String topic, int count) throws Exception {
    try (var producer = producer(topic).create()) {
      return send(producer, numbered(0, count));
    }
  }

  /** Writes m0, m1 and so on, in batches of the given sizes. */
  protected List<MessageId> fillBatches(String topic, int... sizes) throws Exception {
    var ids = new ArrayList<MessageId>();
    try (var producer = batchingProducer(topic).create()) {
      for (int size : sizes) {
        ids.addAll(send(producer, numbered(ids.size(), ids.size() + size)));
      }
    }
    return ids;
  }

  /** A time after every earlier publish time and before every later one. */
  protected static long timeBetweenMessages() throws InterruptedException {
    Thread.sleep(5);
    long now = System.currentTimeMillis();
    Thread.sleep(5);
    return now;
  }

  protected static <T> Message<T> receive(Consumer<T> consumer) throws Exception {
    Message<T> message = consumer.receive(DEADLINE_S, SECONDS);
    assertNotNull(message, "no message came");
    return message;
  }

  protected static <T> List<Message<T>> receive(Consumer<T> consumer, int count) throws Exception {
    var messages = new ArrayList<Message<T>>();
    while (messages.size() < count) {
      Message<T> message = consumer.receive(DEADLINE_S, SECONDS);
      assertNotNull(message, "only " + messages.size() + " of " + count + " messages came");
      messages.add(message);
    }
    return messages;
  }

  /** Receives a total from several consumers, and returns what each one got. */
  protected static List<List<Message<byte[]>>> receiveAcross(
      List<Consumer<byte[]>> consumers, int total) throws Exception {
    var shares = new ArrayList<List<Message<byte[]>>>();
    consumers.forEach(consumer -> shares.add(new ArrayList<>()));
    awaitEquals(
        total,
        () -> {
          for (int i = 0; i < consumers.size(); i++) {
            Message<byte[]> message;
            while ((message = consumers.get(i).receive(1, MILLISECONDS)) != null) {
              shares.get(i).add(message);
            }
          }
          return shares.stream().mapToInt(List::size).sum();
        });
    return shares;
  }

  protected static <T> Message<T> read(Reader<T> reader) throws Exception {
    Message<T> message = reader.readNext(DEADLINE_S, SECONDS);
    assertNotNull(message, "no message came");
    return message;
  }

  /** The loop that applications write, which hangs or ends early on a wrong last id. */
  protected static List<String> readAvailable(Reader<byte[]> reader) throws Exception {
    var texts = new ArrayList<String>();
    while (reader.hasMessageAvailable()) {
      texts.add(text(read(reader)));
    }
    return texts;
  }

  protected static void assertQuiet(Consumer<?> consumer) throws Exception {
    Message<?> message = consumer.receive(QUIET_MS, MILLISECONDS);
    assertNull(message, () -> "got " + text(message) + " as " + message.getMessageId());
  }

  /** Asserts that these texts come, in this order, and then no other. */
  protected static <T> List<Message<T>> assertReceivesOnly(
      List<String> expected, Consumer<T> consumer) throws Exception {
    List<Message<T>> messages = receive(consumer, expected.size());
    assertEquals(expected, texts(messages));
    assertQuiet(consumer);
    return messages;
  }

  protected static <T> T await(CompletableFuture<T> future) throws Exception {
    return future.get(DEADLINE_S, SECONDS);
  }

  protected static <T> void awaitEquals(T expected, Callable<T> actual) throws Exception {
    long deadline = System.nanoTime() + SECONDS.toNanos(DEADLINE_S);
    T last;
    while (!Objects.equals(expected, last = actual.call()) && System.nanoTime() < deadline) {
      Thread.sleep(20);
    }
    assertEquals(expected, last);
  }
}
