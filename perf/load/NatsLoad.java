import io.nats.client.Connection;
import io.nats.client.ConsumeOptions;
import io.nats.client.JetStream;
import io.nats.client.JetStreamOptions;
import io.nats.client.Nats;
import io.nats.client.Options;
import io.nats.client.api.AckPolicy;
import io.nats.client.api.ConsumerConfiguration;
import io.nats.client.api.StorageType;
import io.nats.client.api.StreamConfiguration;
import java.io.IOException;
import java.time.Duration;
import java.util.Arrays;
import java.util.function.Consumer;

/** NATS JetStream, through jnats. A topic is one stream, with a subject for each partition. */
final class NatsLoad implements Client {
  private static final Duration PATIENCE = Duration.ofMinutes(2);

  private final String[] urls;
  private final int replicas;
  private final Connection admin;
  private final JetStreamOptions patient =
      JetStreamOptions.builder().requestTimeout(PATIENCE).build();

  /** `urls` names every server of a cluster, with commas between them. */
  NatsLoad(String urls, int replicas) throws Exception {
    this.urls = urls.split(",");
    this.replicas = replicas;
    admin = connect(this.urls[0]);
  }

  /** Options own the threads of a connection, and closing that ends them. So each has its own. */
  private Connection connect(String url) throws Exception {
    var options = Options.builder().server(url).requestCleanupInterval(PATIENCE);
    return Nats.connect(options.maxMessagesInOutgoingQueue(1 << 20).build());
  }

  /** Any other server would forward each message to the stream's leader, which adds a hop. */
  private Connection connectToLeader(Topic topic) throws Exception {
    if (replicas == 1) {
      return connect(urls[0]);
    }
    var cluster = admin.jetStreamManagement(patient).getStreamInfo(topic.name()).getClusterInfo();
    for (String url : urls) {
      Connection connection = connect(url);
      if (connection.getServerInfo().getServerName().equals(cluster.getLeader())) {
        return connection;
      }
      connection.close();
    }
    throw new IOException("the stream " + topic.name() + " has no leader");
  }

  @Override
  public void create(Topic topic, String mode) throws Exception {
    var stream = StreamConfiguration.builder().name(topic.name()).subjects(topic.name() + ".*");
    stream.storageType(StorageType.File).replicas(replicas);
    admin.jetStreamManagement(patient).addStream(stream.build());
    for (int i = 0; i < topic.subscriptions(); i++) {
      var consumer =
          ConsumerConfiguration.builder()
              .durable(Client.subscription(i))
              .ackPolicy(AckPolicy.All)
              .maxAckPending(-1);
      admin.jetStreamManagement(patient).addOrUpdateConsumer(topic.name(), consumer.build());
    }
  }

  @Override
  public void delete(Topic topic) throws Exception {
    admin.jetStreamManagement(patient).deleteStream(topic.name());
  }

  @Override
  public Sender sender(Topic topic, Sending how) throws Exception {
    Connection connection = connectToLeader(topic);
    JetStream stream = connection.jetStream(patient);
    String[] subjects = new String[topic.partitions()];
    Arrays.setAll(subjects, partition -> topic.name() + "." + partition);
    return new Sender() {
      @Override
      public void send(int partition, String key, byte[] payload, Consumer<Throwable> done) {
        stream
            .publishAsync(subjects[partition], payload)
            .whenComplete((ack, error) -> done.accept(error));
      }

      @Override
      public void close() throws InterruptedException {
        connection.close();
      }
    };
  }

  @Override
  public Handle consume(Topic topic, Receiving how, Consumer<byte[]> handler) throws Exception {
    Connection connection = connectToLeader(topic);
    var context = connection.getStreamContext(topic.name()).getConsumerContext(how.subscription());
    int ackEvery = Math.max(1, how.prefetch() / 10);
    long[] count = {0};
    context.consume(
        ConsumeOptions.builder().batchSize(how.prefetch()).build(),
        message -> {
          handler.accept(message.getData());
          if (++count[0] % ackEvery == 0) {
            message.ack();
          }
        });
    return connection::close;
  }
}
