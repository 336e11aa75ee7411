package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.OffsetOutOfRangeException;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

class FetchTest extends Suite {
    @Test
    void aConsumerOfManyIdlePartitionsGetsShortAnswersAndEveryRecord() throws Exception {
        int count = 200;
        create(count);
        var reader = consumer(with(Map.of(), "auto.offset.reset=earliest", "fetch.max.wait.ms=50"));
        reader.assign(IntStream.range(0, count).mapToObj(this::partition).toList());
        for (int index : List.of(0, count - 1, 77, 0)) {
            send(index, List.of("to " + index));
            assertEquals(List.of("to " + index), values(reader, 1));
        }

        // Without a fetch session, each idle partition adds over 30 bytes to an answer.
        eventually(true, () -> {
            double bytes = metric(reader.metrics(), "incoming-byte-total");
            double goal = metric(reader.metrics(), "response-total") + 20;
            eventually(true, () -> {
                assertEquals(0, reader.poll(TICK).count());
                return metric(reader.metrics(), "response-total") >= goal;
            });
            return metric(reader.metrics(), "incoming-byte-total") - bytes < 20 * 100;
        });
    }

    @Test
    void aLongPollIsHeldUntilARecordComes() throws Exception {
        create(1);
        // Longer than the deadline of a read, so only the record can end the wait.
        var reader = reader(0, "fetch.max.wait.ms=60000", "request.timeout.ms=70000");
        assertTrue(reader.poll(Duration.ofSeconds(1)).isEmpty());
        assertEquals(0, metric(reader.metrics(), "fetch-total"));
        send(0, List.of("wake"));
        assertEquals(List.of("wake"), values(reader, 1));
    }

    @Test
    void lessThanTheMinimumComesWhenTheWaitEnds() throws Exception {
        create(1);
        send(0, List.of("little"));
        var reader = reader(0, "fetch.min.bytes=100000", "fetch.max.wait.ms=1000");
        long start = System.nanoTime();
        assertEquals(List.of("little"), values(reader, 1));
        assertTrue(Duration.ofNanos(System.nanoTime() - start).toMillis() >= 950);
    }

    @ParameterizedTest
    @CsvSource({"fetch.max.bytes=2500, 2", "max.partition.fetch.bytes=2500, 2",
        "fetch.max.bytes=100, 1", "max.partition.fetch.bytes=100, 1"})
    void aFetchKeepsToItsLimitButBringsAtLeastOneBatch(String limit, int most) throws Exception {
        create(1);
        var values = numbers(0, 10).stream().map(number -> number.repeat(1000)).toList();
        send(0, values, "batch.size=0");
        var reader = reader(0, limit);
        // A poll hands over what one fetch has brought. A fetch may bring less than its limit, rather than wait for the disk.
        int largest = 0;
        for (int next = 0; next < 10; ) {
            var fetched = values(reader, 1);
            assertEquals(values.subList(next, next + fetched.size()), fetched);
            next += fetched.size();
            largest = Math.max(largest, fetched.size());
        }
        assertEquals(most, largest);
    }

    @ParameterizedTest
    @ValueSource(strings = {"none", "zstd"})
    void aSeekLandsInsideABatch(String codec) throws Exception {
        create(1);
        send(0, numbers(0, 50), "compression.type=" + codec);
        send(0, numbers(50, 100), "compression.type=" + codec);
        var reader = reader(0, "fetch.max.wait.ms=50");
        for (int offset : new int[] {73, 17, 99, 49, 50}) {
            reader.seek(first, offset);
            assertEquals(numbers(offset, 100), values(reader, 100 - offset));
        }
    }

    @Test
    void anOffsetPastTheEndIsOutOfRange() throws Exception {
        create(1);
        send(0, numbers(0, 3));
        var strict = reader(4, "auto.offset.reset=none");
        assertThrows(OffsetOutOfRangeException.class, () -> strict.poll(DEADLINE));
        assertEquals(numbers(0, 3), values(reader(4, "auto.offset.reset=earliest"), 3));
    }

    @Test
    void readCommittedSeesPlainRecords() throws Exception {
        create(1);
        send(0, numbers(0, 3));
        var reader = reader(0, "isolation.level=read_committed");
        assertEquals(Map.of(first, 3L), reader.endOffsets(List.of(first)));
        assertEquals(numbers(0, 3), values(reader, 3));
    }

    @ParameterizedTest
    @ValueSource(strings = {"none", "lz4"})
    void offsetsAreFoundByTime(String codec) throws Exception {
        create(1);
        long start = System.currentTimeMillis() - 60_000;
        var records = IntStream.range(0, 10)
                .mapToObj(index -> new ProducerRecord<>(topic, 0, start + 100L * index, "", "")).toList();
        send(records.subList(0, 5), "compression.type=" + codec);
        send(records.subList(5, 10), "compression.type=" + codec);
        var reader = reader(0);
        Map.of(-1000, 0, 0, 0, 200, 2, 201, 3, 450, 5, 900, 9).forEach((after, offset) -> {
            var found = reader.offsetsForTimes(Map.of(first, start + after)).get(first);
            assertEquals((long) offset, found.offset());
            assertEquals(start + 100L * offset, found.timestamp());
        });
        assertNull(reader.offsetsForTimes(Map.of(first, start + 901)).get(first));
        assertEquals(Map.of(first, 0L), reader.beginningOffsets(List.of(first)));
        assertEquals(Map.of(first, 10L), reader.endOffsets(List.of(first)));
    }
}
