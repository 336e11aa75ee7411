//! A cheap summary of a partition, for callers that scan every partition. Nothing is read from
//! disk.

use crate::engine::Traffic;
use crate::engine::partition::Partition;
use crate::engine::scope::Subscriptions;
use crate::log::{AppendTime, Sizes};
use crate::quota::Limit;
use crate::types::Offset;
use crate::types::transaction::TransactionId;

#[derive(Debug, Default)]
pub struct PartitionSummary {
    pub traffic: Traffic,
    pub stored_bytes: u64,
    pub producers: u64,
    pub subscriptions: Vec<Lag>,
    /// The lag of a Kafka group that has no commit on this partition.
    pub uncommitted_group: Option<Lag>,
    /// The backlog's quotas, in bytes and in milliseconds.
    pub quotas: [Option<u64>; 2],
    pub open_transactions: u64,
    /// The open transaction that holds the readers back.
    pub blocking_transaction: Option<TransactionId>,
}

#[derive(Clone, Debug, Default)]
pub struct Lag {
    pub name: String,
    /// Whether the subscription retains its backlog, and so counts towards the quotas.
    pub is_durable: bool,
    pub backlog: u64,
    pub backlog_bytes: u64,
    pub unacked: u64,
    pub consumers: u64,
    /// The offset and append time of the backlog's first message.
    pub oldest: Option<(Offset, AppendTime)>,
    /// The dead letters that their topic has yet to take.
    pub pending_dead_letters: u64,
}

impl PartitionSummary {
    pub fn of(partition: &Partition, subscriptions: &Subscriptions, sizes: &dyn Sizes) -> Self {
        let track = partition.retained.track;
        let lag = |name: &String, floor: Offset, backlog: u64| {
            let first = Some(partition.retained.next_kept(floor)).filter(|_| backlog > 0);
            Lag {
                name: name.clone(),
                is_durable: false,
                backlog,
                backlog_bytes: first.map_or(0, |first| {
                    sizes
                        .stored_bytes(track, first)
                        .saturating_sub(partition.retained.aborted_bytes_from(first))
                }),
                unacked: 0,
                consumers: 0,
                pending_dead_letters: 0,
                oldest: first.and_then(|first| {
                    let time = sizes.append_time(track, first)?;
                    Some((
                        first,
                        AppendTime { clock_offset_ms: partition.timeline.offset_ms(), ..time },
                    ))
                }),
            }
        };
        let subscriptions = partition.subscriptions.iter().map(|(name, id)| {
            let subscription = &subscriptions[id];
            let (floor, backlog) = subscription.standing(partition);
            let live = subscription.dispatcher.as_deref();
            Lag {
                is_durable: subscription.durable,
                unacked: live.map_or(0, |live| live.unacked()),
                consumers: live.map_or(0, |live| live.consumer_count() as u64),
                pending_dead_letters: subscription
                    .policy_state
                    .as_ref()
                    .map_or(0, |state| state.letters.count()),
                ..lag(name, floor, backlog)
            }
        });
        let group_lag = |name: &String, position: Offset| {
            lag(name, position, partition.messages_from(position))
        };
        let groups =
            partition.groups.iter().map(|(name, commit)| group_lag(name, commit.position()));
        Self {
            traffic: partition.counts.traffic.get(),
            stored_bytes: partition
                .retained
                .tracks()
                .map(|track| sizes.stored_bytes(track, 0))
                .sum(),
            producers: partition.producer_access.attached as u64,
            subscriptions: subscriptions.chain(groups).collect(),
            uncommitted_group: Some(group_lag(&String::new(), 0)),
            open_transactions: partition
                .participant
                .as_ref()
                .map_or(0, |one| one.open_count() as u64),
            blocking_transaction: partition.oldest_holding_transaction(),
            quotas: [Limit::BacklogQuota, Limit::BacklogAge]
                .map(|limit| partition.gauges.budgets().policy(limit)?.0.amount),
        }
    }
}
