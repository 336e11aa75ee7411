package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.function.Function;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KGroupedStream;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Kafka Streams makes its own topics, with settings of its choice, and restores its state from them. */
class StreamsTest extends Suite {
    private static final long MINUTE_MS = 60_000;

    private final String output = unique();
    private final long startMs = System.currentTimeMillis() / MINUTE_MS * MINUTE_MS - 10 * MINUTE_MS;
    private String guarantee = "at_least_once";
    @TempDir Path directory;

    @Test
    void wordsAreCountedOnAfterTheStateIsLost() throws Exception {
        Function<KGroupedStream<String, String>, KStream<String, Long>> count =
                words -> words.count(Materialized.as("counts")).toStream();
        createTopics();
        send(List.of(line(0, "to be or"), line(0, "not to be")));
        runUntil(Map.of("to", "2", "be", "2", "or", "1", "not", "1"), count);
        send(List.of(line(0, "to do")));
        runUntil(Map.of("to", "3", "be", "2", "or", "1", "not", "1", "do", "1"), count);
        assertEquals("compact", changelogPolicy());
    }

    @Test
    void wordsAreCountedInWindowsAfterTheStateIsLost() throws Exception {
        var minutes = TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), Duration.ofMinutes(5));
        Function<KGroupedStream<String, String>, KStream<String, Long>> count = words -> words
                .windowedBy(minutes).count(Materialized.as("counts"))
                .toStream((word, n) -> word.key() + "@" + (word.window().start() - startMs) / MINUTE_MS);
        createTopics();
        send(List.of(line(0, "a b a"), line(1, "a")));
        runUntil(Map.of("a@0", "2", "b@0", "1", "a@1", "1"), count);
        send(List.of(line(1, "a b")));
        runUntil(Map.of("a@0", "2", "b@0", "1", "a@1", "2", "b@1", "1"), count);
        assertEquals("compact,delete", changelogPolicy());
    }

    @Test
    void wordsAreCountedExactlyOnce() throws Exception {
        guarantee = "exactly_once_v2";
        wordsAreCountedOnAfterTheStateIsLost();
    }

    @Test
    void wordsAreCountedInWindowsExactlyOnce() throws Exception {
        guarantee = "exactly_once_v2";
        wordsAreCountedInWindowsAfterTheStateIsLost();
    }

    private void createTopics() throws Exception {
        admin.createTopics(List.of(new NewTopic(output, 1, (short) 1))).all().get();
        create(2);
    }

    private ProducerRecord<String, String> line(int minute, String text) {
        return new ProducerRecord<>(topic, 0, startMs + minute * MINUTE_MS, null, text);
    }

    /** Runs the application with an empty state directory, until its output adds up to these counts. */
    private void runUntil(
            Map<String, String> expected, Function<KGroupedStream<String, String>, KStream<String, Long>> count)
            throws Exception {
        var builder = new StreamsBuilder();
        var text = Serdes.String();
        var words = builder.stream(topic, Consumed.with(text, text))
                .flatMapValues(line -> List.of(line.split(" ")))
                .groupBy((key, word) -> word, Grouped.with(text, text));
        count.apply(words).mapValues(n -> n.toString()).to(output, Produced.with(text, text));

        var settings = new Properties();
        settings.putAll(with(Map.of(), "application.id=" + group, "commit.interval.ms=100",
                "processing.guarantee=" + guarantee,
                "state.dir=" + directory.resolve(unique())));
        var reader = consumer(with(Map.of(), "auto.offset.reset=earliest", "isolation.level=read_committed"));
        reader.assign(List.of(new TopicPartition(output, 0)));
        var latest = new HashMap<String, String>();
        var streams = new KafkaStreams(builder.build(), settings);
        try {
            streams.start();
            eventually(expected, () -> {
                reader.poll(TICK).forEach(record -> latest.put(record.key(), record.value()));
                return latest;
            });
        } finally {
            var leaving = CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP);
            assertTrue(streams.close(leaving.withTimeout(DEADLINE)));
        }
    }

    private String changelogPolicy() throws Exception {
        var changelog = new ConfigResource(ConfigResource.Type.TOPIC, group + "-counts-changelog");
        return admin.describeConfigs(List.of(changelog)).all().get().get(changelog).get("cleanup.policy").value();
    }
}
