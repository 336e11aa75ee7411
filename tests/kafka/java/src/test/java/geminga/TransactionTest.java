package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.ListTransactionsOptions;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.TransactionDescription;
import org.apache.kafka.clients.admin.TransactionListing;
import org.apache.kafka.clients.admin.TransactionState;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.InvalidRegularExpression;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.errors.TimeoutException;
import org.apache.kafka.common.errors.TransactionalIdNotFoundException;
import org.junit.jupiter.api.Test;

/** Java's producer uses version 2 of transactions, in which a send adds its partition. */
class TransactionTest extends Suite {
    private final String id = unique();

    private KafkaProducer<String, String> begun() {
        var producer = producer("transactional.id=" + id);
        producer.initTransactions();
        producer.beginTransaction();
        return producer;
    }

    private void send(KafkaProducer<String, String> producer, String value) throws Exception {
        producer.send(new ProducerRecord<>(topic, 0, null, value)).get();
    }

    private KafkaConsumer<String, String> committedReader() {
        return reader(0, "isolation.level=read_committed", "auto.offset.reset=none");
    }

    private TransactionDescription describe() throws Exception {
        return admin.describeTransactions(List.of(id)).description(id).get();
    }

    @Test
    void eachTransactionHasItsOwnEpochAndOutcome() throws Exception {
        create(1);
        var producer = begun();
        for (var value : numbers(0, 6)) {
            send(producer, value);
            if (Integer.parseInt(value) % 2 == 0) {
                producer.commitTransaction();
            } else {
                producer.abortTransaction();
            }
            producer.beginTransaction();
        }
        assertEquals(6, describe().producerEpoch());
        assertEquals(List.of("0", "2", "4"), values(committedReader(), 3));
        assertEquals(numbers(0, 6), values(reader(0), 6));
    }

    @Test
    void aReaderReachesTheEndOfAPartitionThatHasOnlyAbortedRecords() throws Exception {
        create(1);
        var producer = begun();
        send(producer, "aborted");
        producer.abortTransaction();
        var reader = committedReader();
        eventually(true, () -> {
            assertTrue(reader.poll(TICK).isEmpty());
            return reader.position(first) == offset(first, OffsetSpec.latest());
        });
    }

    @Test
    void aGroupsNextOwnerWaitsForAPendingOffset() throws Exception {
        create(1);
        var member = new Member("enable.auto.commit=false");
        settle(1, member);
        var producer = begun();
        producer.sendOffsetsToTransaction(Map.of(first, new OffsetAndMetadata(7)), member.client.groupMetadata());
        var next = consumer(with(Map.of(), "group.id=" + group));
        assertThrows(TimeoutException.class, () -> next.committed(Set.of(first), Duration.ofSeconds(2)));
        producer.commitTransaction();
        assertEquals(7, next.committed(Set.of(first)).get(first).offset());
    }

    @Test
    void aMemberOfAnEarlierGenerationCannotCommit() throws Exception {
        create(2);
        var member = new Member("enable.auto.commit=false");
        settle(2, member);
        var stale = member.client.groupMetadata();
        settle(1, member, new Member("enable.auto.commit=false"));
        var producer = begun();
        assertThrows(CommitFailedException.class,
                () -> producer.sendOffsetsToTransaction(Map.of(first, new OffsetAndMetadata(7)), stale));
    }

    @Test
    void anAdminSeesAnOpenTransactionAndEndsIt() throws Exception {
        create(1);
        refused(TransactionalIdNotFoundException.class, admin.describeTransactions(List.of(id)).description(id));
        var producer = begun();
        assertEquals(TransactionState.EMPTY, describe().state());
        send(producer, "open");
        var described = describe();
        assertEquals(List.of(TransactionState.ONGOING, Set.of(first), 60_000L),
                List.of(described.state(), described.topicPartitions(), described.transactionTimeoutMs()));
        var state = admin.describeProducers(List.of(first)).partitionResult(first).get().activeProducers().get(0);
        assertEquals(List.of(described.producerId(), OptionalLong.of(0)),
                List.of(state.producerId(), state.currentTransactionStartOffset()));
        var open = new ListTransactionsOptions()
                .filterStates(List.of(TransactionState.ONGOING)).filterProducerIds(List.of(state.producerId()));
        assertEquals(List.of(id),
                admin.listTransactions(open).all().get().stream().map(TransactionListing::transactionalId).toList());
        for (var pattern : List.of(id.substring(0, id.length() - 1) + ".", id.substring(1))) {
            var matching = admin.listTransactions(new ListTransactionsOptions().filterOnTransactionalIdPattern(pattern));
            assertEquals(pattern.endsWith("."),
                    matching.all().get().stream().anyMatch(one -> one.transactionalId().equals(id)));
        }
        var invalid = admin.listTransactions(new ListTransactionsOptions().filterOnTransactionalIdPattern("(x"));
        assertInstanceOf(InvalidRegularExpression.class,
                assertThrows(ExecutionException.class, () -> invalid.all().get()).getCause());

        admin.fenceProducers(List.of(id)).all().get();
        assertTrue(admin.listTransactions(open).all().get().isEmpty());
        assertFalse(describe().topicPartitions().contains(first));
        assertThrows(ProducerFencedException.class, producer::commitTransaction);
        send(0, List.of("later"));
        assertEquals(List.of("later"), values(committedReader(), 1));
    }
}
