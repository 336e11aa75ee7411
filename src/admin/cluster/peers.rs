//! Requests to the other brokers of a cluster, and the answers to theirs.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::admin::kafka::lag;
use crate::admin::monitoring::topic_stats::Reach;
use crate::admin::monitoring::{connections, topic_stats};
use crate::admin::storage::{moves, shard_backups};
use crate::admin::{Admin, answer};
use crate::catalog::Change;
use crate::catalog::members::Member;
use crate::cluster::messages::{decode, encode};
use crate::cluster::{PeerRequest, Peers, budgets, next_beat, prefetch};
use crate::engine::{MoveStep, Op};
use crate::format::Footprint;
use crate::quota::Level;
use crate::runtime::clock;
use crate::types::wire::Wire;
use crate::types::{Refusal, ShardId};

/// How long a catalog change waits for another broker to apply it. A slower broker applies the
/// change when the catalog's store has it there.
const TELL_PATIENCE: Duration = Duration::from_secs(2);
const LOOK_EVERY_MS: u64 = 100;

pub(in crate::admin) async fn serve(admin: &Admin) -> Infallible {
    let Some(peers) = admin.cluster.as_ref().map(|cluster| &cluster.peers) else {
        return std::future::pending().await;
    };
    let follow = async {
        loop {
            next_beat(LOOK_EVERY_MS).await;
            admin.follow(peers).await;
            peers.forget_strangers(&admin.catalog.snapshot().owner_table().unwrap_or_default());
        }
    };
    let (own, own_peers) = (admin.clone(), peers.clone());
    let respond = move |revision, request: Vec<u8>| {
        let (admin, peers) = (own.clone(), own_peers.clone());
        async move { admin.answer_peer(&peers, revision, &request).await }
    };
    tokio::select! {
            never = follow => never,
            never = peers.listen(respond) => never,
            never = budgets::report(peers) => never,
    never = moves::tidy_abandoned(admin) => never,
            never = prefetch::exchange(peers, admin.cores.prefetch_queues()) => never,
        }
}

impl Admin {
    /// The broker that owns the shard, or `None` if this broker does.
    pub(in crate::admin) fn other_owner(
        &self,
        shard: ShardId,
    ) -> Result<Option<Arc<Member>>, Refusal> {
        let catalog = self.catalog.snapshot();
        if catalog.serves(shard) { Ok(None) } else { catalog.owner(shard) }
    }

    pub(in crate::admin) async fn ask<T: Wire>(
        &self,
        member: &Member,
        peer_request: &PeerRequest,
    ) -> Result<T, Refusal> {
        self.cluster
            .as_ref()
            .expect("only a cluster has members")
            .peers
            .ask(member, peer_request)
            .await
    }

    /// Asks the other brokers to apply the current catalog.
    pub(in crate::admin) async fn tell_others(&self) {
        let owner_table = self.catalog.snapshot().owner_table().unwrap_or_default();
        let told = owner_table.others().map(|other| {
            tokio::time::timeout(TELL_PATIENCE, self.ask::<()>(other, &PeerRequest::Nothing))
        });
        join_all(Vec::from_iter(told)).await;
    }

    /// Applies other brokers' catalog changes to this broker's partitions and connections.
    async fn follow(&self, peers: &Peers) {
        let _in_turn = peers.following.lock().await;
        let levels = std::collections::HashSet::<Level>::from_iter(self.catalog.take_foreign());
        let catalog = self.catalog.snapshot();
        // These fail only when the broker is stopping.
        for level in &levels {
            _ = self.refresh(&catalog.partitions_under(level)).await;
        }
        for tenant in BTreeSet::from_iter(levels.iter().map(Level::tenant)) {
            _ = self.recheck(tenant).await;
        }
        if self.catalog.take_foreign_users() {
            _ = self.recheck(None).await;
        }
    }

    async fn answer_peer(
        &self,
        peers: &Peers,
        revision: u64,
        peer_request: &[u8],
    ) -> Result<Vec<u8>, Refusal> {
        if revision > self.catalog.revision() {
            answer(|reply| self.catalog.submit(Change::Nothing, reply)).await??;
        }
        self.follow(peers).await;

        let (cores, catalog) = (&self.cores, self.catalog.snapshot());
        match decode(peer_request)? {
            PeerRequest::Nothing => encode(&()),
            PeerRequest::Call(shard, mut op) => {
                if let Op::InternalPublish(publish) = &mut op {
                    publish
                        .copies
                        .iter_mut()
                        .for_each(|forwarded| forwarded.footprint = Footprint::of(&forwarded.body));
                }
                encode(&self.call_shard(shard, op).await?)
            }
            PeerRequest::Readings(shard, ids) => {
                encode(&answer(|reply| cores.readings(shard, ids, reply)).await?)
            }
            PeerRequest::LiveBytes(shard) => {
                encode(&answer(|reply| cores.live_bytes(shard, reply)).await?)
            }
            PeerRequest::Groups(shard, prefix, only) => {
                encode(&answer(|reply| cores.groups(shard, prefix, only, reply)).await?)
            }
            PeerRequest::Readers(topic, groups) => {
                encode(&lag::local_readers(self, &topic, groups).await?)
            }
            PeerRequest::Subscribers(shard, topic) => {
                encode(&lag::local_subscribers(self, shard, topic).await?)
            }
            PeerRequest::Connections(start, topic) => {
                encode(&connections::local_page(self, start, topic).await?)
            }
            PeerRequest::Usages => {
                let usages = topic_stats::usages(self, Reach::Broker).await?;
                let named = catalog.all_namespaces().filter_map(|(name, one)| {
                    Some((name.clone(), *usages.get(&one.budget.as_ref()?.account.id)?))
                });
                encode(&Vec::from_iter(named))
            }
            PeerRequest::PrefetchQueues(asker, inquiries) => {
                let brokers = (asker, catalog.owner_table().unwrap_or_default().me);
                encode(&cores.prefetch_queues().answer(brokers, &inquiries, clock::steady_ms()))
            }
            PeerRequest::MoveStep(shard, partition, token, mut step) => {
                if let MoveStep::Import(entries) = &mut step {
                    entries
                        .iter_mut()
                        .for_each(|entry| entry.footprint = Footprint::of(&entry.body));
                }
                encode(&moves::take_step_here(self, shard, partition, token, step).await?)
            }
            PeerRequest::Backup(id, step) => shard_backups::take_step(self, id, step).await,
            PeerRequest::SetDraining(is_draining) => {
                let switch =
                    self.cluster.as_ref().and_then(|cluster| cluster.set_draining.as_ref());
                encode(&switch
                    .ok_or_else(|| Refusal::not_allowed("the broker is not stateless"))?(
                    is_draining,
                ))
            }
            PeerRequest::Tunnel(shard, id, step) => {
                encode(&answer(|reply| cores.serve_tunnel(shard, id, step, reply)).await??)
            }
            PeerRequest::Spent(report) => encode(&peers.ledger.take(report, &catalog)),
        }
    }
}
