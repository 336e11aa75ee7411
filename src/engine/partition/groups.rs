//! The committed offsets of Kafka consumer groups. A commit is only an offset, and does not protect
//! any message from deletion. On a partition, groups and subscriptions share one set of names and
//! count against the same limits.

use foldhash::{HashMap, HashSet};
use rpds::RedBlackTreeMap;

use super::Partition;
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::persistence::encoding::{Decoder, Encoder};
use crate::engine::persistence::journal::Change;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::lifecycle;
use crate::engine::{AdminOp, SubscriptionStats};
use crate::quota::Gauge;
use crate::types::error::quoted;
use crate::types::{ErrorCode, Offset, PartitionId, Refusal};

/// When a limit is reached, a group that has not committed for this long is deleted to make room
/// for a new group.
const STALE_MS: u64 = 7 * 24 * 3600 * 1000;
/// A commit that changes nothing is stored only this often.
const REFRESH_MS: u64 = 3600 * 1000;

/// A partition's commits by group name. The map is persistent, so that a checkpoint can take a
/// snapshot of it in constant time.
pub type Groups = RedBlackTreeMap<String, Commit>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Commit {
    /// The next offset that the group will read, which may be beyond the end. Clients also commit
    /// negative numbers, such as -2 for the earliest offset, which are stored in two's complement.
    pub offset: Offset,
    /// The client's commit metadata, which the broker does not interpret.
    pub note: String,
    pub time_ms: u64,
}

impl Commit {
    pub fn as_written(&self) -> i64 {
        self.offset.cast_signed()
    }

    /// The group's position. A negative commit counts as no commit, so every message is unread.
    pub fn position(&self) -> Offset {
        self.as_written().try_into().unwrap_or(0)
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.numbers([self.offset, self.time_ms]).text(&self.note);
    }

    pub fn decode(input: &mut Decoder<'_>) -> Option<Self> {
        Some(Self { offset: input.number()?, time_ms: input.number()?, note: input.text()? })
    }
}

/// The size of a commit in a checkpoint.
fn size_bytes(name: &str, note: &str) -> usize {
    ITEM_BYTES + name.len() + note.len()
}

impl Partition {
    pub fn count_subscriptions(&mut self) {
        self.gauges.set(Gauge::Subscriptions, self.subscription_count() as u64);
    }

    /// The number of subscriptions for the purpose of limits, which includes Kafka groups and
    /// excludes geo-replication subscriptions.
    pub fn subscription_count(&self) -> usize {
        self.subscriptions.len() + self.groups.size() - self.replications().count()
    }

    pub fn group_stats(&self) -> impl Iterator<Item = SubscriptionStats> {
        self.groups.iter().map(|(name, commit)| self.group_at(name, commit.position()))
    }

    /// The statistics of a group at `position`. If retention has deleted the message there, the
    /// group continues at the first remaining offset.
    pub fn group_at(&self, name: &str, position: Offset) -> SubscriptionStats {
        let floor = position.max(self.clamp(0));
        SubscriptionStats {
            name: name.into(),
            is_group: true,
            floor,
            next_offset: floor,
            backlog: self.messages_from(position),
            aborted_bytes: self.retained.aborted_bytes_from(floor),
            blocking_transaction: self.transaction_reached_at(position),
            pending_commit: self.pending_commit_of(name),
            ..SubscriptionStats::default()
        }
    }

    pub fn name_is_taken(&self, name: &str, by: &str) -> Refusal {
        Refusal::new(
            ErrorCode::InUse,
            format!("{} has {by} named {}; use another name", self.name, quoted(name)),
        )
    }
}

/// Lists the groups that have commits on partitions whose names start with `prefix`. With `only`,
/// that group is listed with each of its partitions. Otherwise every group is listed with just one
/// partition of each topic.
pub fn list(state: &ShardState, prefix: &str, only: Option<&str>) -> Vec<(String, PartitionId)> {
    let partitions = state.partitions.iter().take_while(|_| state.cx.group_count > 0);
    let chosen =
        partitions.filter(|(_, found)| !found.groups.is_empty() && found.name.starts_with(prefix));
    if let Some(name) = only {
        let own = chosen.filter(|(_, found)| found.groups.contains_key(name));
        return own.map(|(id, _)| (name.into(), *id)).collect();
    }
    let (mut seen, mut all) = (HashMap::<_, HashSet<_>>::default(), Vec::new());
    for (id, partition) in chosen {
        // A partition's name is the topic's name followed by the partition index.
        let unnumbered = partition.name.trim_end_matches(|c: char| c.is_ascii_digit());
        let topic = if partition.index.is_some() { unnumbered } else { &partition.name };
        let seen = seen.entry((topic, partition.index.is_some())).or_default();
        let new = partition.groups.keys().filter(|name| seen.insert(*name));
        all.extend(new.map(|name| (name.clone(), *id)));
    }
    all
}

