import java.time.Instant;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.admin.PulsarAdminException;
import org.apache.pulsar.client.api.Authentication;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.impl.auth.AuthenticationSasl;

/** Uses Pulsar's client and its admin client with Kerberos for so many seconds, and prints what they see. */
public final class PulsarTrip {
    private PulsarTrip() {}

    private static Authentication login(String service) throws Exception {
        return AuthenticationFactory.create(AuthenticationSasl.class.getName(), Map.of("serverType", service));
    }

    /** The admin client loses one call to its own fault when its role token has expired. */
    private static List<String> subscriptions(PulsarAdmin admin, String topic) throws PulsarAdminException {
        try {
            return admin.topics().getSubscriptions(topic);
        } catch (PulsarAdminException failure) {
            if (!failure.getMessage().contains("Malformed Kerberos name")) {
                throw failure;
            }
            return admin.topics().getSubscriptions(topic);
        }
    }

    public static void main(String[] arguments) throws Exception {
        String url = arguments[0], adminUrl = arguments[1], service = arguments[2];
        var topic = "persistent://shop/eu/" + UUID.randomUUID();
        try (var admin = PulsarAdmin.builder().serviceHttpUrl(adminUrl).authentication(login(service)).build();
                var client = PulsarClient.builder().serviceUrl(url).authentication(login(service)).build();
                var overHttp = PulsarClient.builder().serviceUrl(adminUrl).authentication(login(service)).build()) {
            admin.topics().createNonPartitionedTopic(topic);
            System.out.println("tenants " + admin.tenants().getTenants());
            try {
                admin.tenants().deleteTenant("public");
            } catch (PulsarAdminException.NotAuthorizedException refusal) {
                System.out.println("refused " + refusal.getStatusCode());
            }
            var consumer = overHttp.newConsumer().topic(topic).subscriptionName("s").subscribe();
            var producer = client.newProducer().topic(topic).create();
            var end = Instant.now().plusSeconds(Long.parseLong(arguments[3]));
            int missing = 0;
            do {
                producer.send(new byte[1]);
                missing += consumer.receive(30, TimeUnit.SECONDS) == null ? 1 : 0;
            } while (Instant.now().isBefore(end));
            System.out.println("missing " + missing);
            System.out.println("reconnected " + (producer.getLastDisconnectedTimestamp() > 0));
            System.out.println("subscriptions " + subscriptions(admin, topic));
        }
        // The thread that renews the ticket-granting ticket would keep the program running.
        System.exit(0);
    }
}
