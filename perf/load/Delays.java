import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.SizeUnit;
import org.apache.pulsar.client.api.SubscriptionType;

/** Times a message through Pulsar's client, before many delayed ones are stored and behind them. */
public final class Delays {
  private Delays() {}

  /** URL COUNT. */
  public static void main(String[] arguments) throws Exception {
    try (PulsarClient client =
        PulsarClient.builder().serviceUrl(arguments[0]).memoryLimit(0, SizeUnit.BYTES).build()) {
      delays(client, "delays", Integer.parseInt(arguments[1]));
    }
  }

  private static void fail(Throwable error) {
    error.printStackTrace();
    System.exit(1);
  }

  /** Prints the median microseconds from send to receive, before the delays and behind them. */
  private static void delays(PulsarClient client, String topic, int count) throws Exception {
    Consumer<byte[]> consumer =
        client
            .newConsumer()
            .topic(topic)
            .subscriptionName("load")
            .subscriptionType(SubscriptionType.Shared)
            .subscribe();
    Producer<byte[]> producer = client.newProducer().topic(topic).enableBatching(false).create();
    medianUs(producer, consumer, 30_000);
    System.out.println(medianUs(producer, consumer, 5000));
    Semaphore room = new Semaphore(1000);
    Random random = new Random();
    for (int i = 0; i < count; i++) {
      room.acquire();
      producer
          .newMessage()
          .value(new byte[100])
          .deliverAfter(3600 + random.nextInt(86_400), TimeUnit.SECONDS)
          .sendAsync()
          .whenComplete(
              (id, error) -> {
                if (error != null) {
                  fail(error);
                }
                room.release();
              });
    }
    room.acquire(1000);
    medianUs(producer, consumer, 5000);
    System.out.println(medianUs(producer, consumer, 5000));
  }

  private static long medianUs(Producer<byte[]> producer, Consumer<byte[]> consumer, int count)
      throws Exception {
    long[] times = new long[count];
    for (int i = 0; i < count; i++) {
      long start = System.nanoTime();
      producer.sendAsync(new byte[1]);
      Message<byte[]> message = consumer.receive(30, TimeUnit.SECONDS);
      times[i] = (System.nanoTime() - start) / 1000;
      if (message == null || message.getData().length != 1) {
        throw new IllegalStateException("a message was lost, or a delayed one came early");
      }
      consumer.acknowledge(message);
    }
    Arrays.sort(times);
    return times[count / 2];
  }
}
