package suite

import (
	"bytes"
	"errors"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

func TestEveryCallThatIsServedHasTheVersionsOfKafka42(t *testing.T) {
	f := setup(t)
	answer, err := kmsg.NewPtrApiVersionsRequest().RequestWith(f.ctx, f.client())
	f.ok(err)
	newest := kversion.FromApiVersionsResponse(answer)
	for key, want := range map[kmsg.Key]int16{
		kmsg.Produce: 13, kmsg.Fetch: 18, kmsg.ListOffsets: 11, kmsg.Metadata: 13, kmsg.OffsetCommit: 10,
		kmsg.OffsetFetch: 10, kmsg.FindCoordinator: 6, kmsg.JoinGroup: 9, kmsg.Heartbeat: 4, kmsg.LeaveGroup: 5,
		kmsg.SyncGroup: 5, kmsg.DescribeGroups: 6, kmsg.ListGroups: 5, kmsg.SASLHandshake: 1, kmsg.ApiVersions: 4,
		kmsg.CreateTopics: 7, kmsg.DeleteTopics: 6, kmsg.DeleteRecords: 2, kmsg.InitProducerID: 5,
		kmsg.DescribeConfigs: 4, kmsg.AlterConfigs: 2, kmsg.SASLAuthenticate: 2, kmsg.CreatePartitions: 3,
		kmsg.DeleteGroups: 2, kmsg.IncrementalAlterConfigs: 1, kmsg.OffsetDelete: 0, kmsg.DescribeCluster: 2,
		kmsg.ConsumerGroupHeartbeat: 1, kmsg.ConsumerGroupDescribe: 1, kmsg.ShareGroupHeartbeat: 1,
		kmsg.ShareGroupDescribe: 1, kmsg.ShareFetch: 2, kmsg.ShareAcknowledge: 2, kmsg.DescribeShareGroupOffsets: 1,
		kmsg.AlterShareGroupOffsets: 0, kmsg.DeleteShareGroupOffsets: 0, kmsg.DescribeTopicPartitions: 0,
		kmsg.DescribeACLs: 3, kmsg.CreateACLs: 3, kmsg.DeleteACLs: 3, kmsg.DescribeClientQuotas: 1,
		kmsg.AlterClientQuotas: 1, kmsg.DescribeLogDirs: 4, kmsg.ListPartitionReassignments: 0,
		kmsg.ListConfigResources: 1,
	} {
		got, _ := newest.LookupMaxKeyVersion(int16(key))
		f.check(got == want, "%s ends at version %d, want %d", key.Name(), got, want)
	}
}

func TestAClientOfEachReleaseProducesAndConsumesInAGroup(t *testing.T) {
	t.Parallel()
	for _, release := range []string{"2.3", "2.4", "2.5", "2.7", "2.8", "3.0", "3.1", "3.5", "3.7", "4.0", "4.1", "4.2"} {
		t.Run(release, func(t *testing.T) {
			f := setup(t)
			versions := kversion.FromString(release)
			f.check(versions != nil, "franz-go does not know release %s", release)
			limit := kgo.MaxVersions(versions)
			f.create(2)
			f.send(append(records(0, "a", "b"), records(1, "c")...), limit)
			member := f.member(limit)
			equal(f, len(f.read(member, 3)), 3)
			f.ok(member.CommitUncommittedOffsets(f.ctx))
			f.admin = kadm.NewClient(f.client(limit))
			equal(f, f.commits(), map[int32]int64{0: 2, 1: 1})
			equal(f, f.offset(f.admin.ListEndOffsets(f.ctx, f.topic)), 2)
		})
	}
}

// describeByID returns what Metadata says of the topic with that id.
func (f *fixture) describeByID(client *kgo.Client, id [16]byte) kmsg.MetadataResponseTopic {
	f.Helper()
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{{TopicID: id}}
	answer, err := request.RequestWith(f.ctx, client)
	f.ok(err)
	return answer.Topics[0]
}

func TestATopicKeepsItsIDAndOneThatIsMadeAgainHasAnother(t *testing.T) {
	f := setup(t)
	client := f.client()
	created, err := f.admin.CreateTopic(f.ctx, 1, 1, nil, f.topic)
	f.ok(err)
	f.ok(failure(f.admin.UpdatePartitions(f.ctx, 2, f.topic)))
	f.awaitPartitions(2)
	equal(f, *f.describeByID(client, created.ID).Topic, f.topic)

	deleteByID := func() error {
		request := kmsg.NewPtrDeleteTopicsRequest()
		request.TimeoutMillis = 30_000
		request.Topics = []kmsg.DeleteTopicsRequestTopic{{TopicID: created.ID}}
		answer, err := request.RequestWith(f.ctx, client)
		f.ok(err)
		return kerr.ErrorForCode(answer.Topics[0].ErrorCode)
	}
	f.ok(deleteByID())
	again, err := f.admin.CreateTopic(f.ctx, 1, 1, nil, f.topic)
	f.ok(err)
	f.check(again.ID != created.ID, "the id %v was used again", again.ID)
	f.refused(deleteByID(), kerr.UnknownTopicID)
	eventually(f, kerr.UnknownTopicID.Code, func() int16 { return f.describeByID(client, created.ID).ErrorCode })
}

func TestOneRequestReadsTheCommitsOfSeveralGroupsAsTheyWereWritten(t *testing.T) {
	f := setup(t)
	f.create(1)
	want := map[string]int64{}
	var groups []string
	for _, offset := range []int64{-2, -7, 0, 1 << 62} {
		f.group = unique()
		f.ok(f.commit(offset))
		want[f.group], groups = offset, append(groups, f.group)
	}
	got := map[string]int64{}
	for group, answer := range f.admin.FetchManyOffsets(f.ctx, groups...) {
		f.ok(errors.Join(answer.Err, answer.Fetched.Error()))
		got[group] = answer.Fetched[f.topic][0].At
	}
	equal(f, got, want)
}

func TestOneRequestOfManyLargeBatchesIsStored(t *testing.T) {
	f := setup(t)
	f.create(20)
	value := bytes.Repeat([]byte("x"), 990_000)
	client := f.client(
		kgo.ManualFlushing(), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(kgo.NoCompression()),
	)
	// The first round has the client learn the partitions, so that the second is one request.
	for range 2 {
		outcomes := kgo.AbortingFirstErrPromise(client)
		for partition := range int32(20) {
			client.Produce(f.ctx, &kgo.Record{Partition: partition, Value: value}, outcomes.Promise())
		}
		f.ok(client.Flush(f.ctx))
		f.ok(outcomes.Err())
	}
	for _, record := range f.read(f.reader(start), 40) {
		f.check(bytes.Equal(record.Value, value), "partition %d has another value", record.Partition)
	}
}

func TestATopicThatWasMadeByFirstUseIsGrown(t *testing.T) {
	f := setup(t)
	f.send(records(0, "first"), kgo.AllowAutoTopicCreation())
	answers, err := f.admin.UpdatePartitions(f.ctx, 3, f.topic)
	f.ok(errors.Join(err, answers.Error()))
	f.awaitPartitions(3)
	f.send(records(2, "second"))
	equal(f, len(f.read(f.reader(start), 2)), 2)
}
