package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.ListGroupsOptions;
import org.apache.kafka.clients.admin.MemberToRemove;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RemoveMembersFromConsumerGroupOptions;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.GroupType;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.GroupNotEmptyException;
import org.apache.kafka.common.errors.GroupSubscribedToTopicException;
import org.apache.kafka.common.errors.InvalidRegularExpression;
import org.apache.kafka.common.errors.UnknownMemberIdException;
import org.apache.kafka.common.errors.UnreleasedInstanceIdException;
import org.apache.kafka.common.errors.UnsupportedAssignorException;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Groups with `group.protocol=consumer` (KIP-848), in which the broker assigns the partitions. */
class ConsumerProtocolTest extends Suite {
    private static final String MANUAL = "enable.auto.commit=false";

    @BeforeEach
    void shortenHeartbeats() throws Exception {
        configureGroup("consumer.heartbeat.interval.ms=500");
    }

    @ParameterizedTest
    @ValueSource(strings = {"uniform", "range"})
    void membersSpreadPartitionsAndTakeOverFromOneThatLeaves(String assignor) throws Exception {
        create(4);
        var a = new Member(NEW_PROTOCOL, "group.remote.assignor=" + assignor);
        settle(4, a);
        var b = new Member(NEW_PROTOCOL, "group.remote.assignor=" + assignor);
        settle(2, a, b);
        assertEquals(b.client.assignment(), a.revoked);
        assertEquals(assignor, describeGroup().partitionAssignor());
        sendToEach(0, 4);
        pollUntil(() -> a.values.size() >= 2 && b.values.size() >= 2, a, b);

        b.client.close();
        settle(4, a);
        sendToEach(4, 8);
        pollUntil(() -> a.values.containsAll(numbers(4, 8)), a);
        assertEquals(numbers(0, 8), received(List.of(a, b)));
    }

    @Test
    void theRangeAssignorGivesAMemberTheSamePartitionsOfEachTopic() throws Exception {
        create(3);
        var other = unique();
        admin.createTopics(List.of(new NewTopic(other, 3, (short) 1))).all().get();
        var a = new Member(NEW_PROTOCOL, "group.remote.assignor=range");
        var b = new Member(NEW_PROTOCOL, "group.remote.assignor=range");
        Stream.of(a, b).forEach(member -> member.client.subscribe(List.of(topic, other)));
        pollUntil(() -> a.owned() * b.owned() == 2 * 4 && a.generation() == b.generation(), a, b);
        assertEquals(a.owned() / 2, a.client.assignment().stream().map(TopicPartition::partition).distinct().count());
    }

    @Test
    void anUnknownAssignorIsRefused() throws Exception {
        create(1);
        var member = new Member(NEW_PROTOCOL, "group.remote.assignor=no-such");
        assertThrows(UnsupportedAssignorException.class, () -> pollUntil(() -> false, member));
    }

    @Test
    void aPatternMatchesWholeNamesAndTopicsThatAreCreatedLater() throws Exception {
        create(1);
        var member = new Member(NEW_PROTOCOL);
        member.client.unsubscribe();
        member.client.subscribe(new SubscriptionPattern(topic + "(-\\d)?"));
        settle(1, member);
        var later = Stream.of(topic + "-1x", "x" + topic, topic + "-1").map(name -> new NewTopic(name, 1, (short) 1));
        admin.createTopics(later.toList()).all().get();
        settle(2, member);
        assertEquals(Set.of(first, new TopicPartition(topic + "-1", 0)), member.client.assignment());
    }

    @Test
    void anInvalidPatternIsRefused() {
        var consumer = consumer(with(Map.of(), NEW_PROTOCOL, "group.id=" + group));
        consumer.subscribe(new SubscriptionPattern("(unclosed"));
        assertThrows(InvalidRegularExpression.class, () -> eventually(1, () -> consumer.poll(TICK).count()));
    }

