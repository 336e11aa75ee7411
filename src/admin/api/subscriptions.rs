//! Subscriptions. A subscription to a partitioned topic exists under the same name on every
//! partition.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::topics::{NAMESPACE, TOPIC};
use crate::admin::api::messages;
use crate::admin::api::seeks;
use crate::admin::api::topics;
use crate::admin::api::{policies, queues};
use crate::admin::http::extract::{Body, Target, boolean, integer, parse};
use crate::admin::http::routes::Need::Consume;
use crate::admin::http::routes::Routes;
use crate::admin::kafka::lag;
use crate::admin::{Admin, Api, ApiError, DONE};

use crate::catalog::{Change, Placement, Resolved};
use crate::engine::entries::{EntryRef, MessageSelection, SeekTarget};
use crate::engine::queue::policy::Settings;
use crate::engine::replication::cluster_of;
use crate::engine::{AdminOp, SubscriptionStats, no_subscription, subscription_in_use};
use crate::filter::Filter;
use crate::protocol::pulsar::ids::Ledger;
use crate::runtime::clock;
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{Clock, ErrorCode, Offset, Refusal, TopicName};

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let subscription = |end: &str| format!("{TOPIC}/subscription/{{subscription}}{end}");
    routes.at(format!("{TOPIC}/subscriptions")).get(Consume, list);
    routes.at(subscription("")).put(Consume, create).delete(Consume, delete);
    routes.at(subscription("/resetcursor")).post(Consume, reset_to_offset);
    routes.at(subscription("/resetcursor/{time}")).post(Consume, reset_to_time);
    routes.at(subscription("/skip_all")).post(Consume, skip_all);
    routes.at(subscription("/skip/{count}")).post(Consume, skip);
    routes.at(subscription("/expireMessages")).post(Consume, expire_to_id);
    routes.at(subscription("/expireMessages/{seconds}")).post(Consume, expire);
    let refuse =
        |admin, target| policies::refuse(admin, target, "a change of a subscription's properties");
    routes.at(subscription("/properties")).get(Consume, properties).put(Consume, refuse);
    routes.at(subscription("/analyzeBacklog")).post(Consume, analyze_backlog);
    routes
        .at(subscription("/replicatedSubscriptionStatus"))
        .get(Consume, is_replicated)
        .post(Consume, set_replicated);
    routes.at(format!("{NAMESPACE}/clearBacklog/{{subscription}}")).post(Consume, clear_namespace);
    routes
        .at(format!("{NAMESPACE}/unsubscribe/{{subscription}}"))
        .post(Consume, unsubscribe_namespace);
    routes.at(format!("{TOPIC}/all_subscription/expireMessages/{{seconds}}")).post(Consume, expire);
    routes.at(format!("{NAMESPACE}/clearBacklog")).post(Consume, clear_namespace);
}

/// Whether the subscription is durable and is not one of the broker's geo-replication cursors.
pub(super) fn is_consumers_own(one: &SubscriptionStats) -> bool {
    one.is_durable && cluster_of(&one.name).is_none()
}

async fn subscription_names(
    admin: &Admin,
    topic: &TopicName,
    durable_only: bool,
) -> Result<Vec<String>, Refusal> {
    let partitions = admin.catalog.snapshot().resolve(topic)?.partitions;
    let mut names = BTreeSet::new();
    let mut all = admin.descriptions(&partitions);
    while let Some((partition, mut stats)) = all.next().await? {
        // A group that has commits only on the topic's other partitions is listed too.
        if !durable_only && partitions.len() == 1 {
            lag::topic_groups(admin, partition, &stats).await.complete(partition, &mut stats);
        }
        let chosen =
            stats.subscriptions.into_iter().filter(|one| is_consumers_own(one) || !durable_only);
        names.extend(chosen.map(|one| one.name));
    }
    Ok(names.into_iter().collect())
}

/// The durable subscriptions that a new partition inherits, with their settings.
pub(super) async fn inheritance(
    admin: &Admin,
    partitions: &[Placement],
) -> Result<BTreeMap<String, Settings>, Refusal> {
    let (mut all, mut durable) = (admin.descriptions(partitions), BTreeMap::new());
    while let Some((_, stats)) = all.next().await? {
        for one in stats.subscriptions.iter().filter(|one| is_consumers_own(one)) {
            durable.entry(one.name.clone()).or_insert_with(|| one.settings());
        }
    }
    Ok(durable)
}

