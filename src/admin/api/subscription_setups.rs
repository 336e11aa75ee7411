//! The subscriptions of `export` and `apply`, which are stored on their shards and not in the catalog.

use std::collections::BTreeMap;

use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::subscriptions::{self, Id};
use super::topics;
use crate::admin::{Admin, Api, ApiError};
use crate::auth::{Author, Principal};
use crate::catalog::blueprint::{Blueprint, SubscriptionSetup, Subscriptions};
use crate::catalog::{Placement, Snapshot};
use crate::engine::AdminOp;
use crate::engine::queue::policy::{DeadLetterTopic, Settings};
use crate::routing::Destination;
use crate::types::error::quoted;
use crate::types::{ErrorCode, Refusal, TopicName};

const TOPICS_AT_ONCE: usize = 32;

/// The durable subscriptions that every partition has.
async fn of_whole_topic(
    admin: &Admin,
    partitions: &[Placement],
) -> Result<BTreeMap<String, Settings>, Refusal> {
    let (mut all, mut common) = (admin.descriptions(partitions), None::<BTreeMap<_, _>>);
    while let Some((_, stats)) = all.next().await? {
        let own = stats.subscriptions.iter().filter(|one| subscriptions::is_consumers_own(one));
        let shared =
            own.filter(|one| common.as_ref().is_none_or(|common| common.contains_key(&one.name)));
        common = Some(shared.map(|one| (one.name.clone(), one.settings())).collect());
    }
    Ok(common.unwrap_or_default())
}

/// The durable subscriptions of those topics that exist.
pub(super) async fn read(
    admin: &Admin,
    catalog: &Snapshot,
    topics: Vec<&TopicName>,
) -> Result<Subscriptions, Refusal> {
    let mut all = Subscriptions::new();
    for some in topics.chunks(TOPICS_AT_ONCE) {
        let found = Vec::from_iter(some.iter().filter_map(|name| catalog.resolve(name).ok()));
        let reads = found.iter().map(|topic| of_whole_topic(admin, &topic.partitions));
        for (topic, outcome) in
            found.iter().zip(futures_util::future::join_all(Vec::from_iter(reads)).await)
        {
            let own = outcome.or_else(|refusal| {
                if refusal.code == ErrorCode::NotFound { Ok([].into()) } else { Err(refusal) }
            })?;
            all.extend(own.into_iter().map(|(name, settings)| {
                ((topic.name.clone(), name), SubscriptionSetup::of(settings))
            }));
        }
    }
    Ok(all)
}

/// Checks the dead-letter topics against the catalog as the blueprint would leave it.
pub(super) fn check(
    blueprint: &Blueprint,
    after: &Snapshot,
    who: &Principal,
) -> Result<(), Refusal> {
    blueprint.subscriptions().try_for_each(|(topic, _, setup, line)| {
        let checked =
            setup.dead_letters.iter().try_for_each(|to| after.check_destination(who, topic, to));
        checked.map_err(|refusal| Refusal::bad_setting(format!("line {line}: {refusal}")))
    })
}

/// What the blueprint would do to the backlogs of the subscriptions that exist, as sentences.
pub(super) fn effects(blueprint: &Blueprint, had: &Subscriptions) -> Vec<String> {
    let each = blueprint.subscriptions().flat_map(|(topic, name, setup, _)| {
        let losses = had.get(&(topic.clone(), name.into())).map(|old| setup.losses_after(old));
        losses
            .into_iter()
            .flatten()
            .map(move |loss| format!("subscription {} of {topic}: {loss}", quoted(name)))
    });
    each.collect()
}

/// A new subscription starts at the earliest message, and one that exists keeps its position.
async fn apply_one(
    admin: &Admin,
    topic: &TopicName,
    name: &str,
    setup: SubscriptionSetup,
    author: &Author,
) -> Result<(), Refusal> {
    let (catalog, SubscriptionSetup { filter, policy, dead_letters, drops_dead_letters }) =
        (admin.catalog.snapshot(), setup);
    let topic = catalog.resolve(topic)?;
    let had = subscriptions::inheritance(admin, &topic.partitions[..1]).await?.remove(name);
    // A dead-letter topic that stays keeps its author and its count of partitions.
    let kept = had
        .as_ref()
        .and_then(|had| had.dead_letters.clone())
        .filter(|old| Some(&old.to.topic) == dead_letters.as_ref());
    let new = dead_letters.map(|to| {
        let partitions = catalog.resolve(&to)?.partitions.len() as u32;
        Ok::<_, Refusal>(DeadLetterTopic {
            to: Destination { topic: to, author: author.clone() },
            partitions,
        })
    });
    let settings = Settings {
        awaits_filter: filter.is_none() && had.is_none_or(|had| had.awaits_filter),
        filter,
        policy,
        dead_letters: kept.or(new.transpose()?),
        drops_dead_letters,
        ..Settings::default()
    };
    let configure = |_| AdminOp::Configure {
        name: name.into(),
        settings: settings.clone().into(),
        sets_filter: true,
    };
    subscriptions::on_partitions(admin, &topic, ErrorCode::NotFound, configure).await?;
    for part in [topic.clone(), topics::added_to(admin, &topic).await?] {
        subscriptions::create_subscription(admin, &part, name, &Id::Offset(0), &settings).await?;
    }
    Ok(())
}

pub(super) async fn apply(
    admin: &Admin,
    blueprint: &Blueprint,
    had: &Subscriptions,
    author: &Author,
) -> Api<()> {
    let _not_growing = admin.growth.write().await;
    let changed = blueprint.subscriptions().filter(|(topic, name, setup, _)| {
        had.get(&((*topic).clone(), (*name).into())) != Some(setup)
    });
    let calls = Vec::from_iter(changed.map(|(topic, name, setup, line)| async move {
        apply_one(admin, topic, name, setup.clone(), author).await.map_err(|refusal| {
            ApiError::refused(format!("line {line}: all but some subscriptions has been applied; {} of {topic}: {refusal}", quoted(name)))
        })
    }));
    stream::iter(calls).buffer_unordered(TOPICS_AT_ONCE).try_collect().await
}
