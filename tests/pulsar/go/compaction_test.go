// Compaction, and the policies that say how long messages live.

package suite

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func TestRetentionAndTTLReadBack(t *testing.T) {
	f := setup(t)
	namespace, namespaces := f.ownNamespace().String(), f.admin.Namespaces()
	retention := utils.NewRetentionPolicies(10, 20)
	f.ok(namespaces.SetRetention(namespace, retention))
	f.ok(namespaces.SetNamespaceMessageTTL(namespace, 60))
	stored, err := namespaces.GetRetention(namespace)
	f.ok(err)
	equal(f, stored, &retention)
	seconds, err := namespaces.GetNamespaceMessageTTL(namespace)
	f.ok(err)
	equal(f, seconds, 60)
}

func TestACompactedReadLoopEndsAtTheLastSurvivor(t *testing.T) {
	f := setup(t)
	f.createSubscription()
	producer, err := f.client.CreateProducer(pulsar.ProducerOptions{Topic: f.topic, DisableBatching: true})
	f.ok(err)
	defer producer.Close()
	for _, pair := range [][2]string{{"a", "old"}, {"b", "doomed"}, {"a", "new"}, {"b", ""}} {
		f.ok(failure(producer.Send(t.Context(), &pulsar.ProducerMessage{Key: pair[0], Payload: []byte(pair[1])})))
	}
	f.ok(f.admin.Topics().Compact(f.name()))
	eventually(f, utils.SUCCESS, func() utils.Status {
		status, err := f.admin.Topics().CompactStatus(f.name())
		f.ok(err)
		return status.Status
	})
	reader, err := f.client.CreateReader(pulsar.ReaderOptions{
		Topic: f.topic, StartMessageID: pulsar.EarliestMessageID(), ReadCompacted: true,
	})
	f.ok(err)
	defer reader.Close()
	equal(f, f.drain(reader), []string{"new"})
}
