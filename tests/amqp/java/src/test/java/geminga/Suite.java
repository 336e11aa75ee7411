package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import com.rabbitmq.client.ConnectionFactory;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.AfterEach;

/** What the tests share: names, deadlines, and closing what a test opened. */
abstract class Suite {
  static final long DEADLINE_MS = 30_000;
  static final long RETRY_MS = 200;

  private final Deque<AutoCloseable> opened = new ArrayDeque<>();

  void afterTest(AutoCloseable action) {
    opened.push(action);
  }

  @AfterEach
  void closeClients() throws Exception {
    while (!opened.isEmpty()) {
      opened.pop().close();
    }
  }

  static ConnectionFactory factory() throws Exception {
    var factory = new ConnectionFactory();
    factory.setUri(Objects.requireNonNull(System.getenv("AMQP_URL"), "use tests/amqp/run.py"));
    factory.setNetworkRecoveryInterval(RETRY_MS);
    return factory;
  }

  static String unique() {
    return "java-" + UUID.randomUUID().toString().substring(24);
  }

  static byte[] bytes(String text) {
    return text.getBytes(StandardCharsets.UTF_8);
  }

  static String text(byte[] bytes) {
    return new String(bytes, StandardCharsets.UTF_8);
  }

  static <T> T next(BlockingQueue<T> arrivals) throws InterruptedException {
    T value = arrivals.poll(DEADLINE_MS, TimeUnit.MILLISECONDS);
    assertNotNull(value, "nothing arrived before the deadline");
    return value;
  }

  static <T> void eventually(T expected, Callable<T> read) throws Exception {
    long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(DEADLINE_MS);
    T actual = read.call();
    while (!Objects.equals(expected, actual) && System.nanoTime() < deadline) {
      Thread.sleep(10);
      actual = read.call();
    }
    assertEquals(expected, actual);
  }

  /** Kills the broker, and returns once it serves again. */
  static void restartBroker() throws Exception {
    var request =
        HttpRequest.newBuilder(URI.create(System.getenv("BROKER_RESTART_URL")))
            .POST(HttpRequest.BodyPublishers.noBody())
            .build();
    var response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
    assertEquals(200, response.statusCode(), response.body());
  }
}
