package suite

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// A watched member counts the partitions that it is given and that are taken from it.
type watched struct {
	*kgo.Client
	assigned, revoked atomic.Int32
}

func (f *fixture) watch() *watched {
	count := func(total *atomic.Int32) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, moved map[string][]int32) {
			total.Add(int32(len(moved[f.topic])))
		}
	}
	w := &watched{}
	w.Client = f.member(kgo.OnPartitionsAssigned(count(&w.assigned)), kgo.OnPartitionsRevoked(count(&w.revoked)))
	return w
}

func TestASecondMemberTakesOnlyItsShare(t *testing.T) {
	f := setup(t)
	f.create(4)
	sendToEach := func(texts ...string) {
		var all []*kgo.Record
		for partition, text := range texts {
			all = append(all, records(int32(partition), text)...)
		}
		f.send(all)
	}
	sendToEach(numbers(0, 4)...)
	a := f.watch()
	f.read(a.Client, 4)
	f.ok(a.CommitUncommittedOffsets(f.ctx))

	b := f.watch()
	eventually(f, 2, b.assigned.Load)
	equal(f, a.revoked.Load(), 2)
	sendToEach(numbers(4, 8)...)
	got := values(append(f.read(a.Client, 2), f.read(b.Client, 2)...))
	equal(f, slices.Sorted(slices.Values(got)), numbers(4, 8))

	b.Close()
	eventually(f, 6, a.assigned.Load)
	equal(f, a.revoked.Load(), 2)
}

func TestTheNextMemberResumesAtTheCommit(t *testing.T) {
	f := setup(t)
	f.create(1)
	f.send(records(0, numbers(0, 10)...))
	a := f.member(kgo.DisableAutoCommit())
	f.ok(a.CommitRecords(f.ctx, f.read(a, 10)[3]))
	equal(f, f.commits(), map[int32]int64{0: 4})
	f.refused(f.commit(8), kerr.UnknownMemberID)
	a.Close()

	b := f.member(kgo.DisableAutoCommit())
	equal(f, values(f.read(b, 6)), numbers(4, 10))
	b.Close()

	f.ok(f.commit(8))
	equal(f, values(f.read(f.member(), 2)), numbers(8, 10))
}

func TestAGroupIsListedDescribedAndDeleted(t *testing.T) {
	f := setup(t)
	f.create(1)
	f.send(records(0, numbers(0, 10)...))
	member := f.member(kgo.DisableAutoCommit(), kgo.ClientID("watched"))
	f.ok(member.CommitRecords(f.ctx, f.read(member, 10)[2]))
	state := func() string {
		groups, err := f.admin.ListGroups(f.ctx)
		f.ok(err)
		return groups[f.group].State
	}
	equal(f, state(), "Stable")

	described, err := f.admin.DescribeGroups(f.ctx, f.group)
	f.ok(errors.Join(err, described.Error()))
	group := described[f.group]
	equal(f, group.Protocol, "cooperative-sticky")
	equal(f, len(group.Members), 1)
	equal(f, group.Members[0].ClientID, "watched")
	equal(f, group.AssignedPartitions().Topics(), []string{f.topic})
	lags, err := f.admin.Lag(f.ctx, f.group)
	f.ok(errors.Join(err, lags.Error()))
	equal(f, lags[f.group].Lag.Total(), 7)

	f.refused(failure(f.admin.DeleteGroup(f.ctx, f.group)), kerr.NonEmptyGroup)
	member.Close()
	eventually(f, "Empty", state)
	f.ok(failure(f.admin.DeleteGroup(f.ctx, f.group)))
	equal(f, state(), "")
	f.refused(failure(f.admin.DeleteGroup(f.ctx, f.group)), kerr.GroupIDNotFound)
}
