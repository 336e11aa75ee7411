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
import java.time.Duration;
import java.util.Arrays;
import java.util.function.Consumer;

/** NATS JetStream, through jnats. A topic is one stream, with a subject for each partition. */
final class NatsLoad implements Client {
  private static final Duration PATIENCE = Duration.ofMinutes(2);

  private final String url;
  private final Connection admin;
  private final JetStreamOptions patient =
      JetStreamOptions.builder().requestTimeout(PATIENCE).build();

  NatsLoad(String url) throws Exception {
    this.url = url;
    admin = connect();
  }

  /** Options own the threads of a connection, and closing that ends them. So each has its own. */
  private Connection connect() throws Exception {
    var options = Options.builder().server(url).requestCleanupInterval(PATIENCE);
    return Nats.connect(options.maxMessagesInOutgoingQueue(1 << 20).build());
  }

  @Override
  public void create(Topic topic, String mode) throws Exception {
    var stream = StreamConfiguration.builder().name(topic.name()).subjects(topic.name() + ".*");
    admin.jetStreamManagement(patient).addStream(stream.storageType(StorageType.File).build());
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
    Connection connection = connect();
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
    Connection connection = connect();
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
