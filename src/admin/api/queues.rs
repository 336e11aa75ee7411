//! A subscription's filter and queue policy, as the admin API gives and takes them.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::topics::TOPIC;
use crate::admin::api::subscriptions;
use crate::admin::api::topics;
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::Consume;
use crate::admin::http::routes::Routes;
use crate::admin::kafka::lag;
use crate::admin::{Admin, Api, ApiError};
use crate::auth::Author;
use crate::catalog::{Change, Resolved, Right};
use crate::engine::queue::policy::{DeadLetterTopic, Overflow, QueuePolicy, Settings};
use crate::engine::{AdminOp, QueueStats, SubscriptionStats, no_subscription};
use crate::filter::Filter;
use crate::routing::Destination;
use crate::types::{ErrorCode, Refusal, TopicName};

const DEAD_LETTER_TOPIC: &str = "deadLetterTopic";
/// The dead-letter topic name that means "drop the messages". A real topic with this name must be
/// given by its full name.
const NO_TOPIC: &str = "none";

pub(in crate::admin) fn routes(routes: &mut Routes) {
    routes
        .at(format!("{TOPIC}/subscription/{{subscription}}/policy"))
        .get(Consume, get)
        .post(Consume, change);
}

impl SubscriptionStats {
    pub(in crate::admin) fn settings(&self) -> Settings {
        let own = self.queue.as_ref().map(|queue| queue.settings.clone());
        Settings { awaits_filter: self.awaits_filter, ..own.unwrap_or_default() }
    }
}

/// Returns a subscription's settings. If a crash has left the partitions with different
/// settings, the first partition's are used.
pub(in crate::admin) async fn settings(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
) -> Result<Settings, Refusal> {
    let all = lag::describe_subscription(admin, topic, name).await?;
    let (_, first) = all.first().ok_or_else(|| no_subscription(&topic.name.to_string(), name))?;
    Ok(first.settings())
}

/// Checks that the caller may have messages copied to `topic`, and creates the topic if needed.
pub(in crate::admin) async fn destination(
    admin: &Admin,
    target: &Target,
    topic: TopicName,
) -> Api<Destination> {
    let (who, catalog) = (&target.caller.principal, admin.catalog.snapshot());
    catalog
        .check_destination(who, &target.topic()?, &topic)
        .map_err(ApiError::with_status(ErrorCode::NotFound, StatusCode::PRECONDITION_FAILED))?;
    if catalog.resolve(&topic).is_err() {
        admin.change(Change::EnsureTopic(topic.clone(), None)).await?;
    }
    Ok(Destination { topic, author: Author::of(who) })
}

/// Applies the fields of `changes` to the settings, where null unsets a field. Also returns
/// whether `changes` names a filter.
pub(super) async fn changed_settings(
    admin: &Admin,
    target: &Target,
    mut settings: Settings,
    changes: &Value,
) -> Api<(Settings, bool)> {
    let (mut changes, topic): (Map<String, Value>, _) =
        (parse(changes, "the policy")?, target.topic()?);
    let mut filters = Vec::new();
    for name in ["filter", "tags"] {
        filters.extend(
            changes
                .remove(name)
                .map(|text| parse(&text, name).map(|text: String| (name.to_owned(), text)))
                .transpose()?,
        );
    }
    if let Some(filter) =
        Filter::from_admin_fields(filters.iter().map(|(name, text)| (name, text)))?
    {
        settings.filter = filter.effective();
        settings.awaits_filter = false;
    }
    let dead_letters = changes.remove(DEAD_LETTER_TOPIC);
    let mut policy = json!(settings.policy);
    // Unsetting a setting also unsets the option that qualifies it.
    for (mains, detail) in
        [(&["maxLength", "maxLengthBytes"][..], "overflow"), (&["backoffMs"], "maxBackoffMs")]
    {
        if mains.iter().all(|main| changes.get(*main).unwrap_or(&policy[main]).is_null()) {
            policy[detail] = Value::Null;
        }
    }
    changes.into_iter().for_each(|(name, value)| policy[name] = value);
    let policy: QueuePolicy = parse(&policy, "the policy")?;
    policy.check()?;
    // Refusing at a maximum length blocks the topic's producers, so setting that needs a tenant
    // admin rather than a consumer.
    let refusing = policy.limits_for(Overflow::Refuse);
    if refusing != (None, None) && refusing != settings.policy.limits_for(Overflow::Refuse) {
        admin
            .catalog
            .snapshot()
            .authorize(&target.caller.principal, Right::Administer(topic.namespace().tenant()))?;
    }
    settings.policy = policy;
    if let Some(name) = dead_letters {
        settings.drops_dead_letters = name == NO_TOPIC;
        settings.dead_letter_exchange = None;
        let name = if settings.drops_dead_letters { Value::Null } else { name };
        settings.dead_letters = match parse::<Option<String>>(&name, DEAD_LETTER_TOPIC)? {
            Some(name) => Some(dead_letter_topic(admin, target, topic.neighbour(&name)?).await?),
            None => None,
        };
    }
    if topic.as_partition().is_some() && !settings.are_plain() {
        return Err(ApiError::refused(format!(
            "a subscription's partitions have one policy; set it on {}",
            topic.whole()
        )));
    }
    target.caller.note(to_json(&settings));
    Ok((settings, !filters.is_empty()))
}

