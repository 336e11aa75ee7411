package suite

// This file tests groups in which the broker assigns the partitions (KIP-848).

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// configureGroup changes one setting of the test's group, and waits until it applies.
func (f *fixture) configureGroup(name, value string) {
	f.Helper()
	client := f.client()
	alter := kmsg.NewPtrIncrementalAlterConfigsRequest()
	alter.Resources = []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: f.group,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: name, Value: &value}},
	}}
	altered, err := alter.RequestWith(f.ctx, client)
	f.ok(err)
	f.ok(kerr.ErrorForCode(altered.Resources[0].ErrorCode))
	describe := kmsg.NewPtrDescribeConfigsRequest()
	describe.Resources = []kmsg.DescribeConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: f.group, ConfigNames: []string{name},
	}}
	eventually(f, value, func() string {
		described, err := describe.RequestWith(f.ctx, client)
		f.ok(err)
		equal(f, len(described.Resources[0].Configs), 1)
		return *described.Resources[0].Configs[0].Value
	})
}

type topicPartition struct {
	topic string
	index int32
}

// An ownership follows the rebalance callbacks of a group's members, and fails the test if a
// partition has two owners.
type ownership struct {
	*fixture
	lock   sync.Mutex
	owners map[topicPartition]*kgo.Client
}

func setupGroup(t *testing.T, partitions int) (*fixture, *ownership) {
	f := setup(t)
	f.create(partitions)
	f.configureGroup("consumer.heartbeat.interval.ms", "500")
	return f, &ownership{fixture: f, owners: map[topicPartition]*kgo.Client{}}
}

func (o *ownership) join(options ...kgo.Opt) *kgo.Client {
	each := func(apply func(topicPartition, *kgo.Client)) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, client *kgo.Client, moved map[string][]int32) {
			o.lock.Lock()
			defer o.lock.Unlock()
			for topic, indexes := range moved {
				for _, index := range indexes {
					apply(topicPartition{topic, index}, client)
				}
			}
		}
	}
	take := each(func(partition topicPartition, client *kgo.Client) {
		if owner := o.owners[partition]; owner != nil && owner != client {
			o.Errorf("%v has two owners", partition)
		}
		o.owners[partition] = client
	})
	release := each(func(partition topicPartition, _ *kgo.Client) { delete(o.owners, partition) })
	return o.member(append(options, kgo.DisableAutoCommit(),
		kgo.OnPartitionsAssigned(take), kgo.OnPartitionsRevoked(release), kgo.OnPartitionsLost(release))...)
}

func (o *ownership) of(member *kgo.Client) map[topicPartition]bool {
	o.lock.Lock()
	defer o.lock.Unlock()
	owned := map[topicPartition]bool{}
	for partition, owner := range o.owners {
		if owner == member {
			owned[partition] = true
		}
	}
	return owned
}

// settle waits until the group is stable, and each member owns that many partitions.
func (o *ownership) settle(each int, members ...*kgo.Client) {
	o.Helper()
	eventually(o.fixture, true, func() bool {
		uneven := slices.ContainsFunc(members, func(member *kgo.Client) bool { return len(o.of(member)) != each })
		return !uneven && o.listing().GroupState == "Stable"
	})
}

func (f *fixture) listing() (group kmsg.ListGroupsResponseGroup) {
	f.Helper()
	client := f.client()
	defer client.Close()
	answer, err := kmsg.NewPtrListGroupsRequest().RequestWith(f.ctx, client)
	f.ok(err)
	for _, one := range answer.Groups {
		if one.Group == f.group {
			group = one
		}
	}
	return group
}

// consumeRound has the members read and commit one more record on each of four partitions.
func (f *fixture) consumeRound(round int, members ...*kgo.Client) {
	f.Helper()
	want := numbers(10+4*round, 14+4*round)
	var sent, got []*kgo.Record
	for partition, text := range want {
		sent = append(sent, records(int32(partition), text)...)
	}
	f.send(sent)
	for _, member := range members {
		own := f.read(member, 4/len(members))
		f.ok(member.CommitRecords(f.ctx, own...))
		got = append(got, own...)
	}
	equal(f, slices.Sorted(slices.Values(values(got))), want)
}

