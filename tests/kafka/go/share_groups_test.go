package suite

import (
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// setupShareGroup makes one partition with a batch of numbers, at which the group starts.
func setupShareGroup(t *testing.T, count int) *fixture {
	f := setup(t)
	f.create(1)
	f.configureGroup("share.auto.offset.reset", "earliest")
	f.configureGroup("share.heartbeat.interval.ms", "500")
	f.send(records(0, numbers(0, count)...))
	return f
}

func (f *fixture) shareConsumer(options ...kgo.Opt) *kgo.Client {
	return f.client(append(options,
		kgo.ConsumeTopics(f.topic), kgo.ShareGroup(f.group), kgo.FetchMaxWait(100*time.Millisecond))...)
}

func TestOnlyAReleasedRecordReturnsAndFiveTimesAtMost(t *testing.T) {
	f := setupShareGroup(t, 3)
	consumer := f.shareConsumer()
	got := f.read(consumer, 3)
	consumer.MarkAcks(kgo.AckAccept, got[0])
	consumer.MarkAcks(kgo.AckRelease, got[1])
	consumer.MarkAcks(kgo.AckReject, got[2])
	for count := int32(2); count <= 5; count++ {
		f.ok(consumer.FlushAcks(f.ctx))
		got = f.read(consumer, 1)
		equal(f, values(got), []string{"1"})
		equal(f, got[0].DeliveryCount(), count)
		consumer.MarkAcks(kgo.AckRelease, got[0])
	}
	f.ok(consumer.FlushAcks(f.ctx))
	f.send(records(0, "new"))
	equal(f, values(f.read(consumer, 1)), []string{"new"})
}

func TestShareConsumersDivideOnePartition(t *testing.T) {
	f := setupShareGroup(t, 10)
	var got []string
	// A client fetches one answer ahead, so each of these holds up to four records.
	for range 3 {
		own := f.read(f.shareConsumer(kgo.ShareMaxRecords(2), kgo.ShareMaxRecordsStrict()), 2)
		equal(f, len(own), 2)
		got = append(got, values(own)...)
	}
	equal(f, len(slices.Compact(slices.Sorted(slices.Values(got)))), 6)
	equal(f, f.listing().GroupType, "share")
}

func TestAShareSessionChecksItsEpoch(t *testing.T) {
	f := setupShareGroup(t, 1)
	metadata, err := f.admin.Metadata(f.ctx, f.topic)
	f.ok(err)
	topic := metadata.Topics[f.topic]
	leader := f.client().Broker(int(topic.Partitions[0].Leader))
	member := "AAAAAAAAQACAAAAAAAAAAQ"
	fetch := func(epoch int32) error {
		request := kmsg.NewPtrShareFetchRequest()
		request.GroupID, request.MemberID, request.ShareSessionEpoch = &f.group, &member, epoch
		answer, err := request.RequestWith(f.ctx, leader)
		f.ok(err)
		return kerr.ErrorForCode(answer.ErrorCode)
	}
	f.refused(fetch(1), kerr.ShareSessionNotFound)
	f.ok(fetch(0))
	f.refused(fetch(2), kerr.InvalidShareSessionEpoch)
	f.ok(fetch(1))
	f.ok(fetch(-1))
	f.refused(fetch(2), kerr.ShareSessionNotFound)
}
