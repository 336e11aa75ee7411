package geminga;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.InvalidRecordException;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.apache.kafka.common.record.TimestampType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class ProduceTest extends Suite {
    @ParameterizedTest
    @ValueSource(strings = {"0", "1", "all"})
    void everyKindOfAckStoresInOrder(String acks) throws Exception {
        create(1);
        var answered = send(0, numbers(0, 200), "acks=" + acks, "batch.size=256");
        assertEquals(acks.equals("0") ? Collections.nCopies(200, -1L) : offsets(0, 200), answered);
        assertEquals(numbers(0, 200), values(reader(0), 200));
    }

    @ParameterizedTest
    @ValueSource(strings = {"gzip", "snappy", "lz4", "zstd"})
    void aCompressedBatchComesBackCompressed(String codec) throws Exception {
        create(1);
        var values = numbers(0, 200).stream().map(number -> number + "x".repeat(1000)).toList();
        assertEquals(offsets(0, 200), send(0, values, "compression.type=" + codec, "batch.size=500000"));
        var reader = reader(0);
        assertEquals(values, values(reader, 200));
        assertTrue(metric(reader.metrics(), "incoming-byte-total") < 50_000);
    }

    @Test
    void nullIsNotEmpty() throws Exception {
        create(1);
        var pairs = List.of(Arrays.asList("k", null), Arrays.asList(null, "v"),
                Arrays.<String>asList(null, null), List.of("", ""));
        send(pairs.stream().map(pair -> new ProducerRecord<>(topic, pair.get(0), pair.get(1))).toList());
        assertEquals(pairs, read(reader(0), 4).stream().map(one -> Arrays.asList(one.key(), one.value())).toList());
    }

    @Test
    void headersAndTheTimestampAreKept() throws Exception {
        create(1);
        long time = System.currentTimeMillis() - 60_000;
        var record = new ProducerRecord<>(topic, 0, time, "key", "value");
        record.headers().add("twice", new byte[] {1}).add("null", null).add("empty", new byte[0])
                .add("größe", new byte[] {-1, 0, -2}).add("twice", new byte[] {2});
        assertEquals(time, send(List.of(record)).get(0).timestamp());
        var got = read(reader(0), 1).get(0);
        assertArrayEquals(record.headers().toArray(), got.headers().toArray());
        assertEquals(time, got.timestamp());
        assertEquals(TimestampType.CREATE_TIME, got.timestampType());
    }

    @Test
    void aRecordIsWhereItsAnswerSays() throws Exception {
        create(4);
        var answers = send(numbers(0, 100).stream().map(key -> new ProducerRecord<>(topic, key, "")).toList());
        var reader = consumer(with(Map.of(), "auto.offset.reset=earliest"));
        reader.assign(IntStream.range(0, 4).mapToObj(this::partition).toList());
        for (var record : read(reader, 100)) {
            var answer = answers.set(Integer.parseInt(record.key()), null);
            assertEquals(answer.partition(), record.partition());
            assertEquals(answer.offset(), record.offset());
        }
    }

    @Test
    void theFirstSendCreatesATopic() throws Exception {
        assertEquals(0, producer().send(new ProducerRecord<>(topic, "hello")).get().offset());
        assertEquals(1, describeTopic().partitions().size());
        assertEquals(List.of("hello"), values(reader(0), 1));
    }

    @Test
    void aProducerGoesOnAfterARecordThatIsTooLarge() throws Exception {
        create(1);
        var producer = producer("max.request.size=20000000");
        refused(RecordTooLargeException.class, producer.send(new ProducerRecord<>(topic, "x".repeat(6 << 20))));
        assertEquals(0, producer.send(new ProducerRecord<>(topic, "small")).get().offset());
    }

    @Test
    void aCompactedTopicNeedsKeys() throws Exception {
        create(1, Map.of("cleanup.policy", "compact"));
        var producer = producer();
        refused(InvalidRecordException.class, producer.send(new ProducerRecord<>(topic, "no key")));
        assertEquals(0, producer.send(new ProducerRecord<>(topic, "key", "value")).get().offset());
    }
}
