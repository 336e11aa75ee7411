//go:build !pulsar

// TLS, logins and permissions, against the second broker that secured.py describes.

package suite

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func secureFile(name string) string {
	return filepath.Join(os.Getenv("SECURE_DIR"), name)
}

func (f *fixture) secureClient(login pulsar.Authentication) pulsar.Client {
	client, err := pulsar.NewClient(pulsar.ClientOptions{
		URL: os.Getenv("SECURE_URL"), Authentication: login, OperationTimeout: deadline,
		TLSTrustCertsFilePath: secureFile("ca.pem"), TLSValidateHostname: true, Logger: log.DefaultNopLogger(),
	})
	f.ok(err)
	f.Cleanup(client.Close)
	return client
}

func TestEachLoginWorksOverTLS(t *testing.T) {
	f := setup(t)
	password, err := pulsar.NewAuthenticationBasic("ops", os.Getenv("SECURE_PASSWORD"))
	f.ok(err)
	for _, login := range []pulsar.Authentication{
		password,
		pulsar.NewAuthenticationTokenFromFile(secureFile("owner.token")),
		pulsar.NewAuthenticationTLS(secureFile("app.pem"), secureFile("app.key")),
	} {
		client, topic := f.secureClient(login), "secure/ns/"+unique()
		consumer, err := client.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "sub"})
		f.ok(err)
		producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: topic})
		f.ok(err)
		ctx, cancel := context.WithTimeout(context.Background(), deadline)
		defer cancel()
		_, err = producer.Send(ctx, &pulsar.ProducerMessage{Payload: []byte("hello")})
		f.ok(err)
		message, err := consumer.Receive(ctx)
		f.ok(err)
		equal(f, string(message.Payload()), "hello")
	}
}

func TestAGrantThroughTheAdminClientOpensOneAction(t *testing.T) {
	f := setup(t)
	admin, err := pulsaradmin.NewClient(&pulsaradmin.Config{
		WebServiceURL: os.Getenv("SECURE_ADMIN_URL"), TLSTrustCertsFilePath: secureFile("ca.pem"),
		TLSEnableHostnameVerification: true, TokenFile: secureFile("owner.token"),
	})
	f.ok(err)
	topic, err := utils.GetTopicName("secure/ns/" + unique())
	f.ok(err)
	f.ok(admin.Topics().Create(*topic, 0))
	client := f.secureClient(pulsar.NewAuthenticationTokenFromFile(secureFile("nobody.token")))
	isRefused := func(_ any, err error) bool { return err != nil && strings.Contains(err.Error(), "AuthorizationError") }
	equal(f, isRefused(client.CreateProducer(pulsar.ProducerOptions{Topic: topic.String()})), true)
	f.ok(admin.Topics().GrantPermission(*topic, "nobody", []utils.AuthAction{"produce"}))
	_, err = client.CreateProducer(pulsar.ProducerOptions{Topic: topic.String()})
	f.ok(err)
	equal(f, isRefused(client.Subscribe(pulsar.ConsumerOptions{Topic: topic.String(), SubscriptionName: "sub"})), true)
	equal(f, admin.Tenants().Delete("public") != nil, true)
}