func TestTheBrokerSpreadsPartitionsAndReassignsThoseOfAMemberThatLeaves(t *testing.T) {
	t.Parallel()
	for name, balancer := range map[string]kgo.GroupBalancer{
		"uniform": kgo.CooperativeStickyBalancer(), "range": kgo.RangeBalancer(),
	} {
		t.Run(name, func(t *testing.T) {
			f, group := setupGroup(t, 4)
			a := group.join(kgo.ServerSideBalancer(), kgo.Balancers(balancer))
			group.settle(4, a)
			b := group.join(kgo.ServerSideBalancer(), kgo.Balancers(balancer))
			group.settle(2, a, b)
			described, err := f.admin.DescribeConsumerGroups(f.ctx, f.group)
			f.ok(errors.Join(err, described.Error()))
			equal(f, described[f.group].AssignorName, name)
			f.consumeRound(0, a, b)
			b.Close()
			group.settle(4, a)
			f.consumeRound(1, a)
			equal(f, f.commits(), map[int32]int64{0: 2, 1: 2, 2: 2, 3: 2})
		})
	}
}

func TestAPatternFindsLaterTopicsAndAddedPartitions(t *testing.T) {
	f, group := setupGroup(t, 1)
	member := group.join(kgo.ServerSideBalancer(), kgo.ConsumeRegex(), kgo.ConsumeTopics("^"+f.topic+".*"),
		kgo.MetadataMinAge(100*time.Millisecond), kgo.MetadataMaxAge(500*time.Millisecond))
	group.settle(1, member)
	f.ok(failure(f.admin.CreateTopic(f.ctx, 2, 1, nil, f.topic+"-later")))
	group.settle(3, member)
	f.ok(failure(f.admin.UpdatePartitions(f.ctx, 2, f.topic)))
	group.settle(4, member)
	equal(f, f.listing().GroupType, "consumer")
}

func TestAStaticMemberOfTheNewProtocolRestartsInPlace(t *testing.T) {
	f, group := setupGroup(t, 4)
	a := group.join(kgo.ServerSideBalancer(), kgo.InstanceID("a"))
	b := group.join(kgo.ServerSideBalancer(), kgo.InstanceID("b"))
	group.settle(2, a, b)
	owned := group.of(b)
	id, epoch := b.GroupMetadata()
	b.Close()
	// franz-go leaves without naming its instance id, which Kafka refuses. So the test leaves for it.
	leave := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	leave.Group, leave.MemberID, leave.MemberEpoch = f.group, id, -2
	sendLeave := func() error {
		answer, err := leave.RequestWith(f.ctx, a)
		f.ok(err)
		return kerr.ErrorForCode(answer.ErrorCode)
	}
	f.refused(sendLeave(), kerr.InvalidRequest)
	leave.InstanceID = kmsg.StringPtr("b")
	f.ok(sendLeave())

	back := group.join(kgo.ServerSideBalancer(), kgo.InstanceID("b"))
	group.settle(2, a, back)
	f.check(maps.Equal(group.of(back), owned), "the member had %v, and now has %v", owned, group.of(back))
	_, later := back.GroupMetadata()
	equal(f, later, epoch)
}

func TestAPartitionNeverHasTwoOwnersWhileMembersComeAndGo(t *testing.T) {
	f, group := setupGroup(t, 12)
	var members []*kgo.Client
	for step := range 10 {
		member := group.join(kgo.ServerSideBalancer())
		eventually(f, true, func() bool { return len(group.of(member)) > 0 })
		if members = append(members, member); len(members) > 4 {
			members[step%4].Close()
			members = slices.Delete(members, step%4, step%4+1)
		}
	}
	group.settle(3, members...)
}

