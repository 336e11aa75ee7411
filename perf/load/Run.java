import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import org.HdrHistogram.Histogram;
import org.HdrHistogram.Recorder;

/** One workload, measured as `geminga bench` measures it and reported under the same names. */
final class Run {
  record Work(
      String topic,
      int size,
      int partitions,
      int batch,
      int inFlight,
      int rate,
      int subscriptions,
      long backlogBytes,
      double warmUpS,
      double seconds) {}

  private static final long SECOND_NS = 1_000_000_000L;

  /** A sleep ends up to this late. The rest of a wait is spun, or it would count as latency. */
  private static final long SLEEP_SLACK_NS = 150_000;

  /** A broker that is slow gets a smaller backlog. */
  private static final long FILL_NS = 10 * SECOND_NS;

  private static final long STUCK_NS = 60 * SECOND_NS;
  private static final int PREFETCH_BYTES = 2 << 20;
  private static final byte[] RANDOM = new byte[4 << 20];

  static {
    new Random().nextBytes(RANDOM);
  }

  private final Client client;
  private final Work work;
  private final Client.Topic topic;
  private final Thread main = Thread.currentThread();
  private final Recorder ackNs = new Recorder(3);
  private final Recorder e2eNs = new Recorder(3);
  private final AtomicLong acked = new AtomicLong();
  private final AtomicLong consumed = new AtomicLong();
  private long sent;
  private volatile boolean isWaiting;
  private volatile boolean isOver;

  Run(Client client, Work work) {
    this.client = client;
    this.work = work;
    topic = new Client.Topic(work.topic(), work.partitions(), work.subscriptions());
  }

  Map<String, Object> measure() throws Exception {
    client.create(topic, "");
    List<Client.Handle> open = new ArrayList<>();
    try {
      long backlog = work.backlogBytes() > 0 ? fill() : 0;
      var sending = new Client.Sending(work.size(), work.batch(), work.inFlight(), work.rate());
      Client.Sender sender = client.sender(topic, sending);
      open.add(sender);
      if (backlog > 0) {
        send(
            sender, work.rate(), work.batch(), (long) (work.warmUpS() * SECOND_NS), Long.MAX_VALUE);
        Load.ask("forget the page cache");
      }
      int prefetch = Math.max(10, Math.min(5000, PREFETCH_BYTES / work.size()));
      for (int i = 0; i < work.subscriptions(); i++) {
        var how = new Client.Receiving(Client.subscription(i), "", prefetch);
        open.add(client.consume(topic, how, this::receive));
      }
      awaitConsumers(sender, backlog);
      if (backlog == 0) {
        send(
            sender, work.rate(), work.batch(), (long) (work.warmUpS() * SECOND_NS), Long.MAX_VALUE);
      }
      return window(sender, backlog > 0 ? sent * work.subscriptions() : Long.MAX_VALUE);
    } finally {
      isOver = true;
      for (Client.Handle one : open) {
        one.close();
      }
      client.delete(topic);
    }
  }

  /** Joining a subscription is not what is measured. */
  private void awaitConsumers(Client.Sender sender, long backlog) throws Exception {
    for (int partition = 0; backlog == 0 && partition < work.partitions(); partition++) {
      sendOne(sender, partition, System.nanoTime());
    }
    long owed = backlog > 0 ? 1 : sent * work.subscriptions();
    for (long start = System.nanoTime(); acked.get() < sent || consumed.get() < owed; ) {
      pause(start);
    }
  }

  /** Returns how many messages it has stored. */
  private long fill() throws Exception {
    int batch = Math.max(1, (128 << 10) / work.size());
    var sender = client.sender(topic, new Client.Sending(work.size(), batch, work.inFlight(), 0));
    for (long start = System.nanoTime(); System.nanoTime() - start < FILL_NS; ) {
      if (sent * work.size() < work.backlogBytes()) {
        send(sender, 0, batch, SECOND_NS / 50, Long.MAX_VALUE);
      } else {
        break;
      }
    }
    for (long start = System.nanoTime(); acked.get() < sent; ) {
      pause(start);
    }
    sender.close();
    return sent;
  }

