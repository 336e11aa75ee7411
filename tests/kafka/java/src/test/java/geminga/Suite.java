package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Deque;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.ConsumerGroupDescription;
import org.apache.kafka.clients.admin.ListGroupsOptions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.Metric;
import org.apache.kafka.common.MetricName;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.apache.kafka.common.security.plain.PlainLoginModule;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.junit.jupiter.api.AfterEach;

/** What the tests share: unique names, clients that close themselves, and waits with deadlines. */
abstract class Suite {
    static final Duration DEADLINE = Duration.ofSeconds(30);
    static final Duration TICK = Duration.ofMillis(20);
    static final String BOOTSTRAP = variable("KAFKA_BOOTSTRAP");
    static final String NEW_PROTOCOL = "group.protocol=consumer";
    static final String EXPLICIT = "share.acknowledgement.mode=explicit";

    /** Neither exists at first. */
    final String topic = unique(), group = unique();
    final TopicPartition first = partition(0);
    Admin admin;
    private final Deque<AutoCloseable> open = new ArrayDeque<>();

    Suite() {
        admin = admin(Map.of());
    }

    @AfterEach
    void closeClients() throws Exception {
        while (!open.isEmpty()) {
            open.pop().close();
        }
    }

    static String variable(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set; use tests/kafka/run.py");
    }

    static String unique() {
        return "java-" + UUID.randomUUID().toString().substring(24);
    }

    /** Adds settings, each written as NAME=VALUE. */
    static Map<String, Object> with(Map<String, Object> base, String... settings) {
        var all = new HashMap<>(base);
        all.putIfAbsent("bootstrap.servers", BOOTSTRAP);
        for (var setting : settings) {
            var parts = setting.split("=", 2);
            all.put(parts[0], parts[1]);
        }
        return all;
    }

    /** The settings of a client that logs in to the broker of tests/suites/secured.py with a role's token. */
    static Map<String, Object> securedAs(String role) throws IOException {
        var token = Files.readString(Path.of(variable("SECURE_DIR"), role + ".token"));
        return with(Map.of(), "bootstrap.servers=" + variable("SECURE_KAFKA_PLAIN"), "security.protocol=SASL_PLAINTEXT",
                "sasl.mechanism=PLAIN", "sasl.jaas.config=%s required username=\"secure/ns\" password=\"%s\";"
                        .formatted(PlainLoginModule.class.getName(), token));
    }

    /** Geminga has ACLs only with authentication. Returns the settings that the test's admin client now has. */
    Map<String, Object> useBrokerWithAcls() throws IOException {
        var settings = variable("BROKER_KIND").equals("kafka") ? with(Map.of()) : securedAs("owner");
        admin = admin(settings);
        return settings;
    }

    final Admin admin(Map<String, Object> settings) {
        var client = Admin.create(with(settings));
        open.push(() -> client.close(Duration.ZERO));
        return client;
    }

    KafkaProducer<String, String> producer(String... settings) {
        return producer(with(Map.of(), settings));
    }

    KafkaProducer<String, String> producer(Map<String, Object> settings) {
        var client = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        open.push(() -> client.close(Duration.ZERO));
        return client;
    }

    KafkaConsumer<String, String> consumer(Map<String, Object> settings) {
        var client = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        open.push(() -> client.close(CloseOptions.timeout(Duration.ZERO)));
        return client;
    }

    /** A consumer without a group, at an offset of the first partition. */
    KafkaConsumer<String, String> reader(long offset, String... settings) {
        var reader = consumer(with(Map.of(), settings));
        reader.assign(List.of(first));
        reader.seek(first, offset);
        return reader;
    }

    /** A consumer in the test's group, which notes what happens to it. It joins once it is polled. */
    final class Member implements ConsumerRebalanceListener {
        final KafkaConsumer<String, String> client;
        final List<String> values = new ArrayList<>();
        final Set<TopicPartition> revoked = new HashSet<>();

        Member(String... settings) {
            var base = with(Map.of(), "group.id=" + group, "auto.offset.reset=earliest");
            // In the new protocol, the broker sets the interval.
            if (!List.of(settings).contains(NEW_PROTOCOL)) {
                base.put("heartbeat.interval.ms", "100");
            }
            client = consumer(with(base, settings));
            client.subscribe(List.of(topic), this);
        }

        int owned() {
            return client.assignment().size();
        }

        int generation() {
            return client.groupMetadata().generationId();
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            revoked.addAll(partitions);
        }
    }

    /** A consumer in the test's share group. It joins once it is polled. */
    KafkaShareConsumer<String, String> shareConsumer(String... settings) {
        var all = with(Map.of("group.id", group, "fetch.max.wait.ms", 100), settings);
        var client = new KafkaShareConsumer<>(all, new StringDeserializer(), new StringDeserializer());
        open.push(() -> client.close(Duration.ZERO));
        client.subscribe(List.of(topic));
        return client;
    }

    /** Returns the records of the first poll that has any. */
    static List<ConsumerRecord<String, String>> acquire(KafkaShareConsumer<String, String> consumer) throws Exception {
        var records = new ArrayList<ConsumerRecord<String, String>>();
        eventually(true, () -> {
            consumer.poll(TICK).forEach(records::add);
            return !records.isEmpty();
        });
        return records;
    }

    /** Sends a share consumer's acks, of which there must be some, and checks that the broker accepts them. */
    static void commitAcks(KafkaShareConsumer<String, String> consumer) {
        assertEquals(Set.of(Optional.empty()), Set.copyOf(consumer.commitSync().values()));
    }

