import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.apache.pulsar.client.api.BatcherBuilder;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.SizeUnit;
import org.apache.pulsar.client.api.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.SubscriptionType;

/** Pulsar and Geminga alike, through Pulsar's client. Its modes are its subscription types. */
final class PulsarLoad implements Client {
  /** From this rate on, a millisecond of lingering costs less than a frame for each message. */
  private static final int BATCHED_RATE = 10_000;

  private static final int OPENED_AT_ONCE = 50;

  private final PulsarClient client;
  private final HttpClient http =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
  private final String adminUrl;

  PulsarLoad(String url, String adminUrl) throws IOException {
    this.adminUrl = adminUrl;
    client =
        PulsarClient.builder()
            .serviceUrl(url)
            .memoryLimit(0, SizeUnit.BYTES)
            .operationTimeout(120, TimeUnit.SECONDS)
            .build();
  }

  private void call(String method, Topic topic, String rest, String body) throws Exception {
    URI uri = URI.create(adminUrl + "/admin/v2/persistent/public/default/" + topic.name() + rest);
    var request =
        HttpRequest.newBuilder(uri)
            .header("Content-Type", "application/json")
            .method(method, HttpRequest.BodyPublishers.ofString(body));
    var response = http.send(request.build(), HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() >= 300) {
      throw new IOException(
          method + " " + uri + ": " + response.statusCode() + " " + response.body());
    }
  }

  @Override
  public void create(Topic topic, String mode) throws Exception {
    call("PUT", topic, "/partitions", String.valueOf(topic.partitions()));
    for (int i = 0; i < topic.subscriptions(); i++) {
      call("PUT", topic, "/subscription/" + Client.subscription(i), "");
    }
  }

  @Override
  public void delete(Topic topic) throws Exception {
    call("DELETE", topic, "/partitions?force=true", "");
  }

  @Override
  public Sender sender(Topic topic, Sending how) {
    var builder =
        client
            .newProducer()
            .sendTimeout(0, TimeUnit.SECONDS)
            .enableBatching(how.isPaced() ? how.rate() >= BATCHED_RATE : how.batch() > 1)
            .batcherBuilder(BatcherBuilder.DEFAULT)
            .batchingMaxBytes(1 << 20)
            .batchingMaxMessages(how.isPaced() ? 128 : how.batch())
            .batchingMaxPublishDelay(how.isPaced() ? 1 : 5, TimeUnit.MILLISECONDS);
    List<CompletableFuture<Producer<byte[]>>> opening = new ArrayList<>();
    for (int i = 0; i < topic.partitions(); i++) {
      opening.add(builder.clone().topic(topic.name() + "-partition-" + i).createAsync());
      if (i >= OPENED_AT_ONCE) {
        opening.get(i - OPENED_AT_ONCE).join();
      }
    }
    List<Producer<byte[]>> producers = opening.stream().map(CompletableFuture::join).toList();
    return new Sender() {
      @Override
      public void send(int partition, String key, byte[] payload, Consumer<Throwable> done) {
        var message = producers.get(partition).newMessage().value(payload);
        (key == null ? message : message.key(key))
            .sendAsync()
            .whenComplete((id, error) -> done.accept(error));
      }

      @Override
      public void close() {
        producers.stream().map(Producer::closeAsync).toList().forEach(CompletableFuture::join);
      }
    };
  }

  @Override
  public Handle consume(Topic topic, Receiving how, Consumer<byte[]> handler) throws IOException {
    var type =
        how.mode().isEmpty() ? SubscriptionType.Exclusive : SubscriptionType.valueOf(how.mode());
    var consumer =
        client
            .newConsumer()
            .topic(topic.name())
            .subscriptionName(how.subscription())
            .subscriptionType(type)
            .subscriptionInitialPosition(SubscriptionInitialPosition.Earliest)
            .receiverQueueSize(how.prefetch())
            .subscribe();
    boolean isOrdered = type == SubscriptionType.Exclusive || type == SubscriptionType.Failover;
    Worker.Step step =
        () -> {
          Message<byte[]> message = consumer.receive(100, TimeUnit.MILLISECONDS);
          if (message != null) {
            handler.accept(message.getData());
            if (isOrdered) {
              consumer.acknowledgeCumulativeAsync(message);
            } else {
              consumer.acknowledgeAsync(message);
            }
          }
        };
    return new Worker(step, consumer::close);
  }
}
