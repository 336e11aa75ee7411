//! Moving partitions between shards: which to move, and the one job that does it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::moves::RecordedMove;
use crate::admin::http::extract::{Body, Target, integer};
use crate::admin::http::routes::Need::SuperUser;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::{Change, Placement, Pool, Snapshot};
use crate::engine::{AdminOp, EventKind, MoveStep, Op};
use crate::server::shard::mover::{Shards, Side, move_partition};
use crate::types::{PartitionId, Refusal, ShardId, TopicName, lock};

/// Concurrent moves share their fsyncs. Each move holds a few MiB of memory.
const MOVES_AT_ONCE: usize = 8;
const MAX_ERRORS: usize = 10;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes.at("/rebalance").get(SuperUser, status).post(SuperUser, start);
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    /// Counts the jobs since the start.
    id: u64,
    is_running: bool,
    planned: usize,
    moved: usize,
    failed: usize,
    copied_bytes: u64,
    /// The first `MAX_ERRORS` errors.
    errors: Vec<String>,
    #[serde(skip)]
    moving: BTreeSet<PartitionId>,
}

#[derive(Default)]
pub struct Job(Mutex<Progress>);

impl Job {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.0)
    }

    pub fn is_moving(&self, id: PartitionId) -> bool {
        self.progress().moving.contains(&id)
    }
}

#[derive(Clone, Copy, Debug)]
struct Move {
    partition: Placement,
    to: ShardId,
}

/// The fewest moves that leave the shards' partition counts within one of each other. Partitions
/// that share a shard with the most others of their topic move first.
fn even_out(topics: &[Vec<Placement>], pool: Pool) -> Vec<Move> {
    let (mut counts, mut crowded) = (vec![0usize; pool.shards as usize], Vec::new());
    let mut together = BTreeMap::<(usize, ShardId), usize>::new();
    for (topic, one) in
        topics.iter().enumerate().flat_map(|(topic, all)| all.iter().map(move |one| (topic, *one)))
    {
        counts[one.shard.place() as usize] += 1;
        let before = together.entry((topic, one.shard)).or_default();
        crowded.push((std::mem::replace(before, *before + 1), topic, one));
    }
    // The remainder stays with the fullest shards.
    let (total, mut fullest): (usize, Vec<_>) = (counts.iter().sum(), (0..counts.len()).collect());
    fullest.sort_by_key(|shard| std::cmp::Reverse(counts[*shard]));
    let mut shares = vec![total / counts.len(); counts.len()];
    fullest.iter().take(total % counts.len()).for_each(|shard| shares[*shard] += 1);

    crowded.sort_by_key(|(before, ..)| std::cmp::Reverse(*before));
    let mut moves = Vec::new();
    for (_, topic, partition) in crowded {
        let from = partition.shard.place() as usize;
        if counts[from] > shares[from] {
            let short =
                pool.all().filter(|to| counts[to.place() as usize] < shares[to.place() as usize]);
            let to = short
                .min_by_key(|to| {
                    (together.get(&(topic, *to)).copied(), counts[to.place() as usize])
                })
                .expect("a surplus is another's lack");
            *together.entry((topic, to)).or_default() += 1;
            counts[from] -= 1;
            counts[to.place() as usize] += 1;
            moves.push(Move { partition, to });
        }
    }
    moves
}

/// Plans the moves. `asked` may name a `topic`, and also a `shard` to move the whole topic to.
fn plan(catalog: &Snapshot, asked: &Value) -> Result<Vec<Move>, Refusal> {
    if !(asked.is_null()
        || asked
            .as_object()
            .is_some_and(|fields| fields.keys().all(|name| name == "topic" || name == "shard")))
    {
        return Err(Refusal::malformed("the body may have a topic, and with that a shard"));
    }
    if asked["topic"].is_null() && asked["shard"].is_null() {
        // A partition stays in its namespace's pool.
        let within = |(_, pool): (_, Pool)| {
            let stored = catalog.all_topics().filter(|(name, _)| {
                name.is_persistent() && catalog.pool_of(name.namespace()) == pool
            });
            even_out(
                &stored.map(|(_, topic)| topic.partitions().collect()).collect::<Vec<_>>(),
                pool,
            )
        };
        return Ok(catalog.pools().flat_map(within).collect());
    }
    let name: TopicName = asked["topic"]
        .as_str()
        .ok_or_else(|| Refusal::malformed("name the topic to move"))?
        .parse()?;
    let partitions = catalog.resolve(&name)?.partitions;
    let pool = catalog.pool_of(name.namespace());
    if !name.is_persistent() {
        return Err(Refusal::not_allowed(format!(
            "{name} stores nothing to move; delete it and use it again"
        )));
    }
    if asked["shard"].is_null() {
        return Ok(even_out(&[partitions], pool));
    }
    let to = integer(&asked["shard"]).and_then(|shard| u32::try_from(shard).ok()).map(ShardId);
    let to = to.filter(|shard| pool.has(*shard)).ok_or_else(|| {
        Refusal::not_found(format!(
            "there is no such shard for this topic; choose {} to {}",
            pool.shard(0),
            pool.shard(pool.shards - 1)
        ))
    })?;
    Ok(partitions
        .into_iter()
        .filter(|one| one.shard != to)
        .map(|partition| Move { partition, to })
        .collect())
}

