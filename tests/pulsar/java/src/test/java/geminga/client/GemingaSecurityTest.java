package geminga.client;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import geminga.Suite;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.pulsar.client.api.Authentication;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException.AuthorizationException;
import org.apache.pulsar.client.api.Schema;
import org.junit.jupiter.api.Test;

/** TLS, logins and permissions, against the second broker that secured.py describes. */
class GemingaSecurityTest extends Suite {
  private static String file(String name) {
    return Path.of(System.getenv("SECURE_DIR"), name).toString();
  }

  private static String token(String role, String expiry) {
    var command =
        List.of(
            System.getenv("GEMINGA"),
            "tokens",
            "create",
            "--secret-key=" + file("secret"),
            "--subject=" + role,
            "--expiry=" + expiry);
    try {
      return new String(new ProcessBuilder(command).start().getInputStream().readAllBytes()).trim();
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  private static PulsarClient connect(String url, Authentication login) throws Exception {
    return clientBuilder()
        .serviceUrl(System.getenv(url))
        .tlsTrustCertsFilePath(file("ca.pem"))
        .enableTlsHostnameVerification(true)
        .authentication(login)
        .build();
  }

  @Test
  void eachLoginWorksOverTls() throws Exception {
    var password = Map.of("userId", "ops", "password", System.getenv("SECURE_PASSWORD"));
    for (String url : List.of("SECURE_URL", "SECURE_ADMIN_URL")) {
      for (var login :
          List.of(
              AuthenticationFactory.token(token("owner", "1h")),
              AuthenticationFactory.TLS(file("app.pem"), file("app.key")),
              AuthenticationFactory.create(
                  "org.apache.pulsar.client.impl.auth.AuthenticationBasic", password))) {
        try (var secure = connect(url, login)) {
          String name = topicIn("secure/ns");
          var consumer =
              secure.newConsumer(Schema.STRING).topic(name).subscriptionName(SUB).subscribe();
          secure.newProducer(Schema.STRING).topic(name).create().send("hello");
          assertEquals("hello", consumer.receive(DEADLINE_S, SECONDS).getValue());
        }
      }
    }
  }

  @Test
  void roleMayDoOnlyWhatItHasBeenGranted() throws Exception {
    String name = topicIn("secure/ns");
    try (var writer = connect("SECURE_URL", AuthenticationFactory.token(token("writer", "1h")));
        var reader = connect("SECURE_URL", AuthenticationFactory.token(token("reader", "1h")))) {
      writer.newProducer().topic(name).create();
      reader.newConsumer().topic(name).subscriptionName(SUB).subscribe();
      assertThrows(AuthorizationException.class, () -> reader.newProducer().topic(name).create());
      assertThrows(
          AuthorizationException.class,
          () -> writer.newConsumer().topic(name).subscriptionName("other").subscribe());
      assertThrows(
          AuthorizationException.class, () -> writer.newProducer().topic(topic()).create());
    }
  }

  @Test
  void tokenIsRefreshedOnTheOpenConnection() throws Exception {
    var made = new AtomicInteger();
    var login =
        AuthenticationFactory.token(
            () -> {
              made.incrementAndGet();
              return token("app", "3s");
            });
    try (var secure = connect("SECURE_URL", login)) {
      var producer = secure.newProducer().topic(topicIn("secure/ns")).create();
      int before = made.get();
      Thread.sleep(8000);
      producer.send(new byte[1]);
      assertTrue(made.get() > before);
      assertEquals(0, producer.getLastDisconnectedTimestamp());
    }
  }
}
