package suite

import (
	"errors"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// It is not parallel, so no other test is running when the broker is killed.
func TestAKillLosesAndRepeatsNothing(t *testing.T) {
	f := newFixture(t)
	f.create(1)
	// After a failed dial, the client would otherwise wait five seconds before it looks again.
	producer := f.client(kgo.MetadataMinAge(200 * time.Millisecond))
	var sent []*kgo.Record
	var stored atomic.Int32
	// Paced so that a batch is nearly always on its way.
	stream := func(enough func() bool) {
		for !enough() {
			f.ok(f.ctx.Err())
			record := kgo.StringRecord(strconv.Itoa(len(sent)))
			sent = append(sent, record)
			producer.Produce(f.ctx, record, func(_ *kgo.Record, err error) {
				if err == nil {
					stored.Add(1)
				}
			})
			time.Sleep(time.Millisecond)
		}
	}
	stream(func() bool { return stored.Load() >= 100 })
	f.ok(f.commit(7))

	restarted := make(chan error, 1)
	go func() { restarted <- restart() }()
	stream(func() bool { return len(restarted) > 0 })
	f.ok(<-restarted)
	total := len(sent) + 300
	stream(func() bool { return len(sent) == total })
	f.ok(producer.Flush(f.ctx))

	equal(f, int(stored.Load()), total)
	for index, record := range sent {
		equal(f, record.Offset, int64(index))
	}
	equal(f, f.offset(f.admin.ListEndOffsets(f.ctx, f.topic)), int64(total))
	got := f.read(f.reader(start), total)
	equal(f, values(got), numbers(0, total))
	// The broker knew the producer again, which therefore never had to start afresh.
	last := got[total-1]
	f.check(last.ProducerID >= 0, "the producer is not idempotent")
	equal(f, last.ProducerID, got[0].ProducerID)
	equal(f, last.ProducerEpoch, got[0].ProducerEpoch)
	equal(f, f.commits(), map[int32]int64{0: 7})
}

func restart() error {
	response, err := http.Post(restartURL, "", nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New("restart: " + response.Status)
	}
	return nil
}
