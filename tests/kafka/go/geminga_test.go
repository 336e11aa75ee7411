//go:build geminga

package suite

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
)

func (f *fixture) secureFile(name string) string {
	f.Helper()
	content, err := os.ReadFile(filepath.Join(os.Getenv("SECURE_DIR"), name))
	f.ok(err)
	return string(content)
}

// login gives the options for the broker of tests/suites/secured.py.
func (f *fixture) login(password string) []kgo.Opt {
	roots := x509.NewCertPool()
	f.check(roots.AppendCertsFromPEM([]byte(f.secureFile("ca.pem"))), "ca.pem has no certificate")
	return []kgo.Opt{
		kgo.SeedBrokers(os.Getenv("SECURE_KAFKA")),
		kgo.DialTLSConfig(&tls.Config{RootCAs: roots}),
		kgo.SASL(plain.Auth{User: "secure/ns", Pass: password}.AsMechanism()),
	}
}

func TestTokensOverTLS(t *testing.T) {
	f := setup(t)
	as := func(role string) []kgo.Opt { return f.login(f.secureFile(role + ".token")) }
	f.admin = kadm.NewClient(f.client(as("owner")...))
	f.create(1)
	f.send(records(0, "secret"), as("writer")...)
	member := f.member(as("reader")...)
	equal(f, values(f.read(member, 1)), []string{"secret"})
	f.ok(member.CommitUncommittedOffsets(f.ctx))
	f.refused(member.ProduceSync(f.ctx, kgo.StringRecord("no")).FirstErr(), kerr.TopicAuthorizationFailed)
}

func TestABadLoginIsRefused(t *testing.T) {
	f := setup(t)
	f.refused(f.client(f.login("not-a-token")...).Ping(f.ctx), kerr.SaslAuthenticationFailed)
}

func TestProduceCanPutAKeyWhereSaramaAndKafkaGoDo(t *testing.T) {
	f := setup(t)
	f.create(7)
	keys := numbers(0, 12)
	for _, key := range keys {
		produce := exec.Command(os.Getenv("GEMINGA"), "produce", f.topic, "--key", key, "--key-hash", "fnv1a")
		produce.Stdin = strings.NewReader("value\n")
		f.ok(produce.Run())
	}
	for _, record := range f.read(f.reader(kgo.NewOffset().AtStart()), len(keys)) {
		message := sarama.ProducerMessage{Key: sarama.ByteEncoder(record.Key)}
		chosen, err := sarama.NewHashPartitioner(f.topic).Partition(&message, 7)
		f.ok(err)
		equal(f, record.Partition, chosen)
		balanced := new(kafka.Hash).Balance(kafka.Message{Key: record.Key}, 0, 1, 2, 3, 4, 5, 6)
		equal(f, int(record.Partition), balanced)
	}
}