    @Test
    void addedPartitionsAreAssignedAndThoseOfADeletedTopicAreRevoked() throws Exception {
        create(1);
        var member = new Member(NEW_PROTOCOL, MANUAL, "allow.auto.create.topics=false");
        settle(1, member);
        admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(3))).all().get();
        settle(3, member);
        assertEquals(Set.of(), member.revoked);
        admin.deleteTopics(List.of(topic)).all().get();
        settle(0, member);
    }

    @Test
    void aStaticMemberRestartsWithoutMovingPartitions() throws Exception {
        create(4);
        var staying = new Member(NEW_PROTOCOL, "group.instance.id=a");
        var going = new Member(NEW_PROTOCOL, "group.instance.id=b");
        settle(2, staying, going);
        var owned = Set.copyOf(going.client.assignment());
        int epoch = staying.generation();
        staying.revoked.clear();

        going.client.close();
        assertEquals(2, describeGroup().members().size());
        var back = new Member(NEW_PROTOCOL, "group.instance.id=b");
        settle(2, staying, back);
        assertEquals(owned, back.client.assignment());
        assertEquals(epoch, back.generation());
        assertEquals(Set.of(), staying.revoked);
    }

    @Test
    void anInstanceIdThatIsInUseIsRefusedAndItsHolderStays() throws Exception {
        create(1);
        var holder = new Member(NEW_PROTOCOL, "group.instance.id=one");
        settle(1, holder);
        var twin = new Member(NEW_PROTOCOL, "group.instance.id=one");
        assertThrows(UnreleasedInstanceIdException.class, () -> pollUntil(() -> false, twin));
        holder.client.commitSync(Map.of(first, new OffsetAndMetadata(3)));
        assertEquals(Map.of(first, 3L), commits());
    }

    @Test
    void anAdminRemovesAStaticMember() throws Exception {
        create(2);
        var a = new Member(NEW_PROTOCOL);
        var b = new Member(NEW_PROTOCOL, "group.instance.id=b");
        settle(1, a, b);
        b.client.close();
        var removal = new RemoveMembersFromConsumerGroupOptions(List.of(new MemberToRemove("b")));
        admin.removeMembersFromConsumerGroup(group, removal).all().get();
        settle(2, a);
    }

    @Test
    void aStaticMemberThatStaysAwayExpiresAfterItsSession() throws Exception {
        create(2);
        configureGroup("consumer.session.timeout.ms=6000");
        var a = new Member(NEW_PROTOCOL);
        var b = new Member(NEW_PROTOCOL, "group.instance.id=b");
        settle(1, a, b);
        var silentSince = Instant.now();
        b.client.close();
        settle(2, a);
        assertTrue(Duration.between(silentSince, Instant.now()).toSeconds() >= 4, "the member expired early");
        assertEquals(1, describeGroup().members().size());
    }

    @Test
    void aPartitionIsWithheldUntilItsOwnerHasRevokedIt() throws Exception {
        create(2);
        var a = new Member(NEW_PROTOCOL);
        settle(2, a);
        // The first member sends heartbeats, but revokes nothing while it is not polled.
        var b = new Member(NEW_PROTOCOL);
        pollUntil(() -> describeGroup().members().size() == 2, b);
        var end = Instant.now().plusSeconds(2);
        pollUntil(() -> Instant.now().isAfter(end), b);
        assertEquals(0, b.owned());
        assertEquals(GroupState.RECONCILING, describeGroup().groupState());
        settle(1, a, b);
    }

    @Test
    void aPartitionNeverHasTwoOwnersWhileMembersComeAndGo() throws Exception {
        create(12);
        var owners = new HashMap<TopicPartition, Member>();
        var conflicts = new ArrayList<TopicPartition>();
        var members = new ArrayList<Member>();
        for (int round = 0; round < 10; round++) {
            var member = new Member(NEW_PROTOCOL);
            member.client.subscribe(List.of(topic), new ConsumerRebalanceListener() {
                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
                    partitions.stream().filter(one -> owners.put(one, member) != null).forEach(conflicts::add);
                }

                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                    partitions.forEach(one -> owners.remove(one, member));
                }
            });
            // The newest member is polled first, and the next change comes before the group has settled.
            members.add(0, member);
            pollUntil(() -> member.owned() > 0, members.toArray(Member[]::new));
            if (members.size() > 4) {
                members.remove(1 + round % 4).client.close();
            }
        }
        settle(3, members.toArray(Member[]::new));
        pollUntil(() -> owners.size() == 12, members.toArray(Member[]::new));
        assertEquals(List.of(), conflicts);
    }

    @ParameterizedTest
    @ValueSource(classes = {RangeAssignor.class, CooperativeStickyAssignor.class})
    void aGroupMovesToTheNewProtocolAndBackWhileItConsumes(Class<?> assignor) throws Exception {
        create(4);
        var classic = "partition.assignment.strategy=" + assignor.getName();
        var all = new ArrayList<>(List.of(new Member(classic), new Member(classic)));
        // Each step replaces the older of two members.
        var steps = List.of(NEW_PROTOCOL, NEW_PROTOCOL, classic, classic);
        for (int step = 0; step <= steps.size(); step++) {
            var pair = new Member[] {all.get(step), all.get(step + 1)};
            int sent = 4 * step + 4;
            pollUntil(() -> pair[0].owned() == 2 && pair[1].owned() == 2
                    && describeGroup().groupState() == GroupState.STABLE, pair);
            assertTrue(Collections.disjoint(pair[0].client.assignment(), pair[1].client.assignment()));
            assertEquals(step % 4 == 0 ? GroupType.CLASSIC : GroupType.CONSUMER, describeGroup().type());
            sendToEach(sent - 4, sent);
            pollUntil(() -> received(all).containsAll(numbers(0, sent)), pair);
            Stream.of(pair).forEach(member -> member.client.commitSync());
            if (step < steps.size()) {
                pair[0].client.close();
                all.add(new Member(steps.get(step)));
            }
        }
        assertEquals(numbers(0, 20), received(all));
    }

    @Test
    void aGroupIsDescribedListedByTypeAndDeleted() throws Exception {
        create(2);
        var member = new Member(NEW_PROTOCOL, MANUAL, "client.id=watched");
        settle(2, member);
        member.client.commitSync(Map.of(first, new OffsetAndMetadata(4)));
        eventually(GroupState.STABLE, () -> describeGroup().groupState());
        var description = describeGroup();
        assertEquals(GroupType.CONSUMER, description.type());
        assertEquals("uniform", description.partitionAssignor());
        assertEquals(Optional.of(member.generation()), description.groupEpoch());
        assertEquals(description.groupEpoch(), description.targetAssignmentEpoch());
        var described = description.members().iterator().next();
        assertEquals(member.client.groupMetadata().memberId(), described.consumerId());
        assertEquals("watched", described.clientId());
        assertEquals(description.groupEpoch(), described.memberEpoch());
        assertEquals(member.client.assignment(), described.assignment().topicPartitions());
        assertEquals(Optional.of(described.assignment()), described.targetAssignment());
        assertTrue(isListed(new ListGroupsOptions().withTypes(Set.of(GroupType.CONSUMER))));
        assertFalse(isListed(new ListGroupsOptions().withTypes(Set.of(GroupType.CLASSIC, GroupType.SHARE))));
        refused(UnknownMemberIdException.class, commit(2));
        refused(GroupNotEmptyException.class, admin.deleteConsumerGroups(List.of(group)).all());
        refused(GroupSubscribedToTopicException.class, admin.deleteConsumerGroupOffsets(group, Set.of(first)).all());

        member.client.close();
        eventually(GroupState.EMPTY, () -> describeGroup().groupState());
        commit(2).get();
        admin.deleteConsumerGroups(List.of(group)).all().get();
        assertFalse(isListed(new ListGroupsOptions()));
        assertEquals(Map.of(), commits());
    }

    @Test
    void aTransactionCommitsOffsetsOnlyForACurrentMember() throws Exception {
        create(1);
        var member = new Member(NEW_PROTOCOL, MANUAL);
        settle(1, member);
        var metadata = member.client.groupMetadata();
        var producer = producer("transactional.id=" + unique());
        producer.initTransactions();
        producer.beginTransaction();
        producer.sendOffsetsToTransaction(Map.of(first, new OffsetAndMetadata(3)), metadata);
        producer.commitTransaction();
        assertEquals(3, member.client.committed(Set.of(first)).get(first).offset());

        member.client.close();
        settle(1, new Member(NEW_PROTOCOL, MANUAL));
        producer.beginTransaction();
        assertThrows(CommitFailedException.class,
                () -> producer.sendOffsetsToTransaction(Map.of(first, new OffsetAndMetadata(5)), metadata));
        producer.abortTransaction();
        assertEquals(Map.of(first, 3L), commits());
    }

    /** Sends each number to one of four partitions in turn. */
    private void sendToEach(int from, int to) throws Exception {
        send(IntStream.range(from, to).mapToObj(n -> new ProducerRecord<String, String>(topic, n % 4, null, "" + n))
                .toList());
    }

    private static List<String> received(List<Member> members) {
        return members.stream().flatMap(one -> one.values.stream()).map(Integer::valueOf).sorted()
                .map(String::valueOf).toList();
    }
}
