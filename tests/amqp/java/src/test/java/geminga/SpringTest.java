package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.HashSet;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.springframework.amqp.AmqpException;
import org.springframework.amqp.AmqpRejectAndDontRequeueException;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.core.TopicExchange;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory.ConfirmType;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.connection.RabbitUtils;
import org.springframework.amqp.rabbit.listener.DirectMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;

/** Spring AMQP's admin, template and listener containers. */
class SpringTest extends SpringSuite {
  @Test
  void theAdminDeclaresBindsPurgesAndDeletes() throws Exception {
    var exchange = new TopicExchange(unique());
    String queue = declare();
    admin.declareExchange(exchange);
    admin.declareBinding(BindingBuilder.bind(new Queue(queue)).to(exchange).with("orders.#"));
    template.convertAndSend(exchange.getName(), "other", "unrouted");
    template.convertAndSend(exchange.getName(), "orders.new", "routed");
    eventually(1L, () -> admin.getQueueInfo(queue).getMessageCount());
    assertEquals(1, admin.purgeQueue(queue));
    assertTrue(admin.deleteExchange(exchange.getName()));
    assertTrue(admin.deleteQueue(queue));
    assertNull(admin.getQueueInfo(queue));
  }

  @Test
  void springRecognisesAMismatchedQueue() {
    var changed = QueueBuilder.durable(declare()).ttl(1000).build();
    var failure = assertThrows(AmqpException.class, () -> admin.declareQueue(changed));
    assertTrue(RabbitUtils.isMismatchedQueueArgs(failure));
  }

  @Test
  void springRecognisesAQueueInExclusiveUse() throws Exception {
    String queue = declare();
    var connection = factory().newConnection();
    afterTest(connection);
    var first = connection.createChannel();
    first.basicConsume(queue, true, "", false, true, null, (a, b) -> {}, a -> {});
    var second = connection.createChannel();
    assertThrows(Exception.class, () -> second.basicConsume(queue, (a, b) -> {}, a -> {}));
    assertTrue(RabbitUtils.isExclusiveUseChannelClose(second.getCloseReason()));
  }

  @Test
  void correlatedConfirmsCarryReturns() throws Exception {
    connections.setPublisherConfirmType(ConfirmType.CORRELATED);
    connections.setPublisherReturns(true);
    template.setMandatory(true);
    var routed = new CorrelationData();
    var lost = new CorrelationData();
    template.convertAndSend("", declare(), "routed", routed);
    template.convertAndSend("", unique(), "lost", lost);
    assertTrue(routed.getFuture().get(DEADLINE_MS, TimeUnit.MILLISECONDS).ack());
    assertTrue(lost.getFuture().get(DEADLINE_MS, TimeUnit.MILLISECONDS).ack());
    assertNull(routed.getReturned());
    assertEquals(312, lost.getReturned().getReplyCode());
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void sendAndReceiveGetsItsReply(boolean usesTemporaryQueues) {
    String queue = declare();
    listen(
        new DirectMessageListenerContainer(connections),
        queue,
        request -> {
          var asked = request.getMessageProperties();
          template.convertAndSend(
              asked.getReplyTo(),
              (Object) (text(request.getBody()) + " " + asked.getReplyTo().startsWith("amq.gen-")),
              reply -> {
                reply.getMessageProperties().setCorrelationId(asked.getCorrelationId());
                return reply;
              });
        });
    template.setUseTemporaryReplyQueues(usesTemporaryQueues);
    afterTest(template::stop);
    assertEquals("ping " + usesTemporaryQueues, template.convertSendAndReceive(queue, "ping"));
  }

  @Test
  void concurrentListenersGetEachMessageOnce() throws Exception {
    String queue = declare();
    var container = new SimpleMessageListenerContainer(connections);
    container.setConcurrentConsumers(3);
    listen(container, queue, message -> received.add(text(message.getBody())));
    for (int number = 0; number < 600; number++) {
      template.convertAndSend(queue, "" + number);
    }
    var seen = new HashSet<String>();
    while (seen.size() < 600) {
      assertTrue(seen.add(next(received)));
    }
    container.stop();
    assertNull(template.receive(queue));
  }

  @Test
  void aFailingListenerRequeuesAndThenDeadLetters() {
    String letters = declare();
    var settings = QueueBuilder.durable(unique()).deadLetterExchange("");
    String queue = declare(settings.deadLetterRoutingKey(letters));
    listen(
        new DirectMessageListenerContainer(connections),
        queue,
        message -> {
          if (message.getMessageProperties().isRedelivered()) {
            throw new AmqpRejectAndDontRequeueException("the second failure");
          }
          throw new IllegalStateException("the first failure");
        });
    template.convertAndSend(queue, "poison");
    var death = template.receive(letters, DEADLINE_MS).getMessageProperties().getXDeathHeader();
    assertEquals("rejected", death.get(0).get("reason"));
    assertEquals(1L, death.get(0).get("count"));
  }

  @Test
  void aTransactedListenerPublishesOnlyWhenItSucceeds() {
    String input = declare();
    String output = declare();
    template.setChannelTransacted(true);
    var container = new SimpleMessageListenerContainer(connections);
    container.setChannelTransacted(true);
    listen(
        container,
        input,
        message -> {
          boolean isRetry = message.getMessageProperties().isRedelivered();
          template.convertAndSend(output, isRetry ? "committed" : "rolled back");
          if (!isRetry) {
            throw new IllegalStateException("the first attempt fails");
          }
        });
    template.convertAndSend(input, "work");
    assertEquals("committed", template.receiveAndConvert(output, DEADLINE_MS));
    container.stop();
    assertNull(template.receive(output));
    assertNull(template.receive(input));
  }
}
