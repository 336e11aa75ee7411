import java.io.IOException;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.HdrHistogram.Histogram;
import org.HdrHistogram.Recorder;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Kafka producers with default settings, each of which commits small transactions one after the
 * other. A read_committed consumer then has to find exactly the committed records, in order.
 */
final class Commits {
  /**
   * A transaction sends one record of `size` bytes to each of `records` partitions. With
   * `checksFlush`, the broker is a Kafka that has to sync every message.
   */
  record Terms(
      String url,
      String topic,
      int partitions,
      int producers,
      int records,
      int size,
      boolean checksFlush,
      double warmUpS,
      double seconds) {}

  private static final String STATE_TOPIC = "__transaction_state";

  /** The records of an aborted transaction have this in place of a serial number. */
  private static final long ABORTED = -1;

  private static final long READ_TIMEOUT_NS = 30_000_000_000L;
  private static final Duration POLL = Duration.ofMillis(20);

  private final Terms terms;
  private final Client.Topic topic;
  private final List<Committer> committers = new ArrayList<>();
  private final Recorder commitNs = new Recorder(3);

  Commits(Terms terms) {
    this.terms = terms;
    topic = new Client.Topic(terms.topic(), terms.partitions(), 0);
  }

  Map<String, Object> measure() throws Exception {
    try (var kafka = new KafkaLoad(terms.url(), 1)) {
      kafka.create(topic, "");
      Map<String, Object> figures;
      try {
        for (int index = 0; index < terms.producers(); index++) {
          committers.add(new Committer(kafka, index));
        }
        figures = window();
      } finally {
        committers.forEach(one -> one.producer.close(Duration.ZERO));
      }
      Load.check();
      if (terms.checksFlush()) {
        checkFlush(kafka, topic.name());
        checkFlush(kafka, STATE_TOPIC);
      }
      figures.put("checked_records", readBack(kafka));
      kafka.delete(topic);
      return figures;
    }
  }

  private Map<String, Object> window() throws Exception {
    List<Worker> workers = new ArrayList<>();
    try {
      committers.forEach(one -> workers.add(new Worker(one::commit, one::finish)));
      Thread.sleep((long) (terms.warmUpS() * 1000));
      commitNs.reset();
      double began = Load.unixSeconds();
      Thread.sleep((long) (terms.seconds() * 1000));
      Histogram histogram = commitNs.getIntervalHistogram();
      double seconds = Load.unixSeconds() - began;
      return new HashMap<>(
          Map.of(
              "began_unix_s", began,
              "duration_s", seconds,
              "commits", histogram.getTotalCount(),
              "commit_histogram_ns", Run.counts(histogram)));
    } finally {
      workers.forEach(Worker::stop);
      for (Worker worker : workers) {
        worker.close();
      }
    }
  }

  /** Asks for the setting in force, since Kafka gives its internal topics settings of their own. */
  private static void checkFlush(KafkaLoad kafka, String name) throws Exception {
    var resource = new ConfigResource(ConfigResource.Type.TOPIC, name);
    var config = kafka.admin.describeConfigs(List.of(resource)).all().get().get(resource);
    String value = config.get("flush.messages").value();
    if (!value.equals("1")) {
      throw new IOException(name + " is not synced: its flush.messages is " + value);
    }
  }

  /** Reads up to each partition's high watermark, and returns the number of records. */
  private long readBack(KafkaLoad kafka) throws Exception {
    Map<TopicPartition, OffsetSpec> all = new HashMap<>();
    IntStream.range(0, topic.partitions())
        .forEach(index -> all.put(new TopicPartition(topic.name(), index), OffsetSpec.latest()));
    var ends = kafka.admin.listOffsets(all).all().get();
    Map<String, Object> config = new HashMap<>(kafka.common);
    config.put("isolation.level", "read_committed");
    // Closing the consumer waits for its last fetch.
    config.put("fetch.max.wait.ms", (int) POLL.toMillis());
    var bytes = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(config, bytes, bytes)) {
      consumer.assign(all.keySet());
      consumer.seekToBeginning(all.keySet());
      long start = System.nanoTime();
      while (all.keySet().stream().anyMatch(at -> consumer.position(at) < ends.get(at).offset())) {
        if (System.nanoTime() - start > READ_TIMEOUT_NS) {
          throw new IOException("a read_committed consumer did not reach the end of the topic");
        }
        for (var record : consumer.poll(POLL)) {
          committers.get(ByteBuffer.wrap(record.value()).getInt()).checkNext(record);
        }
      }
    }
    long total = 0;
    for (Committer committer : committers) {
      total += committer.checkComplete();
    }
    return total;
  }

  /** One transactional producer, and what the consumer has read of its records. */
  private final class Committer {
    private final KafkaProducer<byte[], byte[]> producer;
    private final int index;
    private final List<Integer> partitions;
    private final long[] readByPartition = new long[topic.partitions()];
    private long committed;

    Committer(KafkaLoad kafka, int index) {
      this.index = index;
      partitions =
          IntStream.range(index * terms.records(), (index + 1) * terms.records())
              .mapToObj(number -> number % topic.partitions())
              .toList();
      Map<String, Object> config = new HashMap<>(kafka.common);
      config.put("transactional.id", topic.name() + "-" + index);
      producer = KafkaLoad.producer(config, topic);
      producer.initTransactions();
    }

    private void send(long serial) {
      producer.beginTransaction();
      for (int partition : partitions) {
        byte[] value = ByteBuffer.allocate(terms.size()).putInt(index).putLong(serial).array();
        producer.send(new ProducerRecord<>(topic.name(), partition, null, value));
      }
      // Without this, the producer's network thread can send the commit before the records, if it
      // is preempted between looking for unsent records and taking the next request.
      producer.flush();
    }

    /** The time covers the whole transaction. */
    void commit() {
      long start = System.nanoTime();
      send(committed);
      producer.commitTransaction();
      commitNs.recordValue(System.nanoTime() - start);
      committed++;
    }

    /** Stores an aborted transaction between committed ones, which the consumer has to skip. */
    void finish() {
      send(ABORTED);
      producer.abortTransaction();
      commit();
    }

    void checkNext(ConsumerRecord<byte[], byte[]> record) throws IOException {
      long serial = ByteBuffer.wrap(record.value()).getLong(Integer.BYTES);
      long expected = readByPartition[record.partition()]++;
      if (serial != expected) {
        String found = serial == ABORTED ? "an aborted record" : "transaction " + serial;
        throw new IOException(
            "read %s of producer %d on partition %d, where transaction %d was due"
                .formatted(found, index, record.partition(), expected));
      }
    }

    /** Returns the number of records that this producer has committed. */
    long checkComplete() throws IOException {
      for (int partition = 0; partition < readByPartition.length; partition++) {
        long expected = partitions.contains(partition) ? committed : 0;
        if (readByPartition[partition] != expected) {
          throw new IOException(
              "read %d records of producer %d on partition %d, but %d were committed"
                  .formatted(readByPartition[partition], index, partition, expected));
        }
      }
      return committed * partitions.size();
    }
  }
}
