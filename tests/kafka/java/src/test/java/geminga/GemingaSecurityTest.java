package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import org.apache.kafka.common.errors.TopicAuthorizationException;
import org.apache.kafka.common.security.plain.PlainLoginModule;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Uses the broker of tests/suites/secured.py. */
class GemingaSecurityTest extends Suite {
    private static final Path FILES = Path.of(variable("SECURE_DIR"));

    @Test
    void tokensCreateWriteAndReadOverTls() throws Exception {
        createAsOwner();
        assertEquals(0, producer(as("writer")).send(new ProducerRecord<>(topic, "secret")).get().offset());
        var reader = consumer(with(as("reader"), "group.id=" + group, "auto.offset.reset=earliest"));
        reader.subscribe(List.of(topic));
        assertEquals(List.of("secret"), values(reader, 1));
        reader.commitSync();
        assertEquals(1, reader.committed(Set.of(first)).get(first).offset());
    }

    @Test
    void aPasswordLogsInWithoutTls() throws Exception {
        createAsOwner();
        var settings = with(login("ops:" + variable("SECURE_PASSWORD")),
                "security.protocol=SASL_PLAINTEXT", "bootstrap.servers=" + variable("SECURE_KAFKA_PLAIN"));
        assertEquals(0, producer(settings).send(new ProducerRecord<>(topic, "hello")).get().offset());
    }

    @ParameterizedTest
    @ValueSource(strings = {"not-a-token", "ops:wrong"})
    void aBadLoginIsRefused(String password) {
        refused(SaslAuthenticationException.class, admin(login(password)).listTopics().names());
    }

    @Test
    void aRoleDoesOnlyWhatItWasGranted() throws Exception {
        createAsOwner();
        for (var role : List.of("reader", "nobody")) {
            refused(TopicAuthorizationException.class, producer(as(role)).send(new ProducerRecord<>(topic, "no")));
        }
        var writer = consumer(as("writer"));
        writer.assign(List.of(first));
        writer.seek(first, 0);
        assertEquals(Set.of(topic),
                assertThrows(TopicAuthorizationException.class, () -> writer.poll(DEADLINE)).unauthorizedTopics());
        refused(TopicAuthorizationException.class, admin(as("writer")).deleteTopics(List.of(topic)).all());
    }

    private void createAsOwner() throws Exception {
        admin(as("owner")).createTopics(List.of(new NewTopic(topic, 1, (short) 1))).all().get();
    }

    private static Map<String, Object> as(String role) throws IOException {
        return login(Files.readString(FILES.resolve(role + ".token")));
    }

    private static Map<String, Object> login(String password) {
        return with(Map.of(), "bootstrap.servers=" + variable("SECURE_KAFKA"), "security.protocol=SASL_SSL",
                "ssl.truststore.type=PEM", "ssl.truststore.location=" + FILES.resolve("ca.pem"), "sasl.mechanism=PLAIN",
                "sasl.jaas.config=%s required username=\"secure/ns\" password=\"%s\";"
                        .formatted(PlainLoginModule.class.getName(), password));
    }
}
