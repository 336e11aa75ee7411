package suite

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
)

func TestALoopThatAbortsOnceStillCopiesEachRecordOnce(t *testing.T) {
	f := setup(t)
	f.create(1)
	output := unique()
	f.ok(failure(f.admin.CreateTopic(f.ctx, 1, 1, nil, output)))
	f.send(records(0, numbers(0, 10)...))

	committed := kgo.FetchIsolationLevel(kgo.ReadCommitted())
	session, err := kgo.NewGroupTransactSession(
		kgo.SeedBrokers(bootstrap), kgo.DefaultProduceTopic(output), kgo.TransactionalID(unique()),
		kgo.ConsumeTopics(f.topic), kgo.ConsumerGroup(f.group), committed,
	)
	f.ok(err)
	t.Cleanup(session.Close)
	for _, end := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
		input := f.read(session.Client(), 10)
		f.ok(session.Begin())
		f.ok(session.ProduceSync(f.ctx, records(0, values(input)...)...).FirstErr())
		hasCommitted, err := session.End(f.ctx, end)
		f.ok(err)
		equal(f, hasCommitted, bool(end))
	}

	eventually(f, map[int32]int64{0: 10}, f.commits)
	f.ok(f.client(kgo.DefaultProduceTopic(output)).ProduceSync(f.ctx, kgo.StringRecord("10")).FirstErr())
	equal(f, values(f.read(f.client(kgo.ConsumeTopics(output), committed), 11)), numbers(0, 11))
}
