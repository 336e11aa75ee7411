package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Instant;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import java.util.function.BooleanSupplier;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.GroupState;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.parallel.Isolated;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

@Isolated
class RestartTest extends Suite {
    @Test
    void aKillLosesAndRepeatsNothing() throws Exception {
        create(1);
        send(0, numbers(0, 10));
        var member = new Member("enable.auto.commit=false");
        read(member.client, 10);
        member.client.commitSync(Map.of(first, new OffsetAndMetadata(7)));

        var producer = producer();
        var answers = new ArrayList<Future<RecordMetadata>>();
        stream(producer, answers, () -> answers.size() >= 500 && answers.get(0).isDone());
        var restart = restartBroker();
        stream(producer, answers, restart::isDone);
        assertEquals(200, restart.get().statusCode(), restart.get().body());
        int atRestart = answers.size();
        stream(producer, answers, () -> answers.size() >= atRestart + 500);

        for (int index = 0; index < answers.size(); index++) {
            assertEquals(10 + index, answers.get(index).get().offset());
        }
        int total = 10 + answers.size();
        assertEquals(total, offset(first, OffsetSpec.latest()));
        assertIterableEquals(numbers(0, total), values(reader(0), total));
        assertEquals(Map.of(first, 7L), commits());

        // Metadata from a Kafka that is still starting can make the member join again, and repeat records.
        pollUntil(() -> member.values.contains(Integer.toString(total - 1)), member);
        assertTrue(new HashSet<>(member.values).containsAll(numbers(10, total)));
    }

    @ParameterizedTest
    @ValueSource(strings = {"group.protocol=classic", NEW_PROTOCOL})
    void membersOutliveTheBrokerWithoutARebalance(String protocol) throws Exception {
        create(2);
        configureGroup("consumer.heartbeat.interval.ms=500");
        // They commit only in a rebalance, or when told to.
        var a = new Member(protocol, "auto.commit.interval.ms=600000");
        var b = new Member(protocol, "auto.commit.interval.ms=600000", "group.instance.id=b");
        settle(1, a, b);
        send(0, numbers(10, 15));
        send(1, numbers(15, 20));
        pollUntil(() -> a.values.size() + b.values.size() >= 10, a, b);
        var before = List.of(a.client.groupMetadata(), b.client.groupMetadata());
        a.revoked.clear();
        b.revoked.clear();

        assertEquals(200, restartBroker().get().statusCode());
        a.client.commitSync();
        b.client.commitSync();
        assertEquals(Map.of(first, 5L, partition(1), 5L), commits());
        send(0, numbers(20, 25));
        send(1, numbers(25, 30));
        assertEquals(GroupState.STABLE, describeGroup().groupState());
        // A rebalance would reach the members with their next heartbeats.
        var end = Instant.now().plusMillis(1500);
        pollUntil(() -> Instant.now().isAfter(end), a, b);
        send(0, List.of("30"));
        send(1, List.of("31"));
        Supplier<List<String>> values = () -> Stream.concat(a.values.stream(), b.values.stream()).sorted().toList();
        pollUntil(() -> values.get().containsAll(numbers(30, 32)), a, b);
        assertEquals(numbers(10, 32), values.get());
        assertEquals(before, List.of(a.client.groupMetadata(), b.client.groupMetadata()));
        assertEquals(List.of(Set.of(), Set.of()), List.of(a.revoked, b.revoked));
    }

    @Test
    void aShareGroupsAcksOutliveTheBroker() throws Exception {
        create(1);
        configureGroup("share.auto.offset.reset=earliest", "share.heartbeat.interval.ms=500");
        send(0, numbers(0, 4));
        var before = shareConsumer(EXPLICIT);
        var records = acquire(before);
        before.acknowledge(records.get(0), AcknowledgeType.ACCEPT);
        before.acknowledge(records.get(1), AcknowledgeType.RELEASE);
        before.acknowledge(records.get(2), AcknowledgeType.REJECT);
        before.acknowledge(records.get(3), AcknowledgeType.ACCEPT);
        commitAcks(before);
        before.close();

        assertEquals(200, restartBroker().get().statusCode());
        var after = shareConsumer();
        assertEquals(List.of("1"), values(acquire(after)));
        send(0, List.of("4"));
        assertEquals(List.of("4"), values(acquire(after)));
    }

    @Test
    void anOpenTransactionOutlivesTheBroker() throws Exception {
        create(1);
        var producer = producer("transactional.id=" + unique());
        producer.initTransactions();
        producer.beginTransaction();
        producer.send(new ProducerRecord<>(topic, "aborted")).get();
        producer.abortTransaction();
        producer.beginTransaction();
        producer.send(new ProducerRecord<>(topic, "0")).get();

        assertEquals(200, restartBroker().get().statusCode());
        producer.send(new ProducerRecord<>(topic, "1"));
        producer.commitTransaction();
        assertEquals(numbers(0, 2), values(reader(0, "isolation.level=read_committed"), 2));
    }

    private static Future<HttpResponse<String>> restartBroker() {
        var post = HttpRequest.newBuilder(URI.create(variable("BROKER_RESTART_URL")))
                .POST(HttpRequest.BodyPublishers.noBody()).build();
        return HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build()
                .sendAsync(post, HttpResponse.BodyHandlers.ofString());
    }

    /** Sends the next numbers, paced so that a batch is nearly always on its way. */
    private void stream(KafkaProducer<String, String> producer, List<Future<RecordMetadata>> answers,
            BooleanSupplier enough) throws InterruptedException {
        while (!enough.getAsBoolean()) {
            answers.add(producer.send(new ProducerRecord<>(topic, Integer.toString(10 + answers.size()))));
            Thread.sleep(1);
        }
    }
}
