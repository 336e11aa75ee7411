import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.atomic.AtomicReference;

/**
 * The load for every broker that has a Java client. It takes one JSON command a line and answers
 * each with a line, so that one warm JVM serves a whole round.
 */
public final class Load {
  private static final Gson JSON = new Gson();
  private static final BufferedReader INPUT =
      new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
  private static final AtomicReference<Throwable> FAILURE = new AtomicReference<>();
  private static final long RETRY_NS = 120_000_000_000L;

  private static Client client;

  private Load() {}

  public static void main(String[] arguments) throws IOException {
    for (String line = INPUT.readLine(); line != null; line = INPUT.readLine()) {
      FAILURE.set(null);
      try {
        answer(run(JSON.fromJson(line, JsonObject.class)));
      } catch (Exception error) {
        error.printStackTrace();
        answer(Map.of("error", error.toString()));
      }
    }
    System.exit(0);
  }

  private static Object run(JsonObject command) throws Exception {
    String name = command.get("do").getAsString();
    return switch (name) {
      case "nothing" -> Map.of();
      case "connect" -> connect(JSON.fromJson(command, Address.class));
      case "work" -> new Run(client, JSON.fromJson(command, Run.Work.class)).measure();
      case "commits" -> new Commits(JSON.fromJson(command, Commits.Terms.class)).measure();
      case "exclusive" -> Declarations.exclusive(JSON.fromJson(command, Declarations.Terms.class));
      case "idle" -> Declarations.idle(JSON.fromJson(command, Declarations.Terms.class));
      case "stream" ->
          KafkaStream.measure(
              JSON.fromJson(command, KafkaStream.Terms.class),
              JSON.fromJson(command, Run.Work.class));
      default -> new Experiment(client, JSON.fromJson(command, Experiment.Terms.class)).run(name);
    };
  }

  /** `replicas` is for the brokers whose clients choose how many copies a topic has. */
  record Address(String client, String url, String adminUrl, int replicas) {}

  private static Object connect(Address to) throws Exception {
    client =
        retry(
            () ->
                switch (to.client()) {
                  case "kafka" -> new KafkaLoad(to.url(), to.replicas());
                  case "pulsar" -> new PulsarLoad(to.url(), to.adminUrl());
                  case "rabbitmq" -> new RabbitLoad(to.url());
                  default -> new NatsLoad(to.url(), to.replicas());
                });
    return Map.of();
  }

  private static void answer(Object value) {
    System.out.println(JSON.toJson(value));
  }

  /** Has the harness do something, and waits until it has. */
  static void ask(String what) throws IOException {
    answer(Map.of("ask", what));
    INPUT.readLine();
  }

  /** For a broker that may not be ready yet. */
  static <T> T retry(Callable<T> attempt) throws Exception {
    for (long start = System.nanoTime(); ; Thread.sleep(10)) {
      try {
        return attempt.call();
      } catch (Exception error) {
        if (System.nanoTime() - start > RETRY_NS) {
          throw error;
        }
      }
    }
  }

  /** Notes a failure on another thread, which fails the command. */
  static void fail(Throwable error) {
    FAILURE.compareAndSet(null, error);
  }

  static void check() throws IOException {
    if (FAILURE.get() != null) {
      throw new IOException(FAILURE.get());
    }
  }

  static double unixSeconds() {
    var now = Instant.now();
    return now.getEpochSecond() + now.getNano() / 1e9;
  }
}
