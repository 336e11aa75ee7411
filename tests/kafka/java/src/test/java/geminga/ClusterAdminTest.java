package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import org.apache.kafka.clients.admin.DescribeTopicsOptions;
import org.apache.kafka.clients.admin.ListConfigResourcesOptions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.ProducerState;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.TopicPartitionInfo;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AccessControlEntryFilter;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.InvalidRequestException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.quota.ClientQuotaFilter;
import org.apache.kafka.common.quota.ClientQuotaFilterComponent;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourcePatternFilter;
import org.apache.kafka.common.resource.ResourceType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** The admin calls that consoles, exporters and provisioning tools make. */
class ClusterAdminTest extends Suite {
    private final String user = unique();

    @Test
    void logDirectoriesGiveEachPartitionsSize() throws Exception {
        create(3);
        send(0, List.of("x".repeat(50_000)));
        send(1, List.of("x"));
        var nodes = admin.describeCluster().nodes().get().stream().map(Node::id).toList();
        var sizes = new HashMap<TopicPartition, Long>();
        for (var directories : admin.describeLogDirs(nodes).allDescriptions().get().values()) {
            for (var directory : directories.values()) {
                assertNull(directory.error());
                directory.replicaInfos().forEach((partition, replica) -> sizes.put(partition, replica.size()));
            }
        }
        assertTrue(sizes.get(first) >= 50_000, sizes::toString);
        assertTrue(sizes.get(partition(1)) > 0 && sizes.get(partition(1)) < 50_000, sizes::toString);
        assertEquals(0, sizes.get(partition(2)));
    }

    @Test
    void noReassignmentIsListed() throws Exception {
        create(1);
        assertEquals(Map.of(), admin.listPartitionReassignments().reassignments().get());
        assertEquals(Map.of(), admin.listPartitionReassignments(Set.of(first)).reassignments().get());
    }

    @Test
    void anIdempotentProducerIsDescribedWithItsLastSequence() throws Exception {
        create(1);
        send(0, numbers(0, 5));
        var producers = admin.describeProducers(List.of(first)).partitionResult(first).get().activeProducers();
        assertEquals(List.of(4), producers.stream().map(ProducerState::lastSequence).toList());
        assertTrue(producers.get(0).currentTransactionStartOffset().isEmpty());
    }

    @Test
    void topicsAreDescribedInPages() throws Exception {
        create(5);
        var other = unique();
        admin.createTopics(List.of(new NewTopic(other, 2, (short) 1))).all().get();
        var options = new DescribeTopicsOptions().partitionSizeLimitPerResponse(2);
        Callable<Map<String, TopicDescription>> describe =
                () -> admin.describeTopics(List.of(topic, other), options).allTopicNames().get();
        eventually(2, () -> describe.call().get(other).partitions().size());
        var partitions = describe.call().get(topic).partitions();
        assertEquals(List.of(0, 1, 2, 3, 4), partitions.stream().map(TopicPartitionInfo::partition).toList());
        // The client leaves this list null when it falls back to Metadata.
        assertEquals(List.of(), partitions.get(0).elr());
        refused(UnknownTopicOrPartitionException.class, admin.describeTopics(List.of(unique())).allTopicNames());
    }

    @Test
    void configResourcesAreListedByType() throws Exception {
        create(1);
        configureGroup("share.auto.offset.reset=earliest");
        var topicResource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
        var groupResource = new ConfigResource(ConfigResource.Type.GROUP, group);
        assertTrue(admin.listConfigResources().all().get().containsAll(List.of(topicResource, groupResource)));
        var topics = admin.listConfigResources(Set.of(ConfigResource.Type.TOPIC), new ListConfigResourcesOptions());
        assertTrue(topics.all().get().contains(topicResource));
        assertFalse(topics.all().get().contains(groupResource));
    }

    @ParameterizedTest
    @ValueSource(strings = {"no.such=1", "consumer.session.timeout.ms=5999", "consumer.heartbeat.interval.ms=499",
        "share.record.lock.duration.ms=999", "share.auto.offset.reset=sideways"})
    void aBadGroupSettingIsRefused(String setting) {
        var failure = assertThrows(Exception.class, () -> configureGroup(setting));
        assertInstanceOf(InvalidConfigurationException.class, failure.getCause());
    }

    @Test
    void theFeaturesIncludeBothNewKindsOfGroup() throws Exception {
        var features = admin.describeFeatures().featureMetadata().get();
        for (var name : List.of("group.version", "share.version")) {
            assertEquals(1, features.finalizedFeatures().get(name).maxVersionLevel(), name);
            assertEquals(1, features.supportedFeatures().get(name).maxVersion(), name);
        }
    }

