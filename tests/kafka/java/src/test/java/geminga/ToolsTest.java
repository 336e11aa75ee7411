package geminga;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Properties;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.utils.Exit;
import org.apache.kafka.tools.AclCommand;
import org.apache.kafka.tools.ConsumerPerformance;
import org.apache.kafka.tools.FeatureCommand;
import org.apache.kafka.tools.GroupsCommand;
import org.apache.kafka.tools.LogDirsCommand;
import org.apache.kafka.tools.ProducerPerformance;
import org.apache.kafka.tools.TopicCommand;
import org.apache.kafka.tools.consumer.group.ConsumerGroupCommand;
import org.apache.kafka.tools.consumer.group.ShareGroupCommand;
import org.apache.kafka.tools.reassign.ReassignPartitionsCommand;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Runs Kafka's command-line tools in this JVM, with each thread's output and exit status kept apart. */
class ToolsTest extends Suite {
    private static final ThreadLocal<ByteArrayOutputStream> OUTPUT = new ThreadLocal<>();
    private static final PrintStream CONSOLE = System.out;

    private interface Tool {
        void main(String[] arguments) throws Exception;
    }

    @BeforeAll
    static void capture() {
        System.setOut(new PrintStream(new OutputStream() {
            @Override
            public void write(int next) throws IOException {
                Objects.<OutputStream>requireNonNullElse(OUTPUT.get(), CONSOLE).write(next);
            }
        }, true));
        Exit.setExitProcedure((status, message) -> {
            if (status != 0) {
                System.out.println("Error: exit status " + status);
            }
        });
    }

    @AfterAll
    static void release() {
        System.setOut(CONSOLE);
        Exit.resetExitProcedure();
    }

    @Test
    void topics() throws Exception {
        Tool tool = TopicCommand::main;
        shows(run(tool, "--create --topic TOPIC --partitions 2 --config retention.ms=3600000"), "Created topic TOPIC\\.");
        awaitPartitions(2);
        shows(run(tool, "--list"), "TOPIC");
        run(tool, "--alter --topic TOPIC --partitions 3");
        awaitPartitions(3);
        var description = run(tool, "--describe --topic TOPIC");
        shows(description, "Topic: TOPIC .*PartitionCount: 3 ReplicationFactor: 1 Configs: .*retention.ms=3600000.*");
        shows(description, "Topic: TOPIC Partition: 2 Leader: (\\d+) Replicas: \\1 Isr: \\1.*");
        run(tool, "--delete --topic TOPIC");
        eventually(false, () -> run(tool, "--list").contains(topic));
    }

    @Test
    void consumerGroups() throws Exception {
        Tool tool = ConsumerGroupCommand::main;
        create(1);
        send(0, numbers(0, 10));
        var member = new Member("enable.auto.commit=false", "client.id=watched");
        settle(1, member);
        member.client.commitSync(Map.of(first, new OffsetAndMetadata(4)));
        shows(run(tool, "--list"), "GROUP");
        shows(run(tool, "--list --state"), "GROUP Stable");
        shows(run(tool, "--list --state stable"), "GROUP Stable");
        assertFalse(run(tool, "--list --state empty").contains(group));
        shows(run(tool, "--describe --group GROUP"), "GROUP TOPIC 0 4 10 6 watched-\\S+ /127.0.0.1 watched");
        shows(run(tool, "--describe --group GROUP --members"), "GROUP watched-\\S+ /127.0.0.1 watched 1");
        shows(run(tool, "--describe --group GROUP --state"), "GROUP " + BOOTSTRAP + " \\(\\d+\\) range Stable 1");

        member.client.close();
        var reset = "--reset-offsets --group GROUP --topic TOPIC --execute ";
        shows(run(tool, reset + "--to-latest"), "GROUP TOPIC 0 10");
        shows(run(tool, reset + "--shift-by -3"), "GROUP TOPIC 0 7");
        assertEquals(Map.of(first, 7L), commits());
        shows(run(tool, reset + "--by-duration PT1H"), "GROUP TOPIC 0 0");
        shows(run(tool, "--describe --group GROUP"), "GROUP TOPIC 0 0 10 10 - - -");
        shows(run(tool, "--delete --group GROUP"), "Deletion of .*GROUP.* was successful\\.");
        assertFalse(run(tool, "--list").contains(group));
    }

    @Test
    void consumerGroupsOfTheNewProtocol() throws Exception {
        Tool tool = ConsumerGroupCommand::main;
        create(1);
        configureGroup("consumer.heartbeat.interval.ms=500");
        send(0, numbers(0, 10));
        var member = new Member(NEW_PROTOCOL, "enable.auto.commit=false", "client.id=watched");
        settle(1, member);
        member.client.commitSync(Map.of(first, new OffsetAndMetadata(4)));
        shows(run(tool, "--list --type consumer"), "GROUP Consumer");
        shows(run(tool, "--describe --group GROUP"), "GROUP TOPIC 0 4 10 6 \\S+ /127.0.0.1 watched");
        shows(run(tool, "--describe --group GROUP --state"), "GROUP " + BOOTSTRAP + " \\(\\d+\\) uniform Stable 1");
        shows(run(GroupsCommand::main, "--list"), "GROUP Consumer consumer");
    }