async fn status(State(admin): State<Admin>) -> Json<Progress> {
    Json(admin.rebalance.progress().clone())
}

async fn start(State(admin): State<Admin>, target: Target, Body(asked): Body) -> Api<Json<Value>> {
    // A plan holds only while no other job moves anything.
    let mut progress = admin.rebalance.progress();
    if progress.is_running {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            "a rebalance is running; wait for it to end",
        ));
    }
    let catalog = admin.catalog.snapshot();
    let moves = plan(&catalog, &asked)?;
    let listed = moves.iter().map(|Move { partition, to }| {
        json!({ "topic": catalog.partition(partition.id).map(|found| &*found.name), "from": partition.shard.0, "to": to.0 })
    });
    let mut answer = json!({ "moves": listed.collect::<Vec<_>>() });
    if !target.flag("dryRun") {
        *progress = Progress {
            id: progress.id + 1,
            is_running: true,
            planned: moves.len(),
            ..Progress::default()
        };
        answer["id"] = progress.id.into();
        tokio::spawn(run(admin.clone(), moves));
    }
    Ok(Json(answer))
}

async fn run(admin: Admin, moves: Vec<Move>) {
    stream::iter(moves)
        .for_each_concurrent(MOVES_AT_ONCE, |one| Mover(&admin, one, None).run())
        .await;
    admin.rebalance.progress().is_running = false;
}

/// In a cluster, it also has the catalog's record of the move.
struct Mover<'a>(&'a Admin, Move, Option<RecordedMove<'a>>);

impl Mover<'_> {
    async fn carry_out(&mut self) -> Result<(), Refusal> {
        let Self(admin, Move { partition, to }, _) = *self;
        if admin.cluster.is_none() {
            return move_partition(self).await;
        }
        let recorded =
            *self.2.insert(RecordedMove::begin(admin, partition.id, partition.shard, to).await?);
        match move_partition(self).await {
            // If this fails, the record is left to `tidy_abandoned`.
            Ok(()) => recorded.forget().await.or(Ok(())),
            Err(refusal) => {
                if recorded.tidy().await.is_ok_and(|is_moved| is_moved) {
                    Ok(())
                } else {
                    Err(refusal)
                }
            }
        }
    }

    async fn run(mut self) {
        let Self(admin, Move { partition, to }, _) = self;
        admin.rebalance.progress().moving.insert(partition.id);
        let outcome = self.carry_out().await;
        // The new shard has not yet loaded the partition's policies.
        let outcome = outcome.and(admin.refresh(&[Placement { shard: to, ..partition }]).await);
        let (catalog, mut progress) = (admin.catalog.snapshot(), admin.rebalance.progress());
        progress.moving.remove(&partition.id);
        match (outcome, catalog.partition(partition.id)) {
            (Ok(()), _) => progress.moved += 1,
            (Err(_), None) => progress.planned -= 1,
            (Err(refusal), Some(found)) => {
                let error = format!("{} was not moved to shard {to}: {refusal}", found.name);
                tracing::warn!("{error}");
                progress.failed += 1;
                progress.errors.push(error);
                progress.errors.truncate(MAX_ERRORS);
            }
        }
    }
}

impl Shards for Mover<'_> {
    async fn step(&self, side: Side, step: MoveStep) -> Result<EventKind, Refusal> {
        let Self(admin, Move { partition, to }, recorded) = *self;
        let shard = if side == Side::Source { partition.shard } else { to };
        match recorded {
            Some(recorded) => recorded.step(shard, step).await,
            None => admin.call_shard(shard, Op::Admin(partition.id, AdminOp::Move(step))).await,
        }
    }

    async fn swap(&self) -> Result<u64, Refusal> {
        let Self(admin, Move { partition, to }, recorded) = *self;
        let _no_backup = admin.placement.read().await;
        match recorded {
            Some(recorded) => recorded.commit().await?,
            None => _ = admin.change(Change::MovePartition(partition.id, to)).await?,
        }
        Ok(admin.catalog.snapshot().broker.moves)
    }

    fn report(&self, size_bytes: u64) {
        self.0.rebalance.progress().copied_bytes += size_bytes;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_plan_evens_the_shards_out_and_moves_nothing_needlessly(
            shards in 1u32..6,
            topics in prop::collection::vec(prop::collection::vec(0u32..6, 1..9), 0..9),
        ) {
            let place = |shard: &u32| Placement { id: PartitionId(0), shard: ShardId(shard % shards), index: 0 };
            let topics: Vec<Vec<_>> = topics.iter().map(|topic| topic.iter().map(place).collect()).collect();
            let mut counts = vec![0; shards as usize];
            topics.iter().flatten().for_each(|one| counts[one.shard.0 as usize] += 1);
            let moves = even_out(&topics, Pool { number: 0, shards });
            for one in &moves {
                counts[one.partition.shard.0 as usize] -= 1;
                counts[one.to.0 as usize] += 1;
                prop_assert!(moves.iter().all(|other| other.partition.shard != one.to));
            }
            prop_assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1);
        }
    }
}
