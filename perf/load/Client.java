import java.util.function.Consumer;

/**
 * What the load asks of a broker. Each client library has one of these, and nothing else differs.
 */
interface Client {
  /** A topic, with the subscriptions that {@link #subscription} names for the first so many. */
  record Topic(String name, int partitions, int subscriptions) {}

  /**
   * How to send. `batch` messages in a row go to one partition. With `isPaced` they come on a
   * schedule, `rate` a second, and should not linger.
   */
  record Sending(int size, int batch, int inFlight, int rate) {
    boolean isPaced() {
      return rate > 0;
    }
  }

  /** `mode` is one of the library's ways to share a subscription, or empty for a lone consumer. */
  record Receiving(String subscription, String mode, int prefetch) {}

  interface Handle {
    void close() throws Exception;
  }

  interface Sender extends Handle {
    /** `done` gets null once the broker has acknowledged it. The key may be null. */
    void send(int partition, String key, byte[] payload, Consumer<Throwable> done) throws Exception;
  }

  static String subscription(int index) {
    return "s" + index;
  }

  /** `mode` is how it will be consumed, which decides what some brokers have to make. */
  void create(Topic topic, String mode) throws Exception;

  void delete(Topic topic) throws Exception;

  Sender sender(Topic topic, Sending how) throws Exception;

  /**
   * Calls `handler` with one message at a time, and acknowledges each after it. A subscription that
   * is new begins with the oldest message that it can get.
   */
  Handle consume(Topic topic, Receiving how, Consumer<byte[]> handler) throws Exception;
}
