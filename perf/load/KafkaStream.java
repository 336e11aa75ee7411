import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * A workload from one idempotent Kafka producer, which may commit a transaction at an interval.
 * Nothing else differs between the runs with transactions and the runs without.
 */
final class KafkaStream extends KafkaLoad {
  /** With a `commitEveryMs` of 0, the producer uses no transactions. */
  record Terms(String url, int commitEveryMs) {}

  private final long intervalNs;
  private long commits;
  private long firstCommitNs;
  private long lastCommitNs;

  private KafkaStream(Terms terms) {
    super(terms.url(), 1);
    intervalNs = terms.commitEveryMs() * 1_000_000L;
  }

  /** Adds the mean time between commits to the figures of a {@link Run}. */
  static Map<String, Object> measure(Terms terms, Run.Work work) throws Exception {
    try (var stream = new KafkaStream(terms)) {
      Map<String, Object> figures = new HashMap<>(new Run(stream, work).measure());
      if (stream.commits > 1) {
        double spanMs = (stream.lastCommitNs - stream.firstCommitNs) / 1e6;
        figures.put("commit_interval_ms", spanMs / (stream.commits - 1));
      }
      return figures;
    }
  }

  @Override
  public Sender sender(Topic topic, Sending how) {
    Map<String, Object> config = producerConfig(how);
    config.put("enable.idempotence", true);
    if (intervalNs > 0) {
      config.put("transactional.id", topic.name());
    }
    return new StreamSender(producer(config, topic), topic);
  }

  private final class StreamSender implements Sender {
    private final KafkaProducer<byte[], byte[]> producer;
    private final Topic topic;
    private long dueNs;

    StreamSender(KafkaProducer<byte[], byte[]> producer, Topic topic) {
      this.producer = producer;
      this.topic = topic;
      if (intervalNs > 0) {
        producer.initTransactions();
        producer.beginTransaction();
      }
      dueNs = System.nanoTime() + intervalNs;
    }

    @Override
    public void send(int partition, String key, byte[] payload, Consumer<Throwable> done) {
      // The clock is read first, so that a producer without transactions pays for reading it too.
      if (System.nanoTime() >= dueNs && intervalNs > 0) {
        commit();
      }
      producer.send(
          new ProducerRecord<>(topic.name(), partition, null, payload),
          (where, error) -> done.accept(error));
    }

    /** Commits are due on a fixed schedule, which skips the times that a slow commit has missed. */
    private void commit() {
      lastCommitNs = System.nanoTime();
      if (commits++ == 0) {
        firstCommitNs = lastCommitNs;
      }
      producer.commitTransaction();
      producer.beginTransaction();
      dueNs += ((System.nanoTime() - dueNs) / intervalNs + 1) * intervalNs;
    }

    @Override
    public void close() {
      try {
        if (intervalNs > 0) {
          producer.commitTransaction();
        } else {
          producer.flush();
        }
      } finally {
        producer.close(Duration.ZERO);
      }
    }
  }
}
