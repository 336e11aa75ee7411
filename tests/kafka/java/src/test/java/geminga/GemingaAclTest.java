package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.admin.DescribeConsumerGroupsOptions;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.ClusterAuthorizationException;
import org.apache.kafka.common.errors.GroupAuthorizationException;
import org.apache.kafka.common.errors.InvalidRequestException;
import org.apache.kafka.common.errors.SecurityDisabledException;
import org.apache.kafka.common.errors.TopicAuthorizationException;
import org.apache.kafka.common.errors.TransactionalIdAuthorizationException;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** What ACLs and quotas do to the role `guest` of tests/suites/secured.py, which has no grant of its own. */
class GemingaAclTest extends Suite {
    private static final String GUEST = "guest";

    @Test
    void aclsLetARoleWriteAndReadWithItsGroupsUntilTheyAreDeleted() throws Exception {
        useBrokerWithAcls();
        create(1);
        var write = acl(ResourceType.TOPIC, topic, PatternType.LITERAL, AclOperation.WRITE);
        var groups = acl(ResourceType.GROUP, group, PatternType.PREFIXED, AclOperation.READ);
        admin.createAcls(List.of(write, groups, acl(ResourceType.TOPIC, topic, PatternType.LITERAL, AclOperation.READ)))
                .all().get();
        var producer = producer(securedAs(GUEST));
        producer.send(new ProducerRecord<>(topic, "hello")).get();
        for (var protocol : List.of("classic", "consumer")) {
            assertEquals(List.of("hello"), values(member(group + protocol, protocol), 1));
            assertThrows(GroupAuthorizationException.class, () -> member("other", protocol).poll(DEADLINE));
        }

        admin.deleteAcls(List.of(write.toFilter(), groups.toFilter())).all().get();
        refused(TopicAuthorizationException.class, producer.send(new ProducerRecord<>(topic, "no")));
        assertThrows(GroupAuthorizationException.class, () -> member(group, "classic").poll(DEADLINE));
    }

    @Test
    void aGroupBelongsToAllTheRolesThatItsAclsNameAndToNoOther() throws Exception {
        useBrokerWithAcls();
        create(2);
        for (var role : List.of("blue", "green")) {
            var read = new AccessControlEntry("User:" + role, "*", AclOperation.READ, AclPermissionType.ALLOW);
            admin.createAcls(List.of(
                    new AclBinding(new ResourcePattern(ResourceType.TOPIC, topic, PatternType.LITERAL), read),
                    new AclBinding(new ResourcePattern(ResourceType.GROUP, group, PatternType.PREFIXED), read)))
                    .all().get();
        }
        var members = List.of(member("blue", group + "-1", "consumer"), member("green", group + "-1", "consumer"));
        eventually(true, () -> {
            members.forEach(one -> one.poll(TICK));
            return members.stream().allMatch(one -> one.assignment().size() == 1);
        });
        assertThrows(GroupAuthorizationException.class, () -> member("reader", group + "-2", "classic").poll(DEADLINE));
    }

    @Test
    void membersWithDifferentGrantsAreEachAssignedTheirOwnTopics() throws Exception {
        useBrokerWithAcls();
        var members = new HashMap<String, KafkaConsumer<String, String>>();
        for (var role : List.of("blue", "green")) {
            allow(role, ResourceType.TOPIC, topic + role, AclOperation.READ);
            allow(role, ResourceType.GROUP, group, AclOperation.READ);
            admin.createTopics(List.of(new NewTopic(topic + role, 2, (short) 1))).all().get();
            var consumer = consumer(with(securedAs(role), "group.id=" + group, "group.protocol=consumer"));
            consumer.subscribe(new SubscriptionPattern(topic + ".*"));
            members.put(topic + role, consumer);
        }
        eventually(true, () -> {
            members.values().forEach(one -> one.poll(TICK));
            return members.entrySet().stream().allMatch(one -> one.getValue().assignment()
                    .equals(Set.of(new TopicPartition(one.getKey(), 0), new TopicPartition(one.getKey(), 1))));
        });
    }

    @Test
    void describeAclsAloneShowAGroupsLagAndNothingElse() throws Exception {
        useBrokerWithAcls();
        allow("watcher", ResourceType.TOPIC, topic, AclOperation.DESCRIBE);
        allow("watcher", ResourceType.GROUP, group, AclOperation.DESCRIBE);
        create(1);
        var first = new TopicPartition(topic, 0);
        var offsets = Map.of(first, new OffsetAndMetadata(0));
        admin.alterConsumerGroupOffsets(group, offsets).all().get();

        var watcher = admin(securedAs("watcher"));
        assertEquals(Set.of(topic), watcher.listTopics().names().get());
        assertEquals(0, watcher.listOffsets(Map.of(first, OffsetSpec.latest())).all().get().get(first).offset());
        assertEquals(List.of(group), watcher.listGroups().all().get().stream().map(GroupListing::groupId).toList());
        assertEquals(Set.of(AclOperation.DESCRIBE), watcher.describeConsumerGroups(List.of(group),
                new DescribeConsumerGroupsOptions().includeAuthorizedOperations(true))
                .all().get().get(group).authorizedOperations());
        assertEquals(offsets, watcher.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get());
        refused(GroupAuthorizationException.class, watcher.deleteConsumerGroups(List.of(group)).all());
        refused(TopicAuthorizationException.class,
                watcher.describeConfigs(List.of(new ConfigResource(ConfigResource.Type.TOPIC, topic))).all());
        var reader = consumer(securedAs("watcher"));
        reader.assign(List.of(first));
        reader.seek(first, 0);
        assertThrows(TopicAuthorizationException.class, () -> reader.poll(DEADLINE));
    }

