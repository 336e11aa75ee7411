package geminga;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import java.util.concurrent.CountDownLatch;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;

/**
 * A Flink job in a local cluster, which copies records with their values in upper case. A value begins with its key
 * and a colon. The arguments are the bootstrap servers, and then Flink's settings as NAME=VALUE.
 */
public final class UpperCase {
    private UpperCase() {}

    public static void main(String[] arguments) throws Exception {
        var settings = new Configuration();
        for (int index = 1; index < arguments.length; index++) {
            var parts = arguments[index].split("=", 2);
            settings.setString(parts[0], parts[1]);
        }
        var source = KafkaSource.<String>builder()
                .setBootstrapServers(arguments[0])
                .setTopics("input")
                .setGroupId("upper-case")
                .setValueOnlyDeserializer(new SimpleStringSchema())
                .build();
        var records = KafkaRecordSerializationSchema.<String>builder()
                .setTopic("output")
                .<String>setKeySerializationSchema(value -> value.split(":")[0].getBytes(UTF_8))
                .setValueSerializationSchema(new SimpleStringSchema())
                .build();
        var sink = KafkaSink.<String>builder()
                .setBootstrapServers(arguments[0])
                .setRecordSerializer(records)
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix("upper-case")
                .build();

        var environment = StreamExecutionEnvironment.getExecutionEnvironment(settings);
        environment.fromSource(source, WatermarkStrategy.noWatermarks(), "input")
                .map(value -> value.toUpperCase(Locale.ROOT))
                .transform("stall", Types.STRING, new Stall())
                .sinkTo(sink);
        environment.execute();
    }

    /**
     * Passes records on. If the working directory has a file called "stall-after-N", it blocks its task after
     * snapshot N. That checkpoint still completes, but the sink, which is in the same task, is never told to commit.
     * This holds open a moment that otherwise lasts a few milliseconds, so that a test can kill the job there.
     */
    private static final class Stall extends AbstractStreamOperator<String>
            implements OneInputStreamOperator<String, String> {
        private static final long serialVersionUID = 1;

        @Override
        public void processElement(StreamRecord<String> record) {
            output.collect(record);
        }

        @Override
        public void prepareSnapshotPreBarrier(long checkpoint) {
            if (Files.exists(Path.of("stall-after-" + checkpoint))) {
                getContainingTask().getMailboxExecutorFactory().createExecutor(0)
                        .execute(() -> new CountDownLatch(1).await(), "stall");
            }
        }
    }
}
