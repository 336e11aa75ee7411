package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.ListGroupsOptions;
import org.apache.kafka.clients.admin.ListShareGroupOffsetsSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.admin.ShareGroupDescription;
import org.apache.kafka.clients.admin.ShareMemberDescription;
import org.apache.kafka.clients.admin.SharePartitionOffsetInfo;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.errors.GroupNotEmptyException;
import org.apache.kafka.common.errors.InconsistentGroupProtocolException;
import org.apache.kafka.common.errors.InvalidRecordStateException;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Share groups (KIP-932), whose consumers lock and acknowledge single records. */
class ShareGroupTest extends Suite {
    private static final String RECORD_LIMIT = "share.acquire.mode=record_limit";

    @BeforeEach
    void createTopic() throws Exception {
        create(1);
        configureGroup("share.heartbeat.interval.ms=500");
    }

    @Test
    void moreConsumersThanPartitionsDivideTheRecords() throws Exception {
        // The client sometimes fetches once more than it is polled.
        fill(30);
        var consumers = Stream.generate(() -> shareConsumer(RECORD_LIMIT, "max.poll.records=3")).limit(3).toList();
        var held = new ArrayList<String>();
        for (var consumer : consumers) {
            var records = acquire(consumer);
            assertEquals(3, records.size());
            held.addAll(values(records));
        }
        assertEquals(9, Set.copyOf(held).size());
        consumers.forEach(Suite::commitAcks);
    }

    @Test
    void theRecordLimitSplitsABatch() throws Exception {
        fill(5);
        var consumer = shareConsumer(RECORD_LIMIT, "max.poll.records=2");
        for (var expected : List.of(numbers(0, 2), numbers(2, 4), numbers(4, 5))) {
            assertEquals(expected.stream().map(value -> value + "#1").toList(), deliveries(acquire(consumer)));
        }
    }

    @Test
    void aNewGroupStartsAtTheLatestOffset() throws Exception {
        send(0, List.of("old"));
        var consumer = shareConsumer();
        var producer = producer();
        var records = new ArrayList<ConsumerRecord<String, String>>();
        // A client cannot see the moment at which the broker picks the start offset.
        eventually(true, () -> {
            producer.send(new ProducerRecord<>(topic, "new")).get();
            consumer.poll(TICK).forEach(records::add);
            return !records.isEmpty();
        });
        assertEquals(Set.of("new"), Set.copyOf(values(records)));
    }

    @Test
    void theNextPollAcceptsRecordsImplicitly() throws Exception {
        fill(3);
        var consumer = shareConsumer();
        var accepted = new HashSet<Long>();
        consumer.setAcknowledgementCommitCallback((offsets, failure) -> {
            if (failure == null) {
                offsets.values().forEach(accepted::addAll);
            }
        });
        assertEquals(numbers(0, 3), values(acquire(consumer)));
        eventually(Set.of(0L, 1L, 2L), () -> {
            assertEquals(0, consumer.poll(TICK).count());
            return accepted;
        });
        consumer.close();
        onlyANewRecordReaches(shareConsumer());
    }

    @Test
    void ofAcceptedReleasedAndRejectedRecordsOnlyTheReleasedReturn() throws Exception {
        fill(3);
        var consumer = shareConsumer(EXPLICIT);
        var records = acquire(consumer);
        consumer.acknowledge(records.get(0), AcknowledgeType.ACCEPT);
        consumer.acknowledge(records.get(1), AcknowledgeType.RELEASE);
        consumer.acknowledge(records.get(2), AcknowledgeType.REJECT);
        commitAcks(consumer);
        var again = acquire(consumer);
        assertEquals(List.of("1#2"), deliveries(again));
        again.forEach(consumer::acknowledge);
        onlyANewRecordReaches(consumer);
    }

    @Test
    void aReleasedRecordIsDeliveredFiveTimesAtMost() throws Exception {
        fill(1);
        var consumer = shareConsumer(EXPLICIT);
        for (int count = 1; count <= 5; count++) {
            var records = acquire(consumer);
            assertEquals(List.of("0#" + count), deliveries(records));
            consumer.acknowledge(records.get(0), AcknowledgeType.RELEASE);
            commitAcks(consumer);
        }
        onlyANewRecordReaches(consumer);
    }