    @Test
    void aUsersQuotasAreSetChangedAndRemoved() throws Exception {
        var entity = new ClientQuotaEntity(Map.of(ClientQuotaEntity.USER, user));
        var filter = ClientQuotaFilter.containsOnly(
                List.of(ClientQuotaFilterComponent.ofEntity(ClientQuotaEntity.USER, user)));
        Callable<Object> quotas = () -> admin.describeClientQuotas(filter).entities().get();
        alterQuota(entity, "producer_byte_rate", 1e6).get();
        alterQuota(entity, "consumer_byte_rate", 2e6).get();
        eventually(Map.of(entity, Map.of("producer_byte_rate", 1e6, "consumer_byte_rate", 2e6)), quotas);
        assertTrue(admin.describeClientQuotas(ClientQuotaFilter.all()).entities().get().containsKey(entity));
        refused(InvalidRequestException.class, alterQuota(entity, "no_such_rate", 1.0));
        refused(InvalidRequestException.class, alterQuota(entity, "producer_byte_rate", -1.0));

        alterQuota(entity, "producer_byte_rate", null).get();
        alterQuota(entity, "consumer_byte_rate", 3e6).get();
        eventually(Map.of(entity, Map.of("consumer_byte_rate", 3e6)), quotas);
        alterQuota(entity, "consumer_byte_rate", null).get();
        eventually(Map.of(), quotas);
    }

    @Test
    void aclsOnATopicAreCreatedFilteredAndDeleted() throws Exception {
        useBrokerWithAcls();
        create(1);
        var read = allow(ResourceType.TOPIC, topic, AclOperation.READ);
        var write = allow(ResourceType.TOPIC, topic, AclOperation.WRITE);
        var describe = allow(ResourceType.TOPIC, topic, AclOperation.DESCRIBE);
        admin.createAcls(List.of(read, write, describe)).all().get();
        admin.createAcls(List.of(read)).all().get();
        eventually(Set.of(read, write, describe), () -> acls(ofUser(ResourcePatternFilter.ANY)));
        assertEquals(Set.of(write), acls(write.toFilter()));
        assertEquals(Set.of(read, write, describe),
                acls(new AclBindingFilter(read.pattern().toFilter(), AccessControlEntryFilter.ANY)));

        assertEquals(List.of(write), List.copyOf(admin.deleteAcls(List.of(write.toFilter())).all().get()));
        eventually(Set.of(read, describe), () -> acls(ofUser(ResourcePatternFilter.ANY)));
        assertEquals(List.of(), List.copyOf(admin.deleteAcls(List.of(write.toFilter())).all().get()));
        var rest = admin.deleteAcls(List.of(ofUser(ResourcePatternFilter.ANY))).all().get();
        assertEquals(Set.of(read, describe), Set.copyOf(rest));
        eventually(Set.of(), () -> acls(ofUser(ResourcePatternFilter.ANY)));
    }

    @Test
    void wildcardAclsAreFoundByAMatchFilterButNotByALiteralName() throws Exception {
        useBrokerWithAcls();
        create(1);
        var topics = allow(ResourceType.TOPIC, "*", AclOperation.READ);
        var groups = allow(ResourceType.GROUP, "*", AclOperation.READ);
        admin.createAcls(List.of(topics, groups)).all().get();
        eventually(Set.of(topics, groups), () -> acls(ofUser(ResourcePatternFilter.ANY)));
        assertEquals(Set.of(groups), acls(ofUser(new ResourcePatternFilter(ResourceType.GROUP, null, PatternType.ANY))));
        assertEquals(Set.of(topics), acls(ofUser(new ResourcePatternFilter(ResourceType.TOPIC, topic, PatternType.MATCH))));
        assertEquals(Set.of(), acls(ofUser(new ResourcePatternFilter(ResourceType.TOPIC, topic, PatternType.LITERAL))));
        admin.deleteAcls(List.of(topics.toFilter(), groups.toFilter())).all().get();
        eventually(Set.of(), () -> acls(ofUser(ResourcePatternFilter.ANY)));
    }

    private KafkaFuture<Void> alterQuota(ClientQuotaEntity entity, String name, Double value) {
        var change = new ClientQuotaAlteration(entity, List.of(new ClientQuotaAlteration.Op(name, value)));
        return admin.alterClientQuotas(List.of(change)).all();
    }

    private AclBinding allow(ResourceType type, String name, AclOperation operation) {
        return new AclBinding(new ResourcePattern(type, name, PatternType.LITERAL),
                new AccessControlEntry("User:" + user, "*", operation, AclPermissionType.ALLOW));
    }

    private AclBindingFilter ofUser(ResourcePatternFilter resources) {
        return new AclBindingFilter(resources,
                new AccessControlEntryFilter("User:" + user, null, AclOperation.ANY, AclPermissionType.ANY));
    }

    private Set<AclBinding> acls(AclBindingFilter filter) throws Exception {
        return Set.copyOf(admin.describeAcls(filter).values().get());
    }
}