func TestAGroupMovesToTheNewProtocolAndBackWhileItConsumes(t *testing.T) {
	t.Parallel()
	for _, balancer := range []kgo.GroupBalancer{kgo.RangeBalancer(), kgo.CooperativeStickyBalancer()} {
		t.Run(balancer.ProtocolName(), func(t *testing.T) {
			f, group := setupGroup(t, 4)
			classic, modern := kgo.Balancers(balancer), kgo.ServerSideBalancer()
			older := group.join(classic)
			var types []string
			for round, protocol := range []kgo.Opt{classic, modern, modern, classic, classic} {
				newer := group.join(protocol)
				group.settle(2, older, newer)
				f.consumeRound(round, older, newer)
				types = append(types, f.listing().GroupType)
				older.Close()
				older = newer
			}
			equal(f, strings.Join(types, " "), "classic consumer consumer consumer classic")
		})
	}
}

func TestAMemberThatJoinsAndFallsSilentExpires(t *testing.T) {
	f, group := setupGroup(t, 2)
	f.configureGroup("consumer.session.timeout.ms", "6000")
	join := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	join.Group, join.MemberID, join.RebalanceTimeoutMillis = f.group, unique(), 60_000
	join.SubscribedTopicNames, join.Topics = []string{f.topic}, []kmsg.ConsumerGroupHeartbeatRequestTopic{}
	start := time.Now()
	answer, err := join.RequestWith(f.ctx, f.client())
	f.ok(err)
	f.ok(kerr.ErrorForCode(answer.ErrorCode))
	equal(f, answer.HeartbeatIntervalMillis, 500)

	group.settle(2, group.join(kgo.ServerSideBalancer()))
	f.check(time.Since(start) > 5*time.Second, "the member expired after only %v", time.Since(start))
}

func TestHeartbeatsAndCommitsWithAWrongMemberOrEpochAreRefused(t *testing.T) {
	f, _ := setupGroup(t, 1)
	client, id := f.client(), unique()
	beat := func(epoch int32, changes ...func(*kmsg.ConsumerGroupHeartbeatRequest)) (int32, error) {
		request := kmsg.NewPtrConsumerGroupHeartbeatRequest()
		request.Group, request.MemberID, request.MemberEpoch = f.group, id, epoch
		if epoch == 0 {
			request.RebalanceTimeoutMillis, request.SubscribedTopicNames = 30_000, []string{f.topic}
			request.Topics = []kmsg.ConsumerGroupHeartbeatRequestTopic{}
		}
		for _, change := range changes {
			change(request)
		}
		answer, err := request.RequestWith(f.ctx, client)
		f.ok(err)
		return answer.MemberEpoch, kerr.ErrorForCode(answer.ErrorCode)
	}
	topics, err := f.admin.ListTopics(f.ctx, f.topic)
	f.ok(err)
	commit := func(member string, epoch int32) error {
		request := kmsg.NewPtrOffsetCommitRequest()
		request.Group, request.MemberID, request.Generation = f.group, member, epoch
		request.Topics = []kmsg.OffsetCommitRequestTopic{{
			Topic: f.topic, TopicID: topics[f.topic].ID,
			Partitions: []kmsg.OffsetCommitRequestTopicPartition{{LeaderEpoch: -1}},
		}}
		answer, err := request.RequestWith(f.ctx, client)
		f.ok(err)
		return kerr.ErrorForCode(answer.Topics[0].Partitions[0].ErrorCode)
	}
	type heartbeat = kmsg.ConsumerGroupHeartbeatRequest
	f.refused(failure(beat(0, func(r *heartbeat) { r.ServerAssignor = kmsg.StringPtr("no-such") })), kerr.UnsupportedAssignor)
	f.refused(failure(beat(0, func(r *heartbeat) { r.SubscribedTopicNames = nil })), kerr.InvalidRequest)
	f.refused(failure(beat(0, func(r *heartbeat) { r.MemberID = "" })), kerr.InvalidRequest)

	epoch, err := beat(0)
	f.ok(err)
	f.ok(commit(id, epoch))
	f.refused(commit(id, epoch+1), kerr.StaleMemberEpoch)
	f.refused(commit("stranger", epoch), kerr.UnknownMemberID)
	f.refused(failure(beat(epoch+1)), kerr.FencedMemberEpoch)
	f.ok(failure(beat(epoch)))
	left, err := beat(-1)
	f.ok(err)
	equal(f, left, -1)
	f.refused(failure(beat(epoch)), kerr.UnknownMemberID)
}
