package suite

import (
	"errors"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
)

func TestATopicIsCreatedGrownAndDeleted(t *testing.T) {
	f := setup(t)
	created, err := f.admin.CreateTopic(f.ctx, 2, -1, nil, f.topic)
	f.ok(err)
	equal(f, created.NumPartitions, 2)
	equal(f, created.ReplicationFactor, 1)
	f.awaitPartitions(2)
	f.refused(failure(f.admin.CreateTopic(f.ctx, 2, 1, nil, f.topic)), kerr.TopicAlreadyExists)

	resize := func(count int) error {
		answers, err := f.admin.UpdatePartitions(f.ctx, count, f.topic)
		return errors.Join(err, answers.Error())
	}
	f.ok(resize(3))
	f.awaitPartitions(3)
	f.refused(resize(2), kerr.InvalidPartitions)
	metadata, err := f.admin.Metadata(f.ctx, f.topic)
	f.ok(err)
	equal(f, len(metadata.Topics[f.topic].Partitions), 3)
	for _, partition := range metadata.Topics[f.topic].Partitions {
		f.check(slices.Contains(metadata.Brokers.NodeIDs(), partition.Leader), "no broker leads %v", partition)
		equal(f, partition.ISR, []int32{partition.Leader})
	}

	listed := func() bool {
		topics, err := f.admin.ListTopics(f.ctx)
		f.ok(err)
		return topics.Has(f.topic)
	}
	eventually(f, true, listed)
	f.ok(failure(f.admin.DeleteTopic(f.ctx, f.topic)))
	eventually(f, false, listed)
	f.refused(failure(f.admin.DeleteTopic(f.ctx, f.topic)), kerr.UnknownTopicOrPartition)
}

func TestConfigsAreSetAndChanged(t *testing.T) {
	f := setup(t)
	created, err := f.admin.CreateTopic(f.ctx, 1, 1, map[string]*string{"retention.ms": new("3600000")}, f.topic)
	f.ok(err)
	answered := created.Configs["retention.ms"]
	equal(f, answered.MaybeValue(), "3600000")
	f.awaitPartitions(1)
	settings := func() [2]string {
		described, err := f.admin.DescribeTopicConfigs(f.ctx, f.topic)
		f.ok(err)
		f.ok(described[0].Err)
		all := map[string]string{}
		for _, config := range described[0].Configs {
			all[config.Key] = config.MaybeValue()
		}
		return [2]string{all["retention.ms"], all["cleanup.policy"]}
	}
	set := func(name, value string) error {
		answers, err := f.admin.AlterTopicConfigs(f.ctx, []kadm.AlterConfig{{Name: name, Value: &value}}, f.topic)
		f.ok(err)
		return answers[0].Err
	}
	equal(f, settings(), [2]string{"3600000", "delete"})
	f.ok(set("cleanup.policy", "compact"))
	eventually(f, [2]string{"3600000", "compact"}, settings)
	f.refused(set("no.such", "1"), kerr.InvalidConfig)
}

func TestRecordsAreDeleted(t *testing.T) {
	f := setup(t)
	f.create(1)
	f.send(records(0, numbers(0, 10)...))
	var before kadm.Offsets
	before.AddOffset(f.topic, 0, 6, -1)
	deleted, err := f.admin.DeleteRecords(f.ctx, before)
	f.ok(errors.Join(err, deleted.Error()))
	equal(f, deleted[f.topic][0].LowWatermark, 6)
	equal(f, f.offset(f.admin.ListStartOffsets(f.ctx, f.topic)), 6)
	equal(f, values(f.read(f.reader(start), 4)), numbers(6, 10))
}
