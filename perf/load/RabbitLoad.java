import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConfirmCallback;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.MessageProperties;
import java.io.IOException;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.Executors;
import java.util.function.Consumer;
import java.util.function.Function;

/**
 * RabbitMQ, through amqp-client. A topic is a direct exchange, with a queue for each partition of
 * each subscription. Its modes are "competing", "single active" and "stream".
 */
final class RabbitLoad implements Client {
  private final ConnectionFactory factory = new ConnectionFactory();
  private final Channel admin;

  RabbitLoad(String url) throws Exception {
    factory.setUri(url);
    factory.setAutomaticRecoveryEnabled(false);
    admin = factory.newConnection().createChannel();
  }

  private static String queue(Topic topic, String subscription, int partition) {
    return topic.name() + "-" + subscription + "-" + partition;
  }

  private void declare(Topic topic, String subscription, String mode) throws IOException {
    Map<String, Object> arguments = new HashMap<>();
    arguments.put("x-queue-type", mode.equals("stream") ? "stream" : "quorum");
    if (mode.equals("single active")) {
      arguments.put("x-single-active-consumer", true);
    }
    for (int partition = 0; partition < topic.partitions(); partition++) {
      String queue = queue(topic, subscription, partition);
      admin.queueDeclare(queue, true, false, false, arguments);
      admin.queueBind(queue, topic.name(), String.valueOf(partition));
    }
  }

  @Override
  public void create(Topic topic, String mode) throws IOException {
    admin.exchangeDeclare(topic.name(), "direct", true);
    // A message that reaches no queue is not stored.
    for (int i = 0; i < Math.max(1, topic.subscriptions()); i++) {
      declare(topic, Client.subscription(i), mode);
    }
  }

  @Override
  public void delete(Topic topic) throws IOException {
    admin.exchangeDelete(topic.name());
    for (int i = 0; i < Math.max(1, topic.subscriptions()); i++) {
      for (int partition = 0; partition < topic.partitions(); partition++) {
        admin.queueDelete(queue(topic, Client.subscription(i), partition));
      }
    }
  }

  @Override
  public Sender sender(Topic topic, Sending how) throws Exception {
    Connection connection = factory.newConnection();
    Channel channel = connection.createChannel();
    channel.confirmSelect();
    var pending = new ConcurrentSkipListMap<Long, Consumer<Throwable>>();
    Function<Throwable, ConfirmCallback> settle =
        error ->
            (tag, multiple) -> {
              var settled = pending.subMap(multiple ? 0 : tag, true, tag, true);
              settled.values().forEach(done -> done.accept(error));
              settled.clear();
            };
    channel.addConfirmListener(settle.apply(null), settle.apply(new IOException("a nack")));
    AMQP.BasicProperties persistent = MessageProperties.MINIMAL_PERSISTENT_BASIC;
    return new Sender() {
      @Override
      public void send(int partition, String key, byte[] payload, Consumer<Throwable> done)
          throws IOException {
        pending.put(channel.getNextPublishSeqNo(), done);
        channel.basicPublish(topic.name(), String.valueOf(partition), persistent, payload);
      }

      @Override
      public void close() {
        connection.abort(5000);
      }
    };
  }

  @Override
  public Handle consume(Topic topic, Receiving how, Consumer<byte[]> handler) throws Exception {
    boolean isStream = how.mode().equals("stream");
    // A queue has no subscriptions: a reader that comes later gets what is still in it.
    boolean isKnown = Integer.parseInt(how.subscription().substring(1)) < topic.subscriptions();
    String subscription = isKnown ? how.subscription() : Client.subscription(0);
    var thread = Executors.newSingleThreadExecutor();
    Connection connection = factory.newConnection(thread);
    Channel channel = connection.createChannel();
    channel.basicQos(how.prefetch());
    int ackEvery = how.mode().isEmpty() ? Math.max(1, how.prefetch() / 10) : 1;
    for (int partition = 0; partition < topic.partitions(); partition++) {
      channel.basicConsume(
          queue(topic, subscription, partition),
          false,
          isStream ? Map.of("x-stream-offset", "first") : Map.of(),
          (tag, delivery) -> {
            long number = delivery.getEnvelope().getDeliveryTag();
            if (channel.isOpen()) {
              handler.accept(delivery.getBody());
              if (number % ackEvery == 0 && channel.isOpen()) {
                channel.basicAck(number, true);
              }
            }
          },
          tag -> {});
    }
    return () -> {
      connection.abort(5000);
      thread.shutdownNow();
    };
  }
}