    @Test
    void aTransactionalIdBelongsToTheRolesThatItsAclsName() throws Exception {
        useBrokerWithAcls();
        create(1);
        allow("payer", ResourceType.TRANSACTIONAL_ID, topic, AclOperation.WRITE);
        for (var role : List.of("payer", "bystander")) {
            allow(role, ResourceType.TOPIC, topic, AclOperation.WRITE);
        }
        var producer = producer(with(securedAs("payer"), "transactional.id=" + topic + "-1"));
        producer.initTransactions();
        producer.beginTransaction();
        producer.send(new ProducerRecord<>(topic, "hello")).get();
        producer.commitTransaction();
        assertThrows(TransactionalIdAuthorizationException.class,
                producer(with(securedAs("payer"), "transactional.id=other"))::initTransactions);
        assertThrows(TransactionalIdAuthorizationException.class,
                producer(with(securedAs("bystander"), "transactional.id=unreserved"))::initTransactions);
    }

    @Test
    void allOnAPrefixLetsAnApplicationManageItsOwnTopicsAndOutlivesThem() throws Exception {
        useBrokerWithAcls();
        create(1);
        var own = topic + "-own";
        allow("bystander", ResourceType.TOPIC, own, AclOperation.ALL);
        var application = admin(securedAs("bystander"));
        for (var round = 0; round < 2; round++) {
            application.createTopics(List.of(new NewTopic(own, 1, (short) 1))).all().get();
            producer(securedAs("bystander")).send(new ProducerRecord<>(own, "hello")).get();
            application.deleteRecords(Map.of(new TopicPartition(own, 0), RecordsToDelete.beforeOffset(1))).all().get();
            application.deleteTopics(List.of(own)).all().get();
        }
        refused(TopicAuthorizationException.class, application.deleteTopics(List.of(topic)).all());
    }

    @ParameterizedTest
    @CsvSource({"TOPIC,LITERAL,READ,DENY,*", "TOPIC,LITERAL,READ,ALLOW,10.0.0.1", "CLUSTER,LITERAL,ALTER,ALLOW,*",
        "GROUP,LITERAL,WRITE,ALLOW,*"})
    void anAclThatCannotBeEnforcedExactlyIsRefused(ResourceType type, PatternType pattern, AclOperation operation,
            AclPermissionType permission, String host) throws Exception {
        useBrokerWithAcls();
        create(1);
        var acl = new AclBinding(new ResourcePattern(type, topic, pattern),
                new AccessControlEntry("User:" + GUEST, host, operation, permission));
        refused(InvalidRequestException.class, admin.createAcls(List.of(acl)).all());
        assertTrue(admin.describeAcls(AclBindingFilter.ANY).values().get().stream()
                .noneMatch(one -> one.pattern().name().equals(topic)));
    }

    @Test
    void aclsNeedAuthenticationAndAnAdmin() throws Exception {
        refused(SecurityDisabledException.class, admin.describeAcls(AclBindingFilter.ANY).values());
        refused(ClusterAuthorizationException.class,
                admin(securedAs("reader")).describeAcls(AclBindingFilter.ANY).values());
    }

    @Test
    void aRoleOverItsQuotaIsThrottled() throws Exception {
        useBrokerWithAcls();
        create(1);
        admin.createAcls(List.of(acl(ResourceType.TOPIC, topic, PatternType.LITERAL, AclOperation.WRITE))).all().get();
        var entity = new ClientQuotaEntity(Map.of(ClientQuotaEntity.USER, GUEST));
        var rate = new ClientQuotaAlteration.Op("producer_byte_rate", 200_000.0);
        admin.alterClientQuotas(List.of(new ClientQuotaAlteration(entity, List.of(rate)))).all().get();
        var producer = producer(securedAs(GUEST));
        producer.send(new ProducerRecord<>(topic, "x".repeat(800_000))).get();
        assertTrue(metric(producer.metrics(), "produce-throttle-time-max") > 0);
    }

    private KafkaConsumer<String, String> member(String name, String protocol) throws Exception {
        return member(GUEST, name, protocol);
    }

    private KafkaConsumer<String, String> member(String role, String name, String protocol) throws Exception {
        var consumer = consumer(
                with(securedAs(role), "group.id=" + name, "group.protocol=" + protocol, "auto.offset.reset=earliest"));
        consumer.subscribe(List.of(topic));
        return consumer;
    }

    private void allow(String role, ResourceType type, String prefix, AclOperation operation) throws Exception {
        admin.createAcls(List.of(new AclBinding(new ResourcePattern(type, prefix, PatternType.PREFIXED),
                new AccessControlEntry("User:" + role, "*", operation, AclPermissionType.ALLOW)))).all().get();
    }

    private static AclBinding acl(ResourceType type, String name, PatternType pattern, AclOperation operation) {
        return new AclBinding(new ResourcePattern(type, name, pattern),
                new AccessControlEntry("User:" + GUEST, "*", operation, AclPermissionType.ALLOW));
    }
}
