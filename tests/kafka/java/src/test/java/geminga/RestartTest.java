package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.function.BooleanSupplier;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.GroupState;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.parallel.Isolated;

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

        // A member that has to join again goes back to its commit, so it may see a record twice.
        pollUntil(() -> member.values.contains(Integer.toString(total - 1)), member);
        assertTrue(new HashSet<>(member.values).containsAll(numbers(10, total)));
    }

    @Test
    void membersThatOutliveTheBrokerCommitAndRepeatNothing() throws Exception {
        create(2);
        // They commit only in a rebalance, or when told to.
        var a = new Member("auto.commit.interval.ms=600000");
        var b = new Member("auto.commit.interval.ms=600000", "group.instance.id=b");
        settle(1, a, b);
        send(0, numbers(10, 15));
        send(1, numbers(15, 20));
        pollUntil(() -> a.values.size() + b.values.size() >= 10, a, b);

        assertEquals(200, restartBroker().get().statusCode());
        a.client.commitSync();
        send(0, numbers(20, 25));
        send(1, numbers(25, 30));
        pollUntil(() -> describeGroup().groupState() == GroupState.STABLE, a, b);
        settle(1, a, b);
        send(0, List.of("30"));
        send(1, List.of("31"));
        Supplier<List<String>> values = () -> Stream.concat(a.values.stream(), b.values.stream()).sorted().toList();
        pollUntil(() -> values.get().containsAll(numbers(30, 32)), a, b);
        assertEquals(numbers(10, 32), values.get());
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
