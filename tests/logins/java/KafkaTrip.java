import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Properties;
import java.util.UUID;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** For each file of settings, sends records for so many seconds, reads them, and prints the outcome. */
public final class KafkaTrip {
    private KafkaTrip() {}

    public static void main(String[] arguments) throws Exception {
        var length = Duration.ofSeconds(Long.parseLong(arguments[0]));
        for (var path : List.of(arguments).subList(1, arguments.length)) {
            var settings = new Properties();
            try (var file = Files.newBufferedReader(Path.of(path))) {
                settings.load(file);
            }
            try {
                System.out.println(trip(settings, length));
            } catch (ExecutionException failure) {
                System.out.println(failure.getCause().getClass().getSimpleName());
            }
        }
    }

    private static String trip(Properties settings, Duration length) throws Exception {
        var topic = UUID.randomUUID().toString();
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            var end = Instant.now().plus(length);
            int sent = 0;
            do {
                producer.send(new ProducerRecord<>(topic, "x")).get();
                sent++;
            } while (Instant.now().isBefore(end));
            int read = read(settings, topic, sent);
            boolean renewed = producer.metrics().entrySet().stream()
                    .filter(metric -> metric.getKey().name().equals("successful-reauthentication-total"))
                    .anyMatch(metric -> (double) metric.getValue().metricValue() > 0);
            return read != sent ? "read " + read + " of " + sent : renewed ? "renewed" : "delivered";
        }
    }

    private static int read(Properties settings, String topic, int count) {
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            var partition = new TopicPartition(topic, 0);
            consumer.assign(List.of(partition));
            consumer.seek(partition, 0);
            var deadline = Instant.now().plusSeconds(60);
            int read = 0;
            while (read < count && Instant.now().isBefore(deadline)) {
                read += consumer.poll(Duration.ofMillis(100)).count();
            }
            return read;
        }
    }
}