async fn dead_letter_topic(
    admin: &Admin,
    target: &Target,
    name: TopicName,
) -> Api<DeadLetterTopic> {
    if name.whole() == target.topic()?.whole() {
        return Err(ApiError::refused(
            "dead letters would come straight back to their own topic; name another",
        ));
    }
    if !name.is_persistent() {
        return Err(ApiError::refused(format!(
            "{name} stores no messages; name a persistent topic for dead letters"
        )));
    }
    let to = destination(admin, target, name).await?;
    Ok(DeadLetterTopic {
        partitions: admin.catalog.snapshot().resolve(&to.topic)?.partitions.len() as u32,
        to,
    })
}

fn to_json(settings: &Settings) -> Value {
    let mut value = json!(settings.policy);
    value["filter"] = json!(settings.filter);
    match (&settings.dead_letters, &settings.dead_letter_exchange) {
        (Some(topic), _) => value[DEAD_LETTER_TOPIC] = json!(topic.to.topic),
        (None, Some(exchange)) => {
            value["deadLetterExchange"] = json!(exchange.name);
            value["deadLetterRoutingKey"] = json!(exchange.routing_key);
        }
        (None, None) => {
            value[DEAD_LETTER_TOPIC] = json!(settings.drops_dead_letters.then_some(NO_TOPIC))
        }
    }
    value.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    value
}

/// Adds to a subscription's statistics, if it has a filter or a policy.
pub(super) fn add_stats(
    value: &mut Value,
    QueueStats { settings, counts, letters, error }: &QueueStats,
) {
    let counts = [
        ("msgFiltered", counts.filtered),
        ("msgUnjudged", counts.unjudged),
        ("msgRejected", counts.dead[0]),
        ("msgOverDeliveryLimit", counts.dead[1]),
        ("msgExpired", counts.dead[2]),
        ("msgPushedOut", counts.dead[3]),
        ("msgDeadLettered", counts.dead_lettered),
        ("msgDeadLettersPending", *letters),
        ("msgDeadLetterLoops", counts.looped),
    ];
    counts.into_iter().for_each(|(name, count)| value[name] = count.into());
    value["policy"] = to_json(settings);
    error.as_deref().inspect(|error| value["deadLetterError"] = (*error).into());
}

async fn get(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    Ok(Json(to_json(&settings(&admin, &topic, target.part("subscription")).await?)))
}

async fn change(
    State(admin): State<Admin>,
    target: Target,
    Body(changes): Body,
) -> Api<Json<Value>> {
    // The lock is exclusive, so that concurrent changes both take effect and no new partition
    // misses a change.
    let _alone = admin.growth.write().await;
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    let name = target.part("subscription");
    let (settings, sets_filter) =
        changed_settings(&admin, &target, settings(&admin, &topic, name).await?, &changes).await?;
    let configure = |_| AdminOp::Configure {
        name: name.into(),
        settings: settings.clone().into(),
        sets_filter,
    };
    subscriptions::on_existing(&admin, &topic, name, configure).await?;
    subscriptions::on_partitions(
        &admin,
        &topics::added_to(&admin, &topic).await?,
        ErrorCode::NotFound,
        configure,
    )
    .await?;
    Ok(Json(to_json(&settings)))
}
