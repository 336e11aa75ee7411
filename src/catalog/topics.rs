//! The rules for creating, changing, growing and deleting a topic, and for placing its partitions
//! on shards.

use super::change::must_be_new;
use super::snapshot::{BROKER_KEY, BrokerRecord, Extent, Labels, Snapshot, Topic};
use super::store::{Writes, put};
use crate::engine::queue::policy::Settings;
use crate::types::{ErrorCode, PartitionId, Refusal, ShardId, TopicName};

/// The maximum number of partitions in one topic.
pub const MAX_PARTITIONS: u32 = 10_000;
/// The maximum number of partitions across all topics.
const MAX_TOTAL_PARTITIONS: usize = 1_000_000;
/// The maximum number of subscriptions that one topic's added partitions may inherit, in total.
const MAX_INHERITED: usize = 100_000;
/// The maximum total size of one topic's properties.
const MAX_LABEL_BYTES: usize = 16 << 10;

pub(super) fn check_properties(
    name: &impl std::fmt::Display,
    properties: &Labels,
) -> Result<(), Refusal> {
    let size_bytes: usize =
        properties.iter().map(|(name, value)| 64 + name.len() + value.len()).sum();
    if size_bytes > MAX_LABEL_BYTES {
        let message = format!(
            "the properties of {name} may take {MAX_LABEL_BYTES} bytes, with 64 counted for each; remove some"
        );
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

pub(super) fn set_position_replicated(
    topic: &mut Topic,
    name: String,
    is_on: bool,
) -> Result<(), Refusal> {
    const MAX_NAMES: usize = 1000;
    crate::types::name::check_label("subscription", &name)?;
    if !is_on {
        topic.replicated_positions.remove(&name);
    } else if topic.replicated_positions.insert(name)
        && topic.replicated_positions.len() > MAX_NAMES
    {
        let message = format!(
            "a topic may have {MAX_NAMES} replicated subscriptions; set its policy replicate-positions instead"
        );
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

pub(super) fn edit_topic(
    catalog: &Snapshot,
    name: &TopicName,
    edit: impl FnOnce(&mut Topic),
) -> Result<Writes, Refusal> {
    try_edit_topic(catalog, name, |topic| {
        edit(topic);
        Ok(())
    })
}

/// Plans an edit of a topic's record. A partition's name stands for its whole topic.
pub(super) fn try_edit_topic(
    catalog: &Snapshot,
    name: &TopicName,
    edit: impl FnOnce(&mut Topic) -> Result<(), Refusal>,
) -> Result<Writes, Refusal> {
    catalog.resolve(name)?;
    let name = name.whole();
    let mut topic = catalog.topic(&name)?.clone();
    edit(&mut topic)?;
    check_properties(&name, &topic.properties)?;
    Ok(vec![put(format!("topics/{name}"), topic)])
}

pub(super) fn plan_create_topic(
    catalog: &Snapshot,
    name: &TopicName,
    partitions: Option<u32>,
    topic: Topic,
    shard: Option<ShardId>,
) -> Result<Writes, Refusal> {
    check_new(catalog, name, &topic)?;
    let topic = Topic { partitioned: partitions.is_some(), ..topic };
    add_partitions(catalog, name, topic, partitions.unwrap_or(1), Vec::new(), shard)
}

/// Creates a topic of one partition, whose subscriptions exist from its first message on.
pub(super) fn plan_create_queue(
    catalog: &Snapshot,
    name: &TopicName,
    topic: Topic,
    subscriptions: Vec<(String, Settings)>,
) -> Result<Writes, Refusal> {
    check_new(catalog, name, &topic)?;
    add_partitions(catalog, name, topic, 1, subscriptions, None)
}

fn check_new(catalog: &Snapshot, name: &TopicName, topic: &Topic) -> Result<(), Refusal> {
    catalog.namespace(name.namespace())?;
    catalog.check_served(name.namespace())?;
    must_be_new(catalog.router(name), format_args!("router {name}"))?;
    must_be_new(catalog.resolve(name), format_args!("topic {name}"))?;
    if name.as_partition().is_some() {
        let message = format!("{name} has the form of a partition's name; choose another");
        return Err(Refusal::new(ErrorCode::InvalidName, message));
    }
    check_properties(name, &topic.properties)
}

pub(super) fn plan_grow_topic(
    catalog: &Snapshot,
    name: &TopicName,
    partitions: u32,
    subscriptions: Vec<(String, Settings)>,
) -> Result<Writes, Refusal> {
    let topic = catalog.topic(name)?;
    if !topic.partitioned {
        return Err(Refusal::new(
            ErrorCode::AlreadyExists,
            format!("topic {name} was made without partitions, and cannot get any"),
        ));
    }
    add_partitions(catalog, name, topic.clone(), partitions, subscriptions, None)
}

pub(super) fn plan_partition_topic(
    catalog: &Snapshot,
    name: &TopicName,
    partitions: u32,
    subscriptions: Vec<(String, Settings)>,
) -> Result<Writes, Refusal> {
    catalog.check_not_router(name)?;
    if catalog.is_declared(name) {
        return Err(Refusal::not_allowed(format!(
            "{name} is an AMQP queue, which has one partition"
        )));
    }
    let topic = Topic { partitioned: true, ..catalog.topic(name)?.clone() };
    add_partitions(catalog, name, topic, partitions, subscriptions, None)
}

fn add_partitions(
    catalog: &Snapshot,
    name: &TopicName,
    mut topic: Topic,
    total: u32,
    subscriptions: Vec<(String, Settings)>,
    shard: Option<ShardId>,
) -> Result<Writes, Refusal> {
    super::transactions::check_partitions(name, total)?;
    let limit = |message| Err(Refusal::new(ErrorCode::LimitExceeded, message));
    if total > MAX_PARTITIONS || (total == 0 && topic.extents.is_empty()) {
        return limit(format!(
            "topic {name} cannot have {total} partitions; choose 1 to {MAX_PARTITIONS}"
        ));
    }
    let has = topic.partition_count();
    let added = match total.checked_sub(has) {
        None => {
            return Err(Refusal::not_allowed(format!(
                "topic {name} has {has} partitions, and can only get more"
            )));
        }
        Some(0) => return Ok(Writes::new()),
        Some(added) => added,
    };
    if catalog.partition_count() + added as usize > MAX_TOTAL_PARTITIONS {
        return limit(format!(
            "the broker has its limit of {MAX_TOTAL_PARTITIONS} partitions; delete some topics"
        ));
    }
    catalog.check_room_for_partitions(name, added)?;
    // Round-robin by id spreads each topic's partitions, and successive topics, over the
    // shards.
    let ids = catalog.broker.next_partition..catalog.broker.next_partition + u64::from(added);
    let pool = catalog.pool_of(name.namespace());
    let dealt = |id| pool.shard((id % u64::from(pool.shards)) as u32);
    let shards = ids
        .clone()
        .map(|id| shard.filter(|shard| pool.has(*shard)).unwrap_or(dealt(id)).0)
        .collect();
    topic.extents.push(Extent { first_id: ids.start, shards, subscriptions: subscriptions.into() });
    if topic
        .extents
        .iter()
        .map(|extent| extent.shards.len() * extent.subscriptions.len())
        .sum::<usize>()
        > MAX_INHERITED
    {
        return limit(format!(
            "the added partitions of {name} would have over {MAX_INHERITED} subscriptions in all; delete some"
        ));
    }
    let broker = BrokerRecord { next_partition: ids.end, ..catalog.broker };
    Ok(vec![put(BROKER_KEY.into(), broker), put(format!("topics/{name}"), topic)])
}

pub(super) fn plan_move(
    catalog: &Snapshot,
    id: PartitionId,
    to: ShardId,
) -> Result<Writes, Refusal> {
    let moved = catalog.partition(id).ok_or_else(|| crate::engine::unknown_partition(id))?;
    let mut writes = edit_topic(catalog, &moved.topic, |topic| {
        let mut all = topic.extents.iter_mut().flat_map(|extent| &mut extent.shards);
        all.nth(moved.index.unwrap_or(0) as usize).into_iter().for_each(|shard| *shard = to.0);
    })?;
    let moves = catalog.broker.moves + 1;
    writes.push(put(BROKER_KEY.into(), BrokerRecord { moves, ..catalog.broker }));
    Ok(writes)
}

/// Deletes a topic. Its schemas are deleted too, unless the topic of the same name in the other
/// domain (persistent or non-persistent) still uses them.
pub(super) fn plan_delete_topic(catalog: &Snapshot, name: &TopicName) -> Result<Writes, Refusal> {
    catalog.topic(name)?;
    super::transactions::check_deletable(name)?;
    let mut writes = vec![(format!("topics/{name}"), None)];
    let twin = TopicName::bound(name.namespace(), !name.is_persistent(), name.local());
    if catalog.topic(&twin).is_err() {
        writes.extend(catalog.schemas.plan_delete(name, None));
    }
    writes.extend(catalog.plan_delete_router(name));
    Ok(writes)
}
