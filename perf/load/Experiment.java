import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Consumer;
import java.util.function.IntSupplier;

/**
 * Questions that every broker is asked in the same way. Each returns what it saw, and judges
 * nothing.
 */
final class Experiment {
  record Terms(String topic, String mode, int partitions, int consumers, int reader) {}

  private static final int KEYS = 16;
  private static final int PREFETCH = 10;
  private static final int IN_FLIGHT = 200;
  private static final int HISTORY = 1000;

  private final Client client;
  private final Terms terms;
  private final Client.Topic topic;

  Experiment(Client client, Terms terms) {
    this.client = client;
    this.terms = terms;
    topic = new Client.Topic(terms.topic(), terms.partitions(), 1);
  }

  Map<String, Object> run(String name) throws Exception {
    Map<String, Object> seen =
        switch (name) {
          case "first ack" -> firstAck();
          case "order" -> order();
          case "process" -> process();
          case "read again" -> Map.of("read", read(Client.subscription(terms.reader())));
          case "scale" -> scale();
          default -> throw new IOException("there is no command " + name);
        };
    Load.check();
    return seen;
  }

  private Map<String, Object> firstAck() throws Exception {
    AtomicInteger tries = new AtomicInteger();
    Client.Topic made =
        Load.retry(
            () -> {
              var next = new Client.Topic(terms.topic() + "-" + tries.incrementAndGet(), 1, 0);
              client.create(next, "");
              return next;
            });
    return Map.of("acked_unix_s", publish(made, 1));
  }

  /**
   * Sends numbered messages one by one, each key to one partition. Returns when the last was acked.
   */
  private double publish(Client.Topic to, int count) throws Exception {
    Semaphore room = new Semaphore(IN_FLIGHT);
    // As if paced, so that one connection sends them in order and none shares a batch with another
    // key.
    Client.Sender sender = client.sender(to, new Client.Sending(100, 1, IN_FLIGHT, 1));
    for (int number = 0; number < count; number++) {
      take(room, 1);
      int key = number % KEYS;
      sender.send(
          key % to.partitions(),
          "key-" + key,
          ByteBuffer.allocate(100).putInt(number).array(),
          error -> {
            if (error != null) {
              Load.fail(error);
            }
            room.release();
          });
    }
    take(room, IN_FLIGHT);
    double acked = Load.unixSeconds();
    sender.close();
    return acked;
  }

  private static void take(Semaphore room, int count) throws Exception {
    if (!room.tryAcquire(count, 60, TimeUnit.SECONDS)) {
      throw new IOException("no ack has come for a minute");
    }
  }

  private Client.Handle consume(String subscription, Consumer<byte[]> handler) throws Exception {
    return client.consume(
        topic, new Client.Receiving(subscription, terms.mode(), PREFETCH), handler);
  }

  /** Waits until `count` reaches `goal`, or has stood still for so long. */
  private static void await(IntSupplier count, int goal, long quietMs) throws InterruptedException {
    long changed = System.nanoTime();
    for (int last = -1; count.getAsInt() < goal; Thread.sleep(5)) {
      if (count.getAsInt() != last) {
        last = count.getAsInt();
        changed = System.nanoTime();
      } else if (System.nanoTime() - changed > quietMs * 1_000_000) {
        return;
      }
    }
  }

  /**
   * One consumer takes a millisecond a message. After a tenth of them, one joins that takes two.
   */
  private Map<String, Object> order() throws Exception {
    int count = 6000;
    client.create(topic, terms.mode());
    publish(topic, count);
    List<Integer> finished = new ArrayList<>();
    BitSet seen = new BitSet();
    AtomicIntegerArray shares = new AtomicIntegerArray(2);
    IntSupplier distinct =
        () -> {
          synchronized (seen) {
            return seen.cardinality();
          }
        };
    List<Client.Handle> consumers = new ArrayList<>();
    for (int index : new int[] {0, 1}) {
      Consumer<byte[]> handler =
          payload -> {
            LockSupport.parkNanos((index + 1) * 1_000_000L);
            shares.incrementAndGet(index);
            synchronized (seen) {
              finished.add(ByteBuffer.wrap(payload).getInt());
              seen.set(ByteBuffer.wrap(payload).getInt());
            }
          };
      consumers.add(consume(Client.subscription(0), handler));
      await(distinct, index == 0 ? count / 10 : count, 20_000);
    }
    close(consumers);
    return Map.of(
        "sent",
        count,
        "missing",
        count - seen.cardinality(),
        "repeated",
        finished.size() - seen.cardinality(),
        "second_took",
        shares.get(1),
        "late_in_key",
        late(finished, KEYS),
        "late_in_partition",
        late(finished, topic.partitions()));
  }

  /** How many were first finished after a later one that is the same modulo `lanes`. */
  private static int late(List<Integer> finished, int lanes) {
    int[] highest = new int[lanes];
    Arrays.fill(highest, -1);
    BitSet seen = new BitSet();
    int late = 0;
    for (int number : finished) {
      late += !seen.get(number) && number < highest[number % lanes] ? 1 : 0;
      highest[number % lanes] = Math.max(highest[number % lanes], number);
      seen.set(number);
    }
    return late;
  }

  private Map<String, Object> process() throws Exception {
    client.create(topic, terms.mode());
    publish(topic, HISTORY);
    return Map.of("sent", HISTORY, "read", read(Client.subscription(0)));
  }

  private int read(String subscription) throws Exception {
    AtomicInteger count = new AtomicInteger();
    var consumer = Load.retry(() -> consume(subscription, payload -> count.incrementAndGet()));
    await(count::get, HISTORY, 10_000);
    // For the last acks.
    Thread.sleep(500);
    consumer.close();
    return count.get();
  }

  /** Consumers that take 5 ms a message work on a backlog that outlasts them. */
  private Map<String, Object> scale() throws Exception {
    int settleMs = 4000;
    int measureMs = 3000;
    client.create(topic, terms.mode());
    publish(topic, terms.consumers() * (settleMs + measureMs + 5000) / 5);
    AtomicIntegerArray counts = new AtomicIntegerArray(terms.consumers());
    List<Client.Handle> consumers = new ArrayList<>();
    for (int i = 0; i < terms.consumers(); i++) {
      int index = i;
      Consumer<byte[]> handler =
          payload -> {
            LockSupport.parkNanos(5_000_000);
            counts.incrementAndGet(index);
          };
      consumers.add(consume(Client.subscription(0), handler));
    }
    IntSupplier total = () -> Arrays.stream(snapshot(counts)).sum();
    await(total, 1, 20_000);
    Thread.sleep(settleMs);
    double began = Load.unixSeconds();
    int[] before = snapshot(counts);
    Thread.sleep(measureMs);
    int[] taken = snapshot(counts);
    double seconds = Load.unixSeconds() - began;
    Arrays.setAll(taken, index -> taken[index] - before[index]);
    close(consumers);
    return Map.of("began_unix_s", began, "duration_s", seconds, "taken", taken);
  }

  private static int[] snapshot(AtomicIntegerArray counts) {
    int[] values = new int[counts.length()];
    Arrays.setAll(values, counts::get);
    return values;
  }

  private void close(List<Client.Handle> consumers) throws Exception {
    for (Client.Handle one : consumers) {
      one.close();
    }
    client.delete(topic);
  }
}
