package geminga;

import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.BeforeEach;
import org.springframework.amqp.core.MessageListener;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.AbstractMessageListenerContainer;

/** Gives each test Spring's connection factory, admin and template. */
abstract class SpringSuite extends Suite {
  final BlockingQueue<String> received = new LinkedBlockingQueue<>();
  CachingConnectionFactory connections;
  RabbitAdmin admin;
  RabbitTemplate template;

  @BeforeEach
  void connect() throws Exception {
    var factory = factory();
    // Spring recovers by itself.
    factory.setAutomaticRecoveryEnabled(false);
    connections = new CachingConnectionFactory(factory);
    afterTest(connections::destroy);
    admin = new RabbitAdmin(connections);
    template = new RabbitTemplate(connections);
    template.setReplyTimeout(DEADLINE_MS);
  }

  String declare(QueueBuilder queue) {
    String name = admin.declareQueue(queue.build());
    afterTest(() -> admin.deleteQueue(name));
    return name;
  }

  String declare() {
    return declare(QueueBuilder.durable(unique()));
  }

  void listen(AbstractMessageListenerContainer container, String queue, MessageListener listener) {
    container.setQueueNames(queue);
    container.setMessageListener(listener);
    container.setRecoveryInterval(RETRY_MS);
    container.afterPropertiesSet();
    container.start();
    afterTest(container::destroy);
  }
}
