// Package suite drives a broker with franz-go. Run it with tests/kafka/run.py.
//
// This file holds what the tests share: unique names, clients that close themselves, and waits
// with deadlines.
package suite

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// For a whole test.
const deadline = 60 * time.Second

var (
	bootstrap  = os.Getenv("KAFKA_BOOTSTRAP")
	restartURL = os.Getenv("BROKER_RESTART_URL")
)

func TestMain(m *testing.M) {
	if bootstrap == "" || restartURL == "" {
		fmt.Fprintln(os.Stderr, "no broker is named in the environment; use tests/kafka/run.py")
		os.Exit(2)
	}
	// Tests mostly wait, so more of them run than there are cores.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	m.Run()
}

// A fixture is one test's view of the broker. Its methods end the test when something fails.
type fixture struct {
	*testing.T
	ctx   context.Context
	admin *kadm.Client
	// Neither exists at first.
	topic, group string
}

// setup marks the test as parallel, and gives it names of its own.
func setup(t *testing.T) *fixture {
	t.Parallel()
	return newFixture(t)
}

func newFixture(t *testing.T) *fixture {
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	t.Cleanup(cancel)
	f := &fixture{T: t, ctx: ctx, topic: unique(), group: unique()}
	// The admin client answers from cached metadata, by default for five seconds.
	f.admin = kadm.NewClient(f.client(kgo.MetadataMinAge(10 * time.Millisecond)))
	return f
}

func unique() string {
	return "go-" + strings.ToLower(rand.Text()[:12])
}

func (f *fixture) client(options ...kgo.Opt) *kgo.Client {
	f.Helper()
	base := []kgo.Opt{kgo.SeedBrokers(bootstrap), kgo.DefaultProduceTopic(f.topic)}
	client, err := kgo.NewClient(append(base, options...)...)
	f.ok(err)
	f.Cleanup(client.Close)
	return client
}

// reader consumes all of the topic's partitions, without a group.
func (f *fixture) reader(from kgo.Offset) *kgo.Client {
	return f.client(kgo.ConsumeTopics(f.topic), kgo.ConsumeResetOffset(from))
}

func (f *fixture) member(options ...kgo.Opt) *kgo.Client {
	base := []kgo.Opt{
		kgo.ConsumeTopics(f.topic), kgo.ConsumerGroup(f.group), kgo.HeartbeatInterval(100 * time.Millisecond),
	}
	return f.client(append(base, options...)...)
}

func (f *fixture) create(partitions int) {
	f.Helper()
	f.ok(failure(f.admin.CreateTopic(f.ctx, int32(partitions), 1, nil, f.topic)))
	f.awaitPartitions(partitions)
}

// awaitPartitions is needed because Kafka answers a change before its broker has applied it.
func (f *fixture) awaitPartitions(count int) {
	f.Helper()
	eventually(f, count, func() int {
		ends, err := f.admin.ListEndOffsets(f.ctx, f.topic)
		if err != nil || ends.Error() != nil {
			return 0
		}
		return len(ends[f.topic])
	})
}

// send writes records to the partitions that they name, as one batch each if they fit.
func (f *fixture) send(records []*kgo.Record, options ...kgo.Opt) {
	f.Helper()
	client := f.client(append(options, kgo.RecordPartitioner(kgo.ManualPartitioner()))...)
	f.ok(client.ProduceSync(f.ctx, records...).FirstErr())
}

// read polls until there are at least that many records.
func (f *fixture) read(client *kgo.Client, count int) (records []*kgo.Record) {
	f.Helper()
	for len(records) < count {
		fetches := client.PollFetches(f.ctx)
		f.check(fetches.Err() == nil, "after %d records of %d: %v", len(records), count, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

// offset picks the first partition from a listing.
func (f *fixture) offset(listed kadm.ListedOffsets, err error) int64 {
	f.Helper()
	f.ok(errors.Join(err, listed.Error()))
	return listed[f.topic][0].Offset
}

func (f *fixture) commits() map[int32]int64 {
	f.Helper()
	fetched, err := f.admin.FetchOffsets(f.ctx, f.group)
	f.ok(errors.Join(err, fetched.Error()))
	offsets := map[int32]int64{}
	fetched.Each(func(one kadm.OffsetResponse) { offsets[one.Partition] = one.At })
	return offsets
}

// commit sets the group's offset on the first partition, from outside the group.
func (f *fixture) commit(offset int64) error {
	var offsets kadm.Offsets
	offsets.AddOffset(f.topic, 0, offset, -1)
	answers, err := f.admin.CommitOffsets(f.ctx, f.group, offsets)
	return errors.Join(err, answers.Error())
}

func numbers(from, to int) (texts []string) {
	for number := from; number < to; number++ {
		texts = append(texts, strconv.Itoa(number))
	}
	return texts
}

func records(partition int32, values ...string) (all []*kgo.Record) {
	for _, value := range values {
		all = append(all, &kgo.Record{Partition: partition, Value: []byte(value)})
	}
	return all
}

func values(records []*kgo.Record) (texts []string) {
	for _, record := range records {
		texts = append(texts, string(record.Value))
	}
	return texts
}

func (f *fixture) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) check(holds bool, format string, args ...any) {
	f.Helper()
	if !holds {
		f.Fatalf(format, args...)
	}
}

func (f *fixture) refused(err, want error) {
	f.Helper()
	f.check(errors.Is(err, want), "got %v, want %v", err, want)
}

// failure keeps only the error of a call that also returns a value.
func failure[T any](_ T, err error) error {
	return err
}

func equal[T any](f *fixture, got, want T) {
	f.Helper()
	f.check(reflect.DeepEqual(got, want), "got %.200v, want %.200v", fmt.Sprint(got), fmt.Sprint(want))
}

func eventually[T any](f *fixture, want T, read func() T) {
	f.Helper()
	got := read()
	for end := time.Now().Add(deadline / 2); !reflect.DeepEqual(got, want) && time.Now().Before(end); {
		time.Sleep(20 * time.Millisecond)
		got = read()
	}
	equal(f, got, want)
}