/// Gives some of a topic's partitions every subscription that the topic has, from their first messages.
pub(in crate::admin) async fn complete(
    admin: &Admin,
    mut topic: Resolved,
    is_chosen: impl Fn(&Placement) -> bool,
) -> Result<(), Refusal> {
    let all = inheritance(admin, &topic.partitions).await?;
    topic.partitions.retain(is_chosen);
    for (name, settings) in all {
        create_subscription(admin, &topic, &name, &Id::Offset(0), &settings).await?;
    }
    Ok(())
}

/// Runs an operation on every partition, and returns whether any partition changed. Refusals
/// with the code `as_it_should_be` are ignored, so that a call interrupted by a crash can be
/// repeated.
pub(in crate::admin) async fn on_partitions(
    admin: &Admin,
    topic: &Resolved,
    as_it_should_be: ErrorCode,
    op: impl Fn(usize) -> AdminOp,
) -> Result<bool, Refusal> {
    let calls =
        topic.partitions.iter().enumerate().map(|(index, one)| admin.run_on(*one, op(index)));
    let refusals: Vec<_> = join_all(calls).await.into_iter().filter_map(Result::err).collect();
    let changed = refusals.len() < topic.partitions.len();
    refusals.into_iter().find(|refusal| refusal.code != as_it_should_be).map_or(Ok(changed), Err)
}

pub(super) async fn create_subscription(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
    start: &Id,
    settings: &Settings,
) -> Result<bool, Refusal> {
    on_partitions(admin, topic, ErrorCode::AlreadyExists, |index| AdminOp::CreateSubscription {
        name: name.into(),
        start: start.place(topic.partitions[index]),
        settings: settings.clone().into(),
    })
    .await
}

pub(super) async fn on_existing(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
    op: impl Fn(usize) -> AdminOp,
) -> Api<StatusCode> {
    lag::check_group_is_idle(admin, topic, name).await?;
    change_existing(admin, topic, name, op).await
}

/// Applies a seek or a skip. A Kafka group is also moved on partitions where it has no commit.
async fn move_existing(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
    op: impl Fn(usize) -> AdminOp,
) -> Api<StatusCode> {
    lag::prepare_group_move(admin, topic, name).await?;
    change_existing(admin, topic, name, op).await
}

async fn change_existing(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
    op: impl Fn(usize) -> AdminOp,
) -> Api<StatusCode> {
    if on_partitions(admin, topic, ErrorCode::NotFound, op).await? {
        DONE
    } else {
        Err(no_subscription(&topic.name.to_string(), name).into())
    }
}

/// A position in a request's body.
pub(in crate::admin) enum Id {
    /// An entry id without a ledger id is an exact offset, and holds for every partition.
    Offset(Offset),
    Pulsar {
        ledger: i64,
        entry: i64,
        batch_index: Option<u32>,
        is_excluded: bool,
    },
}

impl Id {
    /// No id means the latest, and -1 the earliest.
    fn parse(id: &Value) -> Result<Self, Refusal> {
        if id.is_null() {
            return Ok(Self::Offset(Offset::MAX));
        }
        let entry = integer(&id["entryId"])
            .ok_or_else(|| Refusal::malformed("the body must be a message id with an entryId"))?;
        let is_excluded = id["excluded"] == true;
        let batch_index = integer(&id["batchIndex"]).and_then(|index| index.try_into().ok());
        Ok(match integer(&id["ledgerId"]) {
            Some(-1) => Self::Offset(0),
            Some(i64::MAX) => Self::Offset(Offset::MAX),
            Some(ledger) => Self::Pulsar { ledger, entry, batch_index, is_excluded },
            None if entry == i64::MAX => Self::Offset(Offset::MAX),
            None => Self::Offset(
                Offset::try_from(entry).map_or(0, |offset| offset + u64::from(is_excluded)),
            ),
        })
    }

