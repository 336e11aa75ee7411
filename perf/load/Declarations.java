import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.util.Map;

/** The AMQP work that PerfTest has no mode for: declaring and deleting queues. */
final class Declarations {
  /** `queues` is for idle queues, and `seconds` for exclusive ones. */
  record Terms(String url, String topic, int queues, double seconds) {}

  private Declarations() {}

  private static Connection connect(Terms terms) throws Exception {
    ConnectionFactory factory = new ConnectionFactory();
    factory.setUri(terms.url());
    factory.setAutomaticRecoveryEnabled(false);
    return factory.newConnection();
  }

  /** Declares, binds and deletes one exclusive queue after another. */
  static Object exclusive(Terms terms) throws Exception {
    try (Connection connection = connect(terms)) {
      Channel channel = connection.createChannel();
      long began = System.nanoTime();
      int cycles = 0;
      while (System.nanoTime() - began < terms.seconds() * 1e9) {
        String queue = channel.queueDeclare().getQueue();
        channel.queueBind(queue, "amq.direct", queue);
        channel.queueDelete(queue);
        cycles++;
      }
      return Map.of("per_s", cycles * 1e9 / (System.nanoTime() - began));
    }
  }

  /** Declares durable classic queues, and leaves them. */
  static Object idle(Terms terms) throws Exception {
    try (Connection connection = connect(terms)) {
      Channel channel = connection.createChannel();
      for (int number = 0; number < terms.queues(); number++) {
        channel.queueDeclare(terms.topic() + "-" + number, true, false, false, null);
      }
      return Map.of();
    }
  }
}