    @Test
    void anExpiredLockPassesTheRecordOnAndTheLateAckIsRefused() throws Exception {
        configureGroup("share.record.lock.duration.ms=2000");
        fill(1);
        var slow = shareConsumer(EXPLICIT);
        var record = acquire(slow).get(0);
        var other = shareConsumer();
        // The slow client may have fetched the record once more without being polled.
        assertTrue(Set.of(List.of("0#2"), List.of("0#3")).contains(deliveries(acquire(other))));
        slow.acknowledge(record);
        assertInstanceOf(InvalidRecordStateException.class, slow.commitSync().values().iterator().next().orElseThrow());
        commitAcks(other);
    }

    @Test
    void aRecordThatFailsItsWholeBatchDoesNotTakeTheOthersWithIt() throws Exception {
        fill(10);
        var consumer = shareConsumer(EXPLICIT);
        var done = new ArrayList<String>();
        while (done.size() < 9) {
            var records = acquire(consumer);
            var fails = values(records).contains("0");
            records.forEach(one -> consumer.acknowledge(one, fails ? AcknowledgeType.RELEASE : AcknowledgeType.ACCEPT));
            commitAcks(consumer);
            done.addAll(fails ? List.of() : values(records));
        }
        assertEquals(numbers(1, 10), done.stream().sorted().toList());
        assertTrue(admin.listTopics().names().get().stream().noneMatch(name -> name.startsWith(topic + "-")));
    }

    @Test
    void recordsThatAreDeletedWhileLockedCanBeAcknowledged() throws Exception {
        fill(9);
        var consumer = shareConsumer(EXPLICIT);
        var records = acquire(consumer);
        admin.deleteRecords(Map.of(first, RecordsToDelete.beforeOffset(4))).all().get();
        records.forEach(consumer::acknowledge);
        commitAcks(consumer);
    }

    @Test
    void aRenewedLockOutlastsItsDuration() throws Exception {
        configureGroup("share.record.lock.duration.ms=3000");
        fill(1);
        var holder = shareConsumer(EXPLICIT);
        var other = shareConsumer();
        var records = acquire(holder);
        assertEquals(Optional.of(3000), holder.acquisitionLockTimeoutMs());
        for (var end = Instant.now().plusMillis(4500); Instant.now().isBefore(end); ) {
            holder.acknowledge(records.get(0), AcknowledgeType.RENEW);
            commitAcks(holder);
            assertEquals(0, other.poll(Duration.ofMillis(300)).count());
            // The client hands a renewed record to the application again.
            records = acquire(holder);
            assertEquals(List.of("0#1"), deliveries(records));
        }
        holder.acknowledge(records.get(0));
        commitAcks(holder);
    }

    @Test
    void aClosingConsumerReleasesWhatItHolds() throws Exception {
        // The lock outlasts the test's deadline, so its expiry cannot be what releases the records.
        configureGroup("share.record.lock.duration.ms=60000");
        fill(2);
        var closing = shareConsumer(EXPLICIT);
        closing.acknowledge(acquire(closing).get(0));
        closing.close();
        assertEquals(List.of("1#2"), deliveries(acquire(shareConsumer())));
    }

    @ParameterizedTest
    @ValueSource(strings = {"none", "gzip", "snappy", "lz4", "zstd"})
    void recordsArriveIntact(String codec) throws Exception {
        configureGroup("share.auto.offset.reset=earliest");
        var headers = new RecordHeaders().add("a", new byte[] {-1, 0}).add("a", null).add("b", new byte[0]);
        var sent = List.of(
                new ProducerRecord<>(topic, 0, 1_000L, "key", "value".repeat(200), headers),
                new ProducerRecord<String, String>(topic, 0, 3_000L, "tombstone", null),
                new ProducerRecord<String, String>(topic, 0, 2_000L, null, ""));
        send(sent, "compression.type=" + codec);
        var records = acquire(shareConsumer());
        assertEquals(offsets(0, 3), records.stream().map(ConsumerRecord::offset).toList());
        assertEquals(sent, records.stream().map(one -> new ProducerRecord<>(
                one.topic(), one.partition(), one.timestamp(), one.key(), one.value(), one.headers())).toList());
    }

