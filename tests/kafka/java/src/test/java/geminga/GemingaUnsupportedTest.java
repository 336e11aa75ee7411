package geminga;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTimeout;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** A client that needs what Geminga lacks must say so, long before its own timeout of a minute. */
class GemingaUnsupportedTest extends Suite {
    @Test
    void theNewGroupProtocol() throws Exception {
        create(1);
        var consumer = consumer(with(Map.of(), "group.id=" + group, "group.protocol=consumer"));
        consumer.subscribe(List.of(topic));
        failsSoon("group protocol", () -> consumer.poll(DEADLINE));
    }

    @Test
    void shareGroups() throws Exception {
        create(1);
        var settings = with(Map.of(), "group.id=" + group);
        try (var consumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            failsSoon("share", () -> consumer.poll(DEADLINE));
        }
    }

    private static void failsSoon(String subject, Executable call) {
        var failure = assertTimeout(Duration.ofSeconds(10), () -> assertThrows(KafkaException.class, call));
        var text = failure.getMessage().toLowerCase(Locale.ROOT);
        assertTrue(text.contains(subject) && text.contains("support"), failure::toString);
    }
}
