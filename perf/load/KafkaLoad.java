import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Kafka, through kafka-clients. Its modes are "group" and "share group". */
class KafkaLoad implements Client, AutoCloseable {
  /** A broker serves one request at a time on each connection. */
  private static final int PRODUCERS = 4;

  private static final int RECORD_OVERHEAD_BYTES = 13;
  private static final Duration POLL = Duration.ofMillis(100);

  final Map<String, Object> common;
  final Admin admin;
  private final short replicas;

  KafkaLoad(String address, int replicas) {
    this.replicas = (short) replicas;
    common = Map.of("bootstrap.servers", address, "reconnect.backoff.max.ms", 50);
    admin = Admin.create(common);
  }

  private static String group(Topic topic, String subscription) {
    return topic.name() + "-" + subscription;
  }

  @Override
  public void create(Topic topic, String mode) throws Exception {
    admin
        .createTopics(List.of(new NewTopic(topic.name(), topic.partitions(), replicas)))
        .all()
        .get();
    // The broker makes its logs after the controller has answered.
    Map<TopicPartition, OffsetSpec> all = new HashMap<>();
    for (int partition = 0; partition < topic.partitions(); partition++) {
      all.put(new TopicPartition(topic.name(), partition), OffsetSpec.latest());
    }
    Load.retry(() -> admin.listOffsets(all).all().get());
    if (mode.equals("share group")) {
      var group =
          new ConfigResource(ConfigResource.Type.GROUP, group(topic, Client.subscription(0)));
      var earliest = new ConfigEntry("share.auto.offset.reset", "earliest");
      var change = List.of(new AlterConfigOp(earliest, AlterConfigOp.OpType.SET));
      admin.incrementalAlterConfigs(Map.of(group, change)).all().get();
    }
  }

  @Override
  public void delete(Topic topic) throws Exception {
    admin.deleteTopics(List.of(topic.name())).all().get();
  }

  @Override
  public void close() {
    admin.close(Duration.ZERO);
  }

  static KafkaProducer<byte[], byte[]> producer(Map<String, Object> config, Topic topic) {
    var producer =
        new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
    producer.partitionsFor(topic.name());
    return producer;
  }

  Map<String, Object> producerConfig(Sending how) {
    Map<String, Object> config = new HashMap<>(common);
    config.put("acks", "all");
    config.put("buffer.memory", 256L << 20);
    // It cannot send messages one by one: a `batch.size` of 0 stalls it. So it only does not wait.
    config.put("linger.ms", how.batch() > 1 && !how.isPaced() ? 5 : 0);
    if (how.batch() > 1) {
      config.put("batch.size", how.batch() * (how.size() + RECORD_OVERHEAD_BYTES) + 64);
    }
    return config;
  }

  @Override
  public Sender sender(Topic topic, Sending how) {
    List<KafkaProducer<byte[], byte[]>> producers = new ArrayList<>();
    for (int i = 0; i < (how.inFlight() == 1 || how.isPaced() ? 1 : PRODUCERS); i++) {
      producers.add(producer(producerConfig(how), topic));
    }
    return new Sender() {
      private long sent;

      @Override
      public void send(int partition, String key, byte[] payload, Consumer<Throwable> done) {
        // Each takes its own partitions if there are enough, and otherwise a batch in turn.
        long turn = topic.partitions() >= producers.size() ? partition : sent++ / how.batch();
        byte[] keyBytes = key == null ? null : key.getBytes(StandardCharsets.UTF_8);
        producers
            .get((int) (turn % producers.size()))
            .send(
                new ProducerRecord<>(topic.name(), partition, keyBytes, payload),
                (where, error) -> done.accept(error));
      }

      @Override
      public void close() {
        producers.forEach(producer -> producer.close(Duration.ZERO));
      }
    };
  }

  @Override
  public Handle consume(Topic topic, Receiving how, Consumer<byte[]> handler) {
    Map<String, Object> config = new HashMap<>(common);
    config.put("group.id", group(topic, how.subscription()));
    config.put("max.poll.records", how.prefetch());
    var bytes = new ByteArrayDeserializer();
    if (how.mode().equals("share group")) {
      config.put("share.acquire.mode", "record_limit");
      var consumer = new KafkaShareConsumer<>(config, bytes, bytes);
      consumer.subscribe(List.of(topic.name()));
      return new Worker(
          () -> consumer.poll(POLL).forEach(one -> handler.accept(one.value())), consumer::close);
    }
    config.put("auto.offset.reset", "earliest");
    config.put("group.protocol", "consumer");
    var consumer = new KafkaConsumer<>(config, bytes, bytes);
    consumer.subscribe(List.of(topic.name()));
    return new Worker(
        () -> consumer.poll(POLL).forEach(one -> handler.accept(one.value())), consumer::close);
  }
}