    /// Refuses a Pulsar id on a partitioned topic. The id belongs to one partition, and would move
    /// the other partitions to their start or end. Also refuses an id from another cluster.
    fn check(self, admin: &Admin, topic: &Resolved) -> Result<Self, Refusal> {
        if let Self::Pulsar { ledger, .. } = self {
            Ledger::new(topic.partitions[0].id, None)
                .check_known(ledger, &admin.catalog.snapshot())?;
        }
        if topic.partitioned && matches!(self, Self::Pulsar { .. }) {
            return Err(Refusal::not_allowed(format!(
                "topic {} has partitions; name the one that the id is from",
                topic.name
            )));
        }
        Ok(self)
    }

    /// Refuses a position past the end of any of the topic's partitions.
    async fn check_within(&self, admin: &Admin, topic: &Resolved) -> Result<(), Refusal> {
        match (self, self.place(topic.partitions[0])) {
            (Self::Offset(offset), _) => seeks::check_offset_in_topic(admin, topic, *offset).await,
            (_, SeekTarget::At(EntryRef { id, .. }) | SeekTarget::After(id)) => {
                seeks::check_offset_in_topic(admin, topic, id).await
            }
            (Self::Pulsar { ledger, .. }, SeekTarget::Offset(Offset::MAX)) => {
                Err(Refusal::bad_setting(format!(
                    "ledger {ledger} is past the end of {}; give an id of that topic",
                    topic.name
                )))
            }
            _ => Ok(()),
        }
    }

    fn place(&self, partition: Placement) -> SeekTarget {
        match *self {
            Self::Offset(offset) => SeekTarget::Offset(offset),
            Self::Pulsar { ledger, entry, batch_index, is_excluded } => {
                let part = batch_index.map_or(MessageSelection::All, |index| {
                    MessageSelection::Only(index.saturating_add(is_excluded.into()))
                });
                match Ledger::new(partition.id, None).place(ledger, entry, part) {
                    SeekTarget::At(at) if is_excluded && at.part == MessageSelection::All => {
                        SeekTarget::After(at.id)
                    }
                    place => place,
                }
            }
        }
    }
}

async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Vec<String>>> {
    Ok(Json(subscription_names(&admin, &target.topic()?, false).await?))
}

/// Creates a subscription. The body is the start position. It may also have a `policy`, and
/// Pulsar's `properties` with a filter.
async fn create(State(admin): State<Admin>, target: Target, Body(id): Body) -> Api<StatusCode> {
    let has_no_id = id.get("policy").is_some() && id.get("entryId").is_none();
    let topic = target.topic()?;
    let name = target.part("subscription");
    let start = Id::parse(if has_no_id { &Value::Null } else { &id })?;
    check_label("subscription", name)?;
    let filter = Filter::in_properties(
        parse::<BTreeMap<_, _>>(&id["properties"], "the properties")?.iter(),
    )?;
    let settings = Settings {
        awaits_filter: filter.is_none(),
        filter: filter.and_then(Filter::effective),
        ..Settings::default()
    };
    let (settings, _) = queues::changed_settings(&admin, &target, settings, &id["policy"]).await?;
    let _not_growing = admin.growth.read().await;
    let topic = admin.change(Change::EnsureTopic(topic.clone(), None)).await?.resolve(&topic)?;
    if let Id::Offset(offset) = start {
        seeks::check_offset_in_topic(&admin, &topic, offset).await?;
    }
    if create_subscription(&admin, &topic, name, &start.check(&admin, &topic)?, &settings).await? {
        create_subscription(
            &admin,
            &topics::added_to(&admin, &topic).await?,
            name,
            &Id::Offset(0),
            &settings,
        )
        .await?;
        return DONE;
    }
    let message = format!("subscription {} of {} exists already", quoted(name), topic.name);
    Err(Refusal::new(ErrorCode::AlreadyExists, message).into())
}

async fn delete(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    delete_subscription(
        &admin,
        &target.topic()?,
        target.part("subscription"),
        target.flag("force"),
    )
    .await?;
    DONE
}

