package geminga;

import java.util.Locale;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.transaction.KafkaTransactionManager;

/**
 * Copies records with their values in upper case. Given a prefix for transactional ids, Spring Boot creates a
 * transaction manager, with which the listener's container puts each record's copy and offset in one transaction.
 */
@SpringBootApplication
public class UpperCase {
    private final KafkaTemplate<String, String> template;

    /** Asking for the transaction manager keeps the application from starting without one. */
    UpperCase(KafkaTemplate<String, String> template, KafkaTransactionManager<?, ?> manager) {
        this.template = template;
    }

    public static void main(String[] arguments) {
        SpringApplication.run(UpperCase.class, arguments);
    }

    @KafkaListener(id = "upper-case", topics = "input")
    void copy(ConsumerRecord<String, String> record) {
        template.send("output", record.key(), record.value().toUpperCase(Locale.ROOT));
    }
}
