package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;

import com.rabbitmq.client.Recoverable;
import com.rabbitmq.client.RecoveryListener;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;

/** Both clients recover from kill -9. They share one restart, since RabbitMQ is slow to start. */
class RestartTest extends SpringSuite {
  @Test
  @Timeout(300)
  void consumersAndTheirTopologyComeBack() throws Exception {
    String durable = declare();
    listen(
        new SimpleMessageListenerContainer(connections),
        durable,
        message -> received.add(text(message.getBody())));

    var connection = factory().newConnection();
    afterTest(connection);
    var channel = connection.createChannel();
    var recovered = new LinkedBlockingQueue<String>();
    String exchange = unique();
    channel.exchangeDeclare(exchange, "fanout", false, true, null);
    // The client declares this queue again under a new name, and moves its binding and consumer.
    String named = channel.queueDeclare().getQueue();
    channel.queueBind(named, exchange, "");
    channel.basicConsume(named, true, (tag, one) -> recovered.add(text(one.getBody())), tag -> {});
    var recoveries = new LinkedBlockingQueue<Object>();
    ((Recoverable) connection)
        .addRecoveryListener(
            new RecoveryListener() {
              @Override
              public void handleRecovery(Recoverable done) {
                recoveries.add(done);
              }

              @Override
              public void handleRecoveryStarted(Recoverable started) {}
            });

    restartBroker();
    next(recoveries);
    channel.basicPublish(exchange, "", null, bytes("to the client"));
    assertEquals("to the client", next(recovered));
    template.convertAndSend(durable, "to Spring");
    assertEquals("to Spring", next(received));
  }
}