pub(in crate::admin) async fn delete_subscription(
    admin: &Admin,
    topic: &TopicName,
    name: &str,
    force: bool,
) -> Result<(), Refusal> {
    let _not_growing = admin.growth.read().await;
    let topic = admin.catalog.snapshot().resolve(topic)?;
    // Check all partitions first, so that one busy partition does not leave the subscription
    // deleted on only the others.
    let parts = lag::describe_subscription(admin, &topic, name).await?;
    if !force && parts.iter().any(|(_, one)| !one.consumers.is_empty()) {
        return Err(subscription_in_use(&format!(
            "subscription {} of {}",
            quoted(name),
            topic.name
        )));
    }
    let delete = |_| AdminOp::DeleteSubscription { name: name.into(), force };
    lag::check_group_is_idle(admin, &topic, name).await?;
    if !on_partitions(admin, &topic, ErrorCode::NotFound, delete).await? {
        return Err(no_subscription(&topic.name.to_string(), name));
    }
    on_partitions(admin, &topics::added_to(admin, &topic).await?, ErrorCode::NotFound, delete)
        .await?;
    if admin
        .catalog
        .snapshot()
        .topic(&topic.name)
        .is_ok_and(|own| own.replicated_positions.contains(name))
    {
        admin.change(Change::SetPositionReplicated(topic.name, name.into(), false)).await?;
    }
    Ok(())
}

/// The namespace's topics that can have durable subscriptions.
fn topics_in(admin: &Admin, target: &Target) -> Api<Vec<TopicName>> {
    let (catalog, namespace) = (admin.catalog.snapshot(), target.namespace()?);
    catalog.namespace(&namespace)?;
    Ok(catalog
        .topics(&namespace)
        .map(|(name, _)| name)
        .filter(|name| name.is_persistent())
        .cloned()
        .collect())
}

async fn unsubscribe_namespace(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    for topic in topics_in(&admin, &target)? {
        match delete_subscription(&admin, &topic, target.part("subscription"), false).await {
            Err(refusal) if refusal.code != ErrorCode::NotFound => return Err(refusal.into()),
            _ => {}
        }
    }
    DONE
}

/// A backlog is an exact count of messages, so there is nothing to scan. A filter has already acked what it has passed over.
async fn analyze_backlog(
    State(admin): State<Admin>,
    target: Target,
    Body(start): Body,
) -> Api<Json<Value>> {
    let (partition, ledger) =
        messages::one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    if !start.is_null() {
        return Err(ApiError::refused("a backlog is analysed from its start; give no position"));
    }
    let (topic, name) = named(&admin, &target)?;
    let found = lag::describe_subscription(&admin, &topic, &name).await?.pop();
    let (_, found) = found.ok_or_else(|| no_subscription(&topic.name.to_string(), &name))?;
    let last = messages::positions(&admin, partition, None).await?.last.map(|(offset, _)| offset);
    let id = |offset: Option<Offset>| {
        offset.filter(|_| found.backlog > 0).map(|offset| format!("{}:{offset}", ledger.id))
    };
    Ok(Json(json!({
        "entries": found.backlog,
        "messages": found.backlog,
        "filterAcceptedEntries": found.backlog,
        "filterAcceptedMessages": found.backlog,
        "aborted": false,
        "firstMessageId": id(Some(found.floor)),
        "lastMessageId": id(last),
    })))
}

async fn is_replicated(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let ((topic, name), catalog) = (named(&admin, &target)?, admin.catalog.snapshot());
    let is_on = catalog.policies(&topic.name).replicates_positions == Some(true)
        || catalog.topic(&topic.name.whole())?.replicated_positions.contains(&name);
    let name_of = |one: &Placement| {
        if topic.partitioned { topic.name.partition(one.index) } else { topic.name.clone() }
    };
    Ok(Json(
        topic.partitions.iter().map(|one| (name_of(one).to_string(), Value::from(is_on))).collect(),
    ))
}

async fn set_replicated(
    State(admin): State<Admin>,
    target: Target,
    Body(value): Body,
) -> Api<StatusCode> {
    let (topic, name) = named(&admin, &target)?;
    let is_on =
        boolean(&value).ok_or_else(|| Refusal::malformed("the body must be true or false"))?;
    if is_on && lag::describe_subscription(&admin, &topic, &name).await?.is_empty() {
        return Err(no_subscription(&topic.name.to_string(), &name).into());
    }
    admin.change(Change::SetPositionReplicated(topic.name.whole(), name, is_on)).await?;
    DONE
}

/// The topic and the subscription in the path.
fn named(admin: &Admin, target: &Target) -> Api<(Resolved, String)> {
    Ok((admin.catalog.snapshot().resolve(&target.topic()?)?, target.part("subscription").into()))
}

