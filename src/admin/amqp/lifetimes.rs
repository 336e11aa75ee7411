//! Deletes the queues whose time is over: those that have lost their last consumer, those that have been unused for
//! too long, and those whose broker has stopped.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::stream::{self, StreamExt};

use super::{change, subscription_status};
use crate::admin::Admin;
use crate::catalog::queues::QueueChange;
use crate::catalog::{Placement, Snapshot};
use crate::cluster::next_beat;
use crate::types::{PartitionId, Refusal};

const LOOK_EVERY_MS: u64 = 100;
/// A broker that has not been heard for this long has lost its connections, and so its exclusive queues.
const ABSENCE: Duration = Duration::from_secs(10);
/// When to look at an auto-delete queue whose shard may not have heard yet that a consumer has left.
const EARLY_PAUSES_MS: [u64; 4] = [0, 20, 200, 2000];
const MAX_CONCURRENT: usize = 64;
const MAX_DELETED_AT_ONCE: usize = 256;

fn placement(catalog: &Snapshot, id: PartitionId) -> Option<Placement> {
    catalog.partition(id).map(|found| Placement { id, shard: found.shard, index: 0 })
}

async fn delete(admin: &Admin, queues: &[PartitionId]) -> Result<(), Refusal> {
    for some in queues.chunks(MAX_DELETED_AT_ONCE) {
        change(admin, QueueChange::Delete(some.into())).await?;
    }
    Ok(())
}

pub(super) async fn auto_delete(
    admin: &Admin,
    mut queues: Vec<PartitionId>,
    is_early: bool,
) -> Result<(), Refusal> {
    for pause_ms in &EARLY_PAUSES_MS[..if is_early { EARLY_PAUSES_MS.len() } else { 1 }] {
        if *pause_ms > 0 && !queues.is_empty() {
            tokio::time::sleep(Duration::from_millis(*pause_ms)).await;
        }
        let (catalog, mut unused) = (admin.catalog.snapshot(), Vec::new());
        for queue in
            std::mem::take(&mut queues).into_iter().filter_map(|id| placement(&catalog, id))
        {
            let is_unused = subscription_status(admin, queue, false)
                .await
                .is_ok_and(|status| status.consumers == 0);
            if is_unused { &mut unused } else { &mut queues }.push(queue.id);
        }
        delete(admin, &unused).await?;
    }
    Ok(())
}

/// Deletes the queues that this broker's last run has left, once. A client that recovers after a restart must not
/// declare an auto-delete exchange first, or the exchange would then go with the client's old queue.
pub(super) async fn clear_left_overs(admin: &Admin) -> Result<(), Refusal> {
    let clear = async || {
        let catalog = admin.catalog.snapshot();
        let here = catalog.host(admin.cores.started_ms());
        let left = catalog.temporary_queues().filter(|(_, record)| record.is_left_over(here));
        delete(admin, &Vec::from_iter(left.map(|(queue, _)| queue.id))).await
    };
    admin.left_overs_cleared.get_or_try_init(clear).await.copied()
}

/// What is known of the queues that end with their broker or expire.
#[derive(Default)]
struct Watch {
    revision: Option<u64>,
    /// The queues that expire, each with its limit in milliseconds and the earliest time at which it can.
    expiring: HashMap<PartitionId, (u64, Instant)>,
    /// The other brokers that have exclusive queues.
    hosts: BTreeSet<u32>,
    absent_since: HashMap<u32, Instant>,
}

pub(in crate::admin) async fn enforce(admin: &Admin) -> Infallible {
    let mut watch = Watch::default();
    loop {
        let (revision, catalog) = (admin.catalog.revision(), admin.catalog.snapshot());
        if catalog.owner_table().is_none_or(|table| table.is_member()) {
            let mut ended = watch.orphans(admin, (&catalog, revision));
            ended.extend(watch.expired(admin, &catalog).await);
            if let Err(refusal) = delete(admin, &ended).await {
                tracing::warn!("cannot delete queues whose time is over: {refusal}");
                watch.revision = None;
                tokio::time::sleep(ABSENCE).await;
            }
        }
        drop(catalog);
        next_beat(LOOK_EVERY_MS).await;
    }
}

impl Watch {
    /// The queues whose broker has stopped. Also brings the watch up to date with the catalog.
    fn orphans(
        &mut self,
        admin: &Admin,
        (catalog, revision): (&Snapshot, u64),
    ) -> Vec<PartitionId> {
        let (here, now, table) =
            (catalog.host(admin.cores.started_ms()), Instant::now(), catalog.owner_table());
        let is_absent =
            |member: &&u32| !table.as_ref().is_some_and(|table| table.members.contains_key(member));
        let absent = self.hosts.iter().filter(is_absent);
        self.absent_since = absent
            .map(|member| (*member, self.absent_since.get(member).copied().unwrap_or(now)))
            .collect();
        let gone = Vec::from_iter(
            self.absent_since
                .iter()
                .filter(|(_, since)| now - **since > ABSENCE)
                .map(|(member, _)| *member),
        );
        if self.revision.replace(revision) == Some(revision) && gone.is_empty() {
            return Vec::new();
        }
        let (known, mut orphans) = (std::mem::take(&mut self.expiring), Vec::new());
        self.hosts.clear();
        for (Placement { id, .. }, record) in catalog.temporary_queues() {
            let other = record.host.map(|host| host.member).filter(|member| *member != here.member);
            self.hosts.extend(other);
            orphans.extend(
                (record.is_left_over(here) || other.is_some_and(|member| gone.contains(&member)))
                    .then_some(id),
            );
            let expiry = record.expires_ms.map(|limit_ms| {
                known
                    .get(&id)
                    .copied()
                    .filter(|(was_ms, _)| *was_ms == limit_ms)
                    .unwrap_or((limit_ms, now))
            });
            self.expiring.extend(expiry.map(|expiry| (id, expiry)));
        }
        orphans
    }

    /// The queues on this broker's shards that have been unused for too long.
    async fn expired(&mut self, admin: &Admin, catalog: &Snapshot) -> Vec<PartitionId> {
        let now = Instant::now();
        let due = self
            .expiring
            .iter()
            .filter(|(_, (_, at))| *at <= now)
            .filter_map(|(id, _)| placement(catalog, *id));
        let own = Vec::from_iter(due.filter(|queue| catalog.serves(queue.shard)));
        let ask = |queue: Placement| async move {
            (queue.id, subscription_status(admin, queue, false).await)
        };
        let (answers, mut expired) =
            (stream::iter(own).map(ask).buffer_unordered(MAX_CONCURRENT), Vec::new());
        for (id, status) in answers.collect::<Vec<_>>().await {
            let (limit_ms, at) = self.expiring.get_mut(&id).expect("it was just listed");
            let left_ms = limit_ms.saturating_sub(status.map_or(0, |status| status.unused_ms));
            *at = now + Duration::from_millis(left_ms);
            expired.extend((left_ms == 0).then_some(id));
        }
        expired
    }
}