  private Map<String, Object> window(Client.Sender sender, long untilConsumed) throws Exception {
    ackNs.reset();
    e2eNs.reset();
    double began = Load.unixSeconds();
    long ackedBefore = acked.get();
    long consumedBefore = consumed.get();
    long unsent =
        send(sender, work.rate(), work.batch(), (long) (work.seconds() * SECOND_NS), untilConsumed);
    long produced = acked.get() - ackedBefore;
    long received = consumed.get() - consumedBefore;
    double seconds = Load.unixSeconds() - began;
    if (work.rate() > 0 && untilConsumed == Long.MAX_VALUE) {
      // The slowest are those that are still on their way.
      for (long end = System.nanoTime() + 5 * SECOND_NS; outstanding(true) > 0; ) {
        if (System.nanoTime() > end) {
          unsent += outstanding(true);
          break;
        }
        Thread.sleep(1);
      }
    }
    Load.check();
    return Map.of(
        "began_unix_s", began,
        "duration_s", seconds,
        "produced", produced,
        "consumed", received,
        "unsent", unsent,
        "ack_histogram_ns", counts(ackNs.getIntervalHistogram()),
        "e2e_histogram_ns", counts(e2eNs.getIntervalHistogram()));
  }

  static List<long[]> counts(Histogram histogram) {
    List<long[]> counts = new ArrayList<>();
    histogram
        .recordedValues()
        .forEach(
            one ->
                counts.add(new long[] {one.getValueIteratedTo(), one.getCountAtValueIteratedTo()}));
    return counts;
  }

  private long outstanding(boolean countsConsumers) {
    boolean waits = countsConsumers && work.subscriptions() > 0;
    return sent - Math.min(acked.get(), waits ? consumed.get() / work.subscriptions() : sent);
  }

  /**
   * Sends for so long, or until so many are consumed. Returns how many of a schedule it has missed.
   */
  private long send(Client.Sender sender, int rate, int batch, long forNs, long untilConsumed)
      throws Exception {
    long start = System.nanoTime();
    boolean waitsForConsumers = rate == 0 && work.backlogBytes() == 0;
    int run = rate > 0 ? 1 : batch;
    for (long count = 0; consumed.get() < untilConsumed; count += run) {
      for (long since = System.nanoTime();
          outstanding(waitsForConsumers) + run > work.inFlight(); ) {
        isWaiting = true;
        if (outstanding(waitsForConsumers) + run > work.inFlight()) {
          pause(since);
        }
        isWaiting = false;
      }
      long now = System.nanoTime();
      long due = rate > 0 ? start + count * SECOND_NS / rate : now;
      // A schedule that has fallen behind gets a second more, and is then cut short.
      if (due - start >= forNs || now - start >= forNs + SECOND_NS) {
        return Math.max(0, forNs * rate / SECOND_NS - count);
      }
      if (due - now > SLEEP_SLACK_NS) {
        LockSupport.parkNanos(due - now - SLEEP_SLACK_NS);
      }
      while (System.nanoTime() < due) {
        Thread.yield();
      }
      int partition = (int) (count / run % work.partitions());
      for (int i = 0; i < run; i++) {
        sendOne(sender, partition, due);
      }
    }
    return 0;
  }

  private void pause(long since) throws IOException {
    Load.check();
    if (System.nanoTime() - since > STUCK_NS) {
      throw new IOException("nothing has come for a minute");
    }
    LockSupport.parkNanos(1_000_000);
  }

  private void sendOne(Client.Sender sender, int partition, long stampNs) throws Exception {
    int at = (int) (sent++ * work.size() % Math.max(1, RANDOM.length - work.size()));
    byte[] payload = Arrays.copyOfRange(RANDOM, at, at + work.size());
    ByteBuffer.wrap(payload).putLong(stampNs);
    sender.send(
        partition,
        null,
        payload,
        error -> {
          if (error == null) {
            ackNs.recordValue(System.nanoTime() - stampNs);
            advance(acked);
          } else if (!isOver) {
            Load.fail(error);
          }
        });
  }

  private void receive(byte[] payload) {
    e2eNs.recordValue(System.nanoTime() - ByteBuffer.wrap(payload).getLong());
    advance(consumed);
  }

  /** Waking the sender for every message would cost more than sending it. */
  private void advance(AtomicLong counter) {
    if (counter.incrementAndGet() % Math.min(work.inFlight(), 64) == 0 && isWaiting) {
      LockSupport.unpark(main);
    }
  }
}