    @Test
    void aGroupIsDescribedListedByTypeAndDeleted() throws Exception {
        fill(1);
        var consumer = shareConsumer("client.id=watched");
        acquire(consumer);
        var description = describe();
        assertEquals(GroupState.STABLE, description.groupState());
        assertEquals(List.of("watched"), description.members().stream().map(ShareMemberDescription::clientId).toList());
        assertEquals(Set.of(first), description.members().iterator().next().assignment().topicPartitions());
        assertTrue(isListed(ListGroupsOptions.forShareGroups()));
        assertFalse(isListed(ListGroupsOptions.forConsumerGroups()));
        refused(GroupNotEmptyException.class, admin.deleteShareGroups(List.of(group)).all());

        leave(consumer);
        admin.deleteShareGroups(List.of(group)).all().get();
        assertFalse(isListed(new ListGroupsOptions()));
        refused(GroupIdNotFoundException.class, admin.describeShareGroups(List.of(group)).all());
        refused(GroupIdNotFoundException.class, admin.deleteShareGroups(List.of(group)).all());
    }

    @Test
    void anAdminMovesAndDeletesOffsetsOnlyWhileTheGroupIsEmpty() throws Exception {
        fill(10);
        var consumer = shareConsumer();
        assertEquals(numbers(0, 10), values(acquire(consumer)));
        commitAcks(consumer);
        eventually(Optional.of(0L), () -> progress().flatMap(SharePartitionOffsetInfo::lag));
        refused(GroupNotEmptyException.class, admin.alterShareGroupOffsets(group, Map.of(first, 7L)).all());
        refused(GroupNotEmptyException.class, admin.deleteShareGroupOffsets(group, Set.of(topic)).all());

        leave(consumer);
        admin.alterShareGroupOffsets(group, Map.of(first, 7L)).all().get();
        eventually(Optional.of(7L), () -> progress().map(SharePartitionOffsetInfo::startOffset));
        assertEquals(Optional.of(3L), progress().orElseThrow().lag());
        var rewound = shareConsumer();
        assertEquals(List.of("7#1", "8#1", "9#1"), deliveries(acquire(rewound)));
        commitAcks(rewound);

        leave(rewound);
        admin.deleteShareGroupOffsets(group, Set.of(topic)).all().get();
        eventually(Optional.empty(), this::progress);
        assertEquals(numbers(0, 10), values(acquire(shareConsumer())));
    }

    @Test
    void aShareConsumerCannotJoinAConsumerGroup() throws Exception {
        settle(1, new Member());
        var consumer = shareConsumer();
        assertThrows(GroupIdNotFoundException.class, () -> acquire(consumer));
        refused(GroupIdNotFoundException.class, admin.describeShareGroups(List.of(group)).all());
    }

    @Test
    void consumersCannotJoinAShareGroup() throws Exception {
        fill(1);
        acquire(shareConsumer());
        assertThrows(InconsistentGroupProtocolException.class, () -> pollUntil(() -> false, new Member()));
        assertThrows(GroupIdNotFoundException.class, () -> pollUntil(() -> false, new Member(NEW_PROTOCOL)));
        refused(GroupIdNotFoundException.class, admin.describeConsumerGroups(List.of(group)).all());
    }

    /** Sends one batch of numbers, and has the group start at the earliest offset. */
    private void fill(int count) throws Exception {
        configureGroup("share.auto.offset.reset=earliest");
        send(0, numbers(0, count));
    }

    /** Any older record that was still available would arrive before the new record, or with it. */
    private void onlyANewRecordReaches(KafkaShareConsumer<String, String> consumer) throws Exception {
        send(0, List.of("new"));
        assertEquals(List.of("new#1"), deliveries(acquire(consumer)));
    }

    /** Writes each record as VALUE#DELIVERY_COUNT. */
    private static List<String> deliveries(List<ConsumerRecord<String, String>> records) {
        return records.stream().map(one -> one.value() + "#" + one.deliveryCount().orElseThrow()).toList();
    }

    private void leave(KafkaShareConsumer<String, String> lastConsumer) throws Exception {
        lastConsumer.close();
        eventually(GroupState.EMPTY, () -> describe().groupState());
    }

    private ShareGroupDescription describe() throws Exception {
        return admin.describeShareGroups(List.of(group)).all().get().get(group);
    }

    private Optional<SharePartitionOffsetInfo> progress() throws Exception {
        var listing = admin.listShareGroupOffsets(Map.of(group, new ListShareGroupOffsetsSpec()));
        return Optional.ofNullable(listing.partitionsToOffsetInfo(group).get().get(first));
    }
}
