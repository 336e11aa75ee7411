// Transactions over sends and acks.

package suite

import (
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
)

func setupForTransactions(t *testing.T) *fixture {
	f := setup(t)
	client, err := pulsar.NewClient(pulsar.ClientOptions{
		URL: pulsarURL, OperationTimeout: deadline, EnableTransaction: true, Logger: log.DefaultNopLogger(),
	})
	f.ok(err)
	f.Cleanup(client.Close)
	f.client = client
	return f
}

func (f *fixture) begin(timeout time.Duration) pulsar.Transaction {
	f.Helper()
	transaction, err := f.client.NewTransaction(timeout)
	f.ok(err)
	return transaction
}

func within(transaction pulsar.Transaction, body string) pulsar.ProducerMessage {
	return pulsar.ProducerMessage{Payload: []byte(body), Transaction: transaction}
}

func TestMessagesArriveOnlyOnceTheirTransactionCommits(t *testing.T) {
	f := setupForTransactions(t)
	consumer, producer := f.subscribe(pulsar.Exclusive), f.producer(pulsar.ProducerOptions{})
	transaction := f.begin(time.Minute)
	f.send(producer, within(transaction, "first"))
	f.publish("behind")
	f.expectQuiet(consumer)
	f.ok(transaction.Commit(f.within(deadline)))
	f.expect(consumer, "first", "behind")
}

func TestAbortedMessagesNeverArrive(t *testing.T) {
	f := setupForTransactions(t)
	consumer, producer := f.subscribe(pulsar.Exclusive), f.producer(pulsar.ProducerOptions{})
	transaction := f.begin(time.Minute)
	f.send(producer, within(transaction, "aborted"))
	f.publish("behind")
	f.ok(transaction.Abort(f.within(deadline)))
	f.expect(consumer, "behind")
}

func TestAnAckCountsOnlyIfItsTransactionCommits(t *testing.T) {
	f := setupForTransactions(t)
	consumer := f.subscribe(pulsar.Shared)
	f.publish("m")
	aborted, committed := f.begin(time.Minute), f.begin(time.Minute)
	f.ok(consumer.AckWithTxn(f.take(consumer), aborted))
	f.ok(aborted.Abort(f.within(deadline)))
	again := f.take(consumer)
	equal(f, again.RedeliveryCount(), 1)
	f.ok(consumer.AckWithTxn(again, committed))
	equal(f, f.backlog(), 1)
	f.ok(committed.Commit(f.within(deadline)))
	eventually(f, 0, f.backlog)
}

func TestATransactionCannotCommitAfterItsTimeout(t *testing.T) {
	f := setupForTransactions(t)
	consumer := f.subscribe(pulsar.Shared)
	f.publish("m")
	transaction := f.begin(2 * time.Second)
	f.ok(consumer.AckWithTxn(f.take(consumer), transaction))
	f.expect(consumer, "m")
	f.check(transaction.Commit(f.within(deadline)) != nil, "the commit has succeeded")
}
