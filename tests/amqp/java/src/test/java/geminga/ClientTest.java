package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.MessageProperties;
import com.rabbitmq.client.Return;
import com.rabbitmq.client.RpcClient;
import com.rabbitmq.client.RpcClientParams;
import com.rabbitmq.client.ShutdownSignalException;
import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** RabbitMQ's own Java client. */
class ClientTest extends Suite {
  private Connection connection;
  private Channel channel;

  @BeforeEach
  void connect() throws Exception {
    connection = factory().newConnection();
    afterTest(connection);
    channel = connection.createChannel();
    channel.confirmSelect();
  }

  @Test
  void pipelinedPublishesAreConfirmedAndDeliveredInOrder() throws Exception {
    String queue = channel.queueDeclare().getQueue();
    for (int number = 0; number < 1000; number++) {
      channel.basicPublish("", queue, MessageProperties.PERSISTENT_BASIC, bytes("" + number));
    }
    channel.waitForConfirmsOrDie(DEADLINE_MS);
    assertEquals(1000, channel.messageCount(queue));
    var received = new LinkedBlockingQueue<String>();
    channel.basicConsume(queue, true, (tag, one) -> received.add(text(one.getBody())), tag -> {});
    for (int number = 0; number < 1000; number++) {
      assertEquals("" + number, next(received));
    }
  }

  @Test
  void aFullQueueNacks() throws Exception {
    Map<String, Object> limit = Map.of("x-max-length", 1, "x-overflow", "reject-publish");
    String queue = channel.queueDeclare("", false, true, false, limit).getQueue();
    channel.basicPublish("", queue, null, bytes("fits"));
    channel.waitForConfirmsOrDie(DEADLINE_MS);
    channel.basicPublish("", queue, null, bytes("refused"));
    assertFalse(channel.waitForConfirms(DEADLINE_MS));
  }

  @Test
  void anUnroutableMessageIsReturnedBeforeItsAck() throws Exception {
    var returns = new LinkedBlockingQueue<Return>();
    channel.addReturnListener(returned -> returns.add(returned));
    channel.basicPublish("amq.direct", unique(), true, null, bytes("lost"));
    channel.waitForConfirmsOrDie(DEADLINE_MS);
    assertEquals(List.of(312), returns.stream().map(Return::getReplyCode).toList());
  }

  @Test
  void theRpcClientGetsDirectReplies() throws Exception {
    String queue = channel.queueDeclare().getQueue();
    channel.basicConsume(
        queue,
        true,
        (tag, request) -> {
          var asked = request.getProperties();
          var reply = new AMQP.BasicProperties.Builder().correlationId(asked.getCorrelationId());
          channel.basicPublish(
              "", asked.getReplyTo(), reply.build(), bytes(text(request.getBody()) + "!"));
        },
        tag -> {});
    var settings = new RpcClientParams().channel(connection.createChannel());
    var client = new RpcClient(settings.exchange("").routingKey(queue).timeout((int) DEADLINE_MS));
    for (String word : List.of("one", "two")) {
      assertEquals(word + "!", text(client.primitiveCall(bytes(word))));
    }
  }

  @Test
  void aChannelErrorNamesTheFailedMethod() {
    var failure = assertThrows(IOException.class, () -> channel.exchangeDeclarePassive(unique()));
    var signal = assertInstanceOf(ShutdownSignalException.class, failure.getCause());
    var close = assertInstanceOf(AMQP.Channel.Close.class, signal.getReason());
    assertEquals(
        List.of(404, 40, 10),
        List.of(close.getReplyCode(), close.getClassId(), close.getMethodId()));
  }
}
