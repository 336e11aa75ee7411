package geminga;

import java.time.Duration;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.processor.StateRestoreListener;

/** Two applications of Kafka Streams. The arguments are "count" or "join", and the bootstrap servers. */
public final class Streams {
    private Streams() {}

    public static void main(String[] arguments) {
        var builder = new StreamsBuilder();
        switch (arguments[0]) {
            case "count" -> countWords(builder);
            case "join" -> joinInWindows(builder);
            default -> throw new IllegalArgumentException("no application is called " + arguments[0]);
        }

        var settings = new Properties();
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, arguments[0]);
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, arguments[1]);
        settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);

        var streams = new KafkaStreams(builder.build(), settings);
        streams.setGlobalStateRestoreListener(new RestoreLog());
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.ERROR) {
                System.exit(1);
            }
        });
        streams.start();
    }

    private static void countWords(StreamsBuilder builder) {
        builder.<String, String>stream("input")
                .flatMapValues(line -> List.of(line.split(" ")))
                .groupBy((key, word) -> word)
                .count()
                .toStream()
                .mapValues(count -> count.toString())
                .to("output");
    }

    private static void joinInWindows(StreamsBuilder builder) {
        var windows = JoinWindows.ofTimeDifferenceAndGrace(Duration.ofMinutes(1), Duration.ofMinutes(30));
        builder.<String, String>stream("orders")
                .join(builder.<String, String>stream("payments"), (order, payment) -> order + "+" + payment, windows)
                .to("output");
    }

    /** Prints how many records each partition of a changelog has restored. */
    private static final class RestoreLog implements StateRestoreListener {
        @Override
        public void onRestoreStart(TopicPartition changelog, String store, long start, long end) {}

        @Override
        public void onBatchRestored(TopicPartition changelog, String store, long end, long count) {}

        @Override
        public void onRestoreEnd(TopicPartition changelog, String store, long count) {
            System.out.println("restored " + count + " records from " + changelog);
        }
    }
}
