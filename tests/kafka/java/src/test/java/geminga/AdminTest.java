package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.CreateTopicsOptions;
import org.apache.kafka.clients.admin.DeletedRecords;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.GroupType;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.errors.GroupNotEmptyException;
import org.apache.kafka.common.errors.GroupSubscribedToTopicException;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.InvalidPartitionsException;
import org.apache.kafka.common.errors.InvalidReplicationFactorException;
import org.apache.kafka.common.errors.InvalidTopicException;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.junit.jupiter.api.Test;

class AdminTest extends Suite {
    private final ConfigResource resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);

    @Test
    void everyPartitionIsLedByANodeOfTheCluster() throws Exception {
        create(3);
        var cluster = admin.describeCluster();
        var nodes = cluster.nodes().get();
        assertFalse(cluster.clusterId().get().isEmpty());
        assertTrue(nodes.contains(cluster.controller().get()));
        nodes.forEach(node -> assertEquals(BOOTSTRAP, node.host() + ":" + node.port()));
        assertFalse(describeTopic().isInternal());
        for (var partition : describeTopic().partitions()) {
            assertTrue(nodes.contains(partition.leader()));
            assertEquals(List.of(partition.leader()), partition.replicas());
            assertEquals(List.of(partition.leader()), partition.isr());
        }
    }

    @Test
    void badTopicsAreRefused() throws Exception {
        create(1);
        refused(TopicExistsException.class, creation(new NewTopic(topic, 1, (short) 1)));
        refused(InvalidTopicException.class, creation(new NewTopic("no spaces", 1, (short) 1)));
        refused(InvalidPartitionsException.class, creation(new NewTopic(unique(), 0, (short) 1)));
        refused(InvalidReplicationFactorException.class, creation(new NewTopic(unique(), 1, (short) 3)));
        for (var configs : List.of(Map.of("no.such", "1"), Map.of("retention.ms", "soon"))) {
            refused(InvalidConfigurationException.class, creation(new NewTopic(unique(), 1, (short) 1).configs(configs)));
        }
    }

    @Test
    void validatingCreatesNothing() throws Exception {
        var validate = new CreateTopicsOptions().validateOnly(true);
        assertEquals(2, admin.createTopics(List.of(new NewTopic(topic, 2, (short) 1)), validate).numPartitions(topic).get());
        refused(UnknownTopicOrPartitionException.class, admin.describeTopics(List.of(topic)).allTopicNames());
    }

    @Test
    void aTopicGrowsButDoesNotShrink() throws Exception {
        create(1);
        send(0, List.of("kept"));
        admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(3))).all().get();
        awaitPartitions(3);
        assertEquals(List.of(0L), send(2, List.of("new")));
        assertEquals(List.of("kept"), values(reader(0), 1));
        refused(InvalidPartitionsException.class, admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(2))).all());
    }

    @Test
    void aDeletedTopicTakesItsRecordsAndCommitsAlong() throws Exception {
        create(2);
        send(0, numbers(0, 5));
        commit(3).get();
        assertTrue(admin.listTopics().names().get().contains(topic));
        admin.deleteTopics(List.of(topic)).all().get();
        eventually(false, () -> admin.listTopics().names().get().contains(topic));
        eventually(Map.of(), this::commits);
        refused(UnknownTopicOrPartitionException.class, admin.deleteTopics(List.of(topic)).all());

        create(1);
        assertEquals(List.of(0L), send(0, List.of("anew")));
    }

    @Test
    void configsAreSetChangedAndDeleted() throws Exception {
        create(2, Map.of("retention.ms", "3600000", "retention.bytes", "1073741824"));
        assertEquals("3600000", config("retention.ms").value());
        assertEquals(ConfigEntry.ConfigSource.DYNAMIC_TOPIC_CONFIG, config("retention.ms").source());
        assertEquals("delete", config("cleanup.policy").value());

        alter(AlterConfigOp.OpType.SET, "retention.ms", "7200000").get();
        eventually("7200000", () -> config("retention.ms").value());
        assertEquals("1073741824", config("retention.bytes").value());

        alter(AlterConfigOp.OpType.SET, "cleanup.policy", "compact").get();
        eventually("compact", () -> config("cleanup.policy").value());
        alter(AlterConfigOp.OpType.DELETE, "cleanup.policy", null).get();
        eventually("delete", () -> config("cleanup.policy").value());
        refused(InvalidConfigurationException.class, alter(AlterConfigOp.OpType.SET, "no.such", "1"));
    }

    @Test
    void recordsAreDeletedUpToTheMiddleOfABatch() throws Exception {
        create(1);
        send(0, numbers(0, 10));
        assertEquals(4, deleteBefore(4).get().lowWatermark());
        assertEquals(4, offset(first, OffsetSpec.earliest()));
        assertEquals(numbers(4, 10), values(reader(0, "auto.offset.reset=earliest"), 6));
        refused(org.apache.kafka.common.errors.OffsetOutOfRangeException.class, deleteBefore(11));
        assertEquals(10, deleteBefore(-1).get().lowWatermark());
        assertEquals(List.of(10L), send(0, List.of("next")));
    }

    @Test
    void aGroupIsListedDescribedAndDeleted() throws Exception {
        create(2);
        send(0, numbers(0, 3));
        var member = new Member("client.id=" + group);
        read(member.client, 3);
        assertEquals(List.of(GroupState.STABLE), listed());
        var description = describeGroup();
        assertEquals(GroupType.CLASSIC, description.type());
        assertEquals("range", description.partitionAssignor());
        assertEquals(1, description.members().size());
        var only = description.members().iterator().next();
        assertEquals(group, only.clientId());
        assertEquals(member.client.groupMetadata().memberId(), only.consumerId());
        assertEquals(Set.of(first, partition(1)), only.assignment().topicPartitions());
        refused(GroupNotEmptyException.class, admin.deleteConsumerGroups(List.of(group)).all());
        refused(GroupSubscribedToTopicException.class, admin.deleteConsumerGroupOffsets(group, Set.of(first)).all());

        member.client.close();
        eventually(List.of(GroupState.EMPTY), this::listed);
        admin.deleteConsumerGroupOffsets(group, Set.of(partition(1))).all().get();
        assertEquals(Map.of(first, 3L), commits());

        admin.deleteConsumerGroups(List.of(group)).all().get();
        assertEquals(List.of(), listed());
        assertEquals(Map.of(), commits());
        refused(GroupIdNotFoundException.class, admin.deleteConsumerGroups(List.of(group)).all());
        refused(GroupIdNotFoundException.class, admin.describeConsumerGroups(List.of(group)).all());
    }

    private KafkaFuture<Void> creation(NewTopic wanted) {
        return admin.createTopics(List.of(wanted)).all();
    }

    private ConfigEntry config(String name) throws Exception {
        return admin.describeConfigs(List.of(resource)).all().get().get(resource).get(name);
    }

    private KafkaFuture<Void> alter(AlterConfigOp.OpType how, String name, String value) {
        var change = new AlterConfigOp(new ConfigEntry(name, value), how);
        return admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all();
    }

    private KafkaFuture<DeletedRecords> deleteBefore(long offset) {
        return admin.deleteRecords(Map.of(first, RecordsToDelete.beforeOffset(offset))).lowWatermarks().get(first);
    }

    private List<GroupState> listed() throws Exception {
        return admin.listGroups().all().get().stream().filter(one -> one.groupId().equals(group))
                .map(one -> one.groupState().orElseThrow()).toList();
    }
}