    /** Changes settings of the test's group, each written as NAME=VALUE, and waits until they apply. */
    void configureGroup(String... settings) throws Exception {
        var resource = new ConfigResource(ConfigResource.Type.GROUP, group);
        var entries = Stream.of(settings).map(one -> one.split("=", 2))
                .map(parts -> new ConfigEntry(parts[0], parts[1])).toList();
        var changes = entries.stream().map(entry -> new AlterConfigOp(entry, AlterConfigOp.OpType.SET)).toList();
        admin.incrementalAlterConfigs(Map.of(resource, changes)).all().get();
        eventually(true, () -> {
            var config = admin.describeConfigs(List.of(resource)).all().get().get(resource);
            return entries.stream().allMatch(entry -> entry.value().equals(config.get(entry.name()).value()));
        });
    }

    boolean isListed(ListGroupsOptions filter) throws Exception {
        return admin.listGroups(filter).all().get().stream().anyMatch(one -> one.groupId().equals(group));
    }

    static void pollUntil(Callable<Boolean> done, Member... members) throws Exception {
        eventually(true, () -> {
            for (var member : members) {
                member.client.poll(TICK).forEach(record -> member.values.add(record.value()));
            }
            return done.call();
        });
    }

    /** Polls until each member owns that many partitions, in one generation. */
    static void settle(int each, Member... members) throws Exception {
        pollUntil(() -> Stream.of(members).allMatch(
                one -> one.owned() == each && one.generation() == members[0].generation()), members);
    }

    final TopicPartition partition(int index) {
        return new TopicPartition(topic, index);
    }

    void create(int partitions) throws Exception {
        create(partitions, Map.of());
    }

    void create(int partitions, Map<String, String> configs) throws Exception {
        admin.createTopics(List.of(new NewTopic(topic, partitions, (short) 1).configs(configs))).all().get();
        awaitPartitions(partitions);
    }

    /** Kafka answers a change before its broker has applied it. */
    void awaitPartitions(int count) throws Exception {
        eventually(count, () -> describeTopic().partitions().size());
        for (int index = 0; index < count; index++) {
            offset(partition(index), OffsetSpec.latest());
        }
    }

    TopicDescription describeTopic() throws Exception {
        return admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic);
    }

    ConsumerGroupDescription describeGroup() throws Exception {
        return admin.describeConsumerGroups(List.of(group)).all().get().get(group);
    }

    long offset(TopicPartition partition, OffsetSpec which) throws Exception {
        return admin.listOffsets(Map.of(partition, which)).partitionResult(partition).get().offset();
    }

    Map<TopicPartition, Long> commits() throws Exception {
        var offsets = new HashMap<TopicPartition, Long>();
        admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get()
                .forEach((partition, commit) -> offsets.put(partition, commit.offset()));
        return offsets;
    }

    KafkaFuture<Void> commit(long offset) {
        return admin.alterConsumerGroupOffsets(group, Map.of(first, new OffsetAndMetadata(offset))).all();
    }

    /** Sends values to a partition, as one batch if they fit, and returns their offsets. */
    List<Long> send(int partition, List<String> values, String... settings) throws Exception {
        var records = values.stream().map(value -> new ProducerRecord<String, String>(topic, partition, null, value));
        return send(records.toList(), settings).stream().map(RecordMetadata::offset).toList();
    }

    List<RecordMetadata> send(List<ProducerRecord<String, String>> records, String... settings) throws Exception {
        var producer = producer(with(Map.of("linger.ms", 60_000), settings));
        var pending = records.stream().map(producer::send).toList();
        producer.flush();
        var answers = new ArrayList<RecordMetadata>();
        for (var answer : pending) {
            answers.add(answer.get());
        }
        return answers;
    }

    /** Polls until there are at least that many records. */
    static List<ConsumerRecord<String, String>> read(KafkaConsumer<String, String> consumer, int count) {
        var records = new ArrayList<ConsumerRecord<String, String>>();
        for (var end = Instant.now().plus(DEADLINE); records.size() < count; ) {
            assertTrue(Instant.now().isBefore(end), "got " + records.size() + " records of " + count);
            consumer.poll(TICK).forEach(records::add);
        }
        return records;
    }

    static List<String> values(KafkaConsumer<String, String> consumer, int count) {
        return values(read(consumer, count));
    }

    static List<String> values(List<ConsumerRecord<String, String>> records) {
        return records.stream().map(ConsumerRecord::value).toList();
    }

    static List<String> numbers(int from, int to) {
        return IntStream.range(from, to).mapToObj(Integer::toString).toList();
    }

    static List<Long> offsets(long from, long to) {
        return LongStream.range(from, to).boxed().toList();
    }

    static double metric(Map<MetricName, ? extends Metric> metrics, String name) {
        return metrics.entrySet().stream()
                .filter(one -> one.getKey().name().equals(name) && one.getKey().tags().size() == 1)
                .mapToDouble(one -> (double) one.getValue().metricValue()).findAny().orElseThrow();
    }

    static <T extends Throwable> T refused(Class<T> expected, Future<?> answer) {
        return assertInstanceOf(expected, assertThrows(ExecutionException.class, answer::get).getCause());
    }

    /** Waits for a value. A topic that is not known yet counts as another value. */
    static <T> void eventually(T expected, Callable<T> read) throws Exception {
        Object got = null;
        for (var end = Instant.now().plus(DEADLINE); Instant.now().isBefore(end); Thread.sleep(TICK.toMillis())) {
            try {
                got = read.call();
            } catch (ExecutionException failure) {
                if (!(failure.getCause() instanceof UnknownTopicOrPartitionException)) {
                    throw failure;
                }
                got = failure;
            }
            if (expected.equals(got)) {
                return;
            }
        }
        assertEquals(expected, got, "after " + DEADLINE.toSeconds() + " s");
    }
}