    @Test
    void shareGroups() throws Exception {
        Tool tool = ShareGroupCommand::main;
        create(1);
        configureGroup("share.auto.offset.reset=earliest", "share.heartbeat.interval.ms=500");
        send(0, numbers(0, 10));
        var consumer = shareConsumer("client.id=watched");
        acquire(consumer);
        shows(run(tool, "--list --state"), "GROUP Stable");
        shows(run(GroupsCommand::main, "--list --share"), "GROUP Share share");
        shows(run(tool, "--describe --group GROUP --members"), "GROUP \\S+ /127.0.0.1 watched 1 TOPIC:0");
        shows(run(tool, "--describe --group GROUP --state"), "GROUP " + BOOTSTRAP + " \\(\\d+\\) Stable 1");

        consumer.close();
        eventually(true, () -> run(tool, "--list --state").contains(group + " Empty"));
        shows(run(tool, "--reset-offsets --group GROUP --topic TOPIC --execute --to-earliest"), "GROUP TOPIC 0 0");
        eventually(true, () -> run(tool, "--describe --group GROUP").contains(fill("GROUP TOPIC 0 0 10")));
        shows(run(tool, "--delete --group GROUP"), "Deletion of .*GROUP.* was successful\\.");
        assertFalse(run(tool, "--list").contains(group));
    }

    @Test
    void logDirectoriesReassignmentsAndFeatures() throws Exception {
        create(1);
        send(0, numbers(0, 10));
        shows(run(LogDirsCommand::main, "--describe --topic-list TOPIC"),
                ".*\"partition\":\"TOPIC-0\",\"size\":[1-9].*");
        shows(run(ReassignPartitionsCommand::main, "--list"), "No partition reassignments found\\.");
        shows(run(FeatureCommand::main, "describe"), "Feature: group.version .* FinalizedVersionLevel: 1 .*");
    }

    @Test
    void acls(@TempDir Path directory) throws Exception {
        var login = new Properties();
        login.putAll(useBrokerWithAcls());
        var file = directory.resolve("login.properties");
        try (var out = Files.newOutputStream(file)) {
            login.store(out, null);
        }
        Tool tool = words -> {
            words[1] = login.getProperty("bootstrap.servers");
            AclCommand.main(Stream.concat(Stream.of(words), Stream.of("--command-config", file.toString()))
                    .toArray(String[]::new));
        };
        create(1);
        var binding = " --topic TOPIC --group GROUP --allow-principal User:GROUP --producer --consumer";
        var entry = fill("(principal=User:GROUP, host=*, operation=WRITE, permissionType=ALLOW)");
        run(tool, "--add" + binding);
        eventually(true, () -> run(tool, "--list --topic TOPIC").contains(entry));
        run(tool, "--remove --force" + binding);
        eventually(false, () -> run(tool, "--list --topic TOPIC").contains(entry));
    }

    @Test
    void performance() throws Exception {
        create(2);
        shows(run(ProducerPerformance::main, "--topic TOPIC --num-records 4096 --record-size 256 --throughput -1"),
                "4096 records sent, .* 99.9th\\.");
        assertEquals(4096, offset(first, OffsetSpec.latest()) + offset(partition(1), OffsetSpec.latest()));
        // The columns are the start, the end, MiB, MiB/s and records.
        shows(run(ConsumerPerformance::main, "--topic TOPIC --group GROUP --num-records 4096 --timeout 30000"),
                "[^,]+, [^,]+, 1.0000, [^,]+, 4096, .*");
    }

    /** Returns the lines that a tool has printed, with single spaces between their columns. */
    private List<String> run(Tool tool, String arguments) throws Exception {
        var output = new ByteArrayOutputStream();
        OUTPUT.set(output);
        try {
            tool.main(fill("--bootstrap-server " + BOOTSTRAP + " " + arguments).split(" "));
        } finally {
            OUTPUT.remove();
        }
        assertFalse(output.toString().contains("Error"), output::toString);
        return output.toString().lines().map(line -> line.strip().replaceAll("\\s+", " ")).toList();
    }

    private void shows(List<String> lines, String pattern) {
        assertEquals(1, lines.stream().filter(line -> line.matches(fill(pattern))).count(),
                () -> "lines like " + fill(pattern) + " in\n" + String.join("\n", lines));
    }

    private String fill(String text) {
        return text.replace("TOPIC", topic).replace("GROUP", group);
    }
}