async fn reset_to_offset(
    State(admin): State<Admin>,
    target: Target,
    Body(id): Body,
) -> Api<StatusCode> {
    let (topic, name) = named(&admin, &target)?;
    if id.is_null() {
        return Err(Refusal::malformed("the body must be a message id").into());
    }
    if !id["ledgerId"].is_null() {
        messages::one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    }
    let id = Id::parse(&id)?.check(&admin, &topic)?;
    id.check_within(&admin, &topic).await?;
    move_existing(&admin, &topic, &name, |index| AdminOp::ResetCursor {
        name: name.clone(),
        to: id.place(topic.partitions[index]),
    })
    .await
}

async fn reset_to_time(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let (topic, name) = named(&admin, &target)?;
    let clock = if target.flag("byAppendTime") { Clock::Append } else { Clock::Publish };
    let time_ms = target.number::<i64>("time")?.max(0) as u64;
    super::seeks::check_time(clock, time_ms)?;
    let offsets = admin.locate(&topic.partitions, clock, time_ms).await?;
    move_existing(&admin, &topic, &name, |index| AdminOp::ResetCursor {
        name: name.clone(),
        to: SeekTarget::Offset(offsets[index]),
    })
    .await
}

fn ack_all(name: &str) -> AdminOp {
    AdminOp::AckBelow { name: name.into(), end: SeekTarget::Offset(Offset::MAX) }
}

async fn skip_all(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let (topic, name) = named(&admin, &target)?;
    move_existing(&admin, &topic, &name, |_| ack_all(&name)).await
}

/// Acks the backlog of every subscription in the namespace, or of those with one name.
async fn clear_namespace(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    for name in topics_in(&admin, &target)? {
        let topic = admin.catalog.snapshot().resolve(&name)?;
        let mut names = subscription_names(&admin, &name, true).await?;
        names.retain(|name| !target.has("subscription") || name == target.part("subscription"));
        for name in names {
            on_partitions(&admin, &topic, ErrorCode::NotFound, |_| ack_all(&name)).await?;
        }
    }
    DONE
}

async fn skip(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    messages::one_partition(&admin, &target, StatusCode::METHOD_NOT_ALLOWED)?;
    let ((topic, name), count) = (named(&admin, &target)?, target.number("count")?);
    move_existing(&admin, &topic, &name, |_| AdminOp::Skip { name: name.clone(), count }).await
}

/// Acks messages older than the given number of seconds, for one subscription or for all.
async fn expire(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    let age_ms = target.number::<u64>("seconds")?.saturating_mul(1000);
    let ends = admin
        .locate(
            &topic.partitions,
            Clock::Publish,
            (clock::now().unix_ms + 1).saturating_sub(age_ms),
        )
        .await?;
    let ack = |name: &str, index: usize| AdminOp::AckBelow {
        name: name.into(),
        end: SeekTarget::Offset(ends[index]),
    };
    if target.has("subscription") {
        let name = target.part("subscription");
        return move_existing(&admin, &topic, name, |index| ack(name, index)).await;
    }
    for name in subscription_names(&admin, &topic.name, true).await? {
        on_partitions(&admin, &topic, ErrorCode::NotFound, |index| ack(&name, index)).await?;
    }
    DONE
}

/// Acks messages up to an id. The message with that id is acked too, unless `excluded` is set.
async fn expire_to_id(
    State(admin): State<Admin>,
    target: Target,
    Body(mut id): Body,
) -> Api<StatusCode> {
    let (topic, name) = named(&admin, &target)?;
    let fields =
        id.as_object_mut().ok_or_else(|| Refusal::malformed("the body must be a message id"))?;
    fields.insert("excluded".into(), (fields.get("excluded") != Some(&true.into())).into());
    let id = Id::parse(&id)?.check(&admin, &topic)?;
    id.check_within(&admin, &topic).await?;
    move_existing(&admin, &topic, &name, |index| AdminOp::AckBelow {
        name: name.clone(),
        end: id.place(topic.partitions[index]),
    })
    .await
}

async fn properties(
    State(admin): State<Admin>,
    target: Target,
) -> Api<Json<BTreeMap<String, String>>> {
    let (topic, name) = named(&admin, &target)?;
    let first = lag::describe_subscription(&admin, &topic, &name).await?.into_iter().next();
    let (_, found) = first.ok_or_else(|| no_subscription(&topic.name.to_string(), &name))?;
    Ok(Json(found.properties.into_iter().collect()))
}