/// Sets or deletes a commit in memory.
pub fn put(scope: &mut PartitionScope, name: String, commit: Option<Commit>) {
    let PartitionScope { partition, cx, .. } = scope;
    let size_of = |commit: &Commit| size_bytes(&name, &commit.note);
    let old_bytes = partition.groups.get(&name).map_or(0, size_of);
    let new_bytes = commit.as_ref().map_or(0, size_of);
    cx.group_count -= partition.groups.size();
    match commit {
        Some(commit) => partition.groups.insert_mut(name, commit),
        None => _ = partition.groups.remove_mut(&name),
    }
    cx.group_count += partition.groups.size();
    cx.growth.add(new_bytes.saturating_sub(old_bytes));
    if new_bytes < old_bytes / 2 {
        cx.growth.note_shrunk(old_bytes - new_bytes);
    }
    partition.count_subscriptions();
}

/// Stores a group's committed offset and metadata, or deletes the commit if `place` is `None`.
pub fn commit(
    scope: &mut PartitionScope,
    name: String,
    place: Option<(Offset, String)>,
) -> Result<(), Refusal> {
    scope.partition.check_stored()?;
    if let Some((_, note)) = &place {
        check_growth(scope, &name, note)?;
    }
    let (time_ms, old) = (scope.cx.now().unix_ms, scope.partition.groups.get(&name));
    let is_pending = scope.partition.pending_commit_of(&name).is_some();
    match (old, &place) {
        (None, None) if !is_pending => return Ok(()),
        (None, None) => {}
        (Some(old), Some((offset, note)))
            if !is_pending
                && (old.offset, &old.note) == (*offset, note)
                && time_ms.saturating_sub(old.time_ms) < REFRESH_MS =>
        {
            return Ok(());
        }
        (Some(_), _) => {}
        (None, _) if scope.partition.subscriptions.contains_key(&name) => {
            return Err(scope.partition.name_is_taken(&name, "a subscription"));
        }
        (None, _) => admit(scope, &name)?,
    }
    let commit = place.map(|(offset, note)| Commit { offset, note, time_ms });
    let partition = scope.partition.id;
    scope.cx.log.append(Change::Group { partition, name: name.clone(), commit: commit.clone() });
    replace(scope, name, commit);
    Ok(())
}

/// Like `put`, for a commit outside a transaction. It replaces the commits of open transactions too.
pub fn replace(scope: &mut PartitionScope, name: String, commit: Option<Commit>) {
    scope.partition.drop_pending_commits(&name, u64::MAX);
    put(scope, name, commit);
}

/// Checks that a commit in a transaction can be stored, since nothing may refuse it once the transaction commits.
pub fn admit_pending(scope: &mut PartitionScope, name: &str, note: &str) -> Result<(), Refusal> {
    if scope.partition.subscriptions.contains_key(name) {
        return Err(scope.partition.name_is_taken(name, "a subscription"));
    }
    check_growth(scope, name, note)?;
    if scope.partition.groups.get(name).is_none() {
        admit(scope, name)?;
        // The group counts only from the commit on.
        scope.partition.count_subscriptions();
    }
    Ok(())
}

fn check_growth(scope: &mut PartitionScope, name: &str, note: &str) -> Result<(), Refusal> {
    let old_bytes = scope.partition.groups.get(name).map_or(0, |old| size_bytes(name, &old.note));
    match size_bytes(name, note).saturating_sub(old_bytes) {
        0 => Ok(()),
        grown_bytes => scope.cx.growth.check_commit(&scope.cx.log, grown_bytes),
    }
}

fn admit(scope: &mut PartitionScope, name: &str) -> Result<(), Refusal> {
    match lifecycle::admit(scope, name) {
        Err(refusal) if refusal.code == ErrorCode::LimitExceeded => {
            let oldest = scope.partition.groups.iter().min_by_key(|(_, commit)| commit.time_ms);
            let is_stale =
                |commit: &Commit| scope.cx.now().unix_ms.saturating_sub(commit.time_ms) > STALE_MS;
            let stale = oldest.filter(|(_, commit)| is_stale(commit)).ok_or(refusal)?.0.clone();
            commit(scope, stale, None)?;
            lifecycle::admit(scope, name)
        }
        outcome => outcome,
    }
}

/// Converts an operation on a subscription into the equivalent commit, if the name belongs to a
/// Kafka group.
pub fn translate(partition: &Partition, op: AdminOp) -> AdminOp {
    let stands =
        |name: &String| partition.groups.get(name).map(|commit| partition.clamp(commit.position()));
    let (name, offset) = match op {
        AdminOp::DeleteSubscription { name, .. } if stands(&name).is_some() => (name, None),
        AdminOp::ResetCursor { name, to } if stands(&name).is_some() => (name, Some(to.offset())),
        AdminOp::AckBelow { name, end } if let Some(floor) = stands(&name) => {
            (name, Some(end.offset().max(floor)))
        }
        AdminOp::Skip { name, count } if let Some(floor) = stands(&name) => {
            (name, Some(partition.retained.after(count, |from| from.max(floor)..Offset::MAX)))
        }
        op => return op,
    };
    AdminOp::Commit { name, place: offset.map(|offset| (partition.clamp(offset), String::new())) }
}
