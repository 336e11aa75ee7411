//! The broker's declarative configuration, as one TOML file that `geminga export` writes and
//! `geminga apply` reads.
//!
//! A section fully specifies its object. Objects that have no section are left alone, so no object
//! is deleted.

mod plan;
mod read;
mod subscription;
#[cfg(test)]
mod tests;
mod write;

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::Serialize;

use super::kafka::setup::KafkaSetup;
use super::topic_config::TopicConfig;
use super::{Cluster, Grants, Labels, Snapshot};
pub use subscription::SubscriptionSetup;

use crate::quota::{Level, Limits};
use crate::routing::{Kind, Rule, Unroutable};
use crate::schema::Schema;
use crate::types::policy::Policies;
use crate::types::{KeyHash, NamespaceName, TopicName, document};

pub const MAX_BYTES: usize = 32 << 20;
/// Marks one retention limit as inherited while the other is set. Omitting the limit would make it
/// unlimited.
const INHERIT: &str = "inherit";
/// Marks a retention limit as zero regardless of the other limit. A plain 0 next to another limit
/// is refused as a likely mistake.
const NOTHING: &str = "nothing";
/// Follows the time of `topic-expiry`, if topics with subscriptions expire too.
const DESPITE_SUBSCRIPTIONS: &str = " despite subscriptions";

/// An object that a section configures. The variants are in an order in which the objects can be
/// created.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Broker,
    Cluster(String),
    Tenant(String),
    Namespace(NamespaceName),
    Topic(TopicName),
    Router(TopicName),
    /// A topic's schemas, to which a file can only add.
    Schemas(TopicName),
    /// Subscriptions are stored on their shards, so the caller reads and changes them.
    Subscription(TopicName, String),
}

/// One object's settings. Fields that do not apply to the object's kind are empty.
#[derive(Clone, Debug, Default)]
struct Section {
    /// The line on which the section starts.
    line: usize,
    urls: Cluster,
    admin_roles: Vec<String>,
    allowed_domains: Vec<String>,
    /// A tenant's allowed clusters, or a namespace's replication clusters.
    clusters: Vec<String>,
    pool: Option<String>,
    partitions: Option<u32>,
    policies: Policies,
    config: TopicConfig,
    limits: Limits,
    grants: Grants,
    kafka: KafkaSetup,
    properties: Labels,
    kind: Option<Kind>,
    key_hash: KeyHash,
    refuses_unroutable: bool,
    alternate: Option<TopicName>,
    bindings: Vec<(TopicName, Rule)>,
    schemas: Vec<Schema>,
    subscription: SubscriptionSetup,
}

/// Durable subscriptions, by topic and name.
pub type Subscriptions = BTreeMap<(TopicName, String), SubscriptionSetup>;

#[derive(Debug, Default)]
pub struct Blueprint(BTreeMap<Object, Section>);

/// What applying would do to one object, in lines of the file.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Difference {
    #[serde(skip)]
    pub object: Object,
    pub section: String,
    pub is_new: bool,
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

/// A topic's name as users type it, without `persistent://`.
fn short(topic: &TopicName) -> String {
    if topic.is_persistent() {
        format!("{}/{}", topic.namespace(), topic.local())
    } else {
        topic.to_string()
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (group, name) = match self {
            Self::Broker => return f.write_str("[broker]"),
            Self::Cluster(name) => ("clusters", name.clone()),
            Self::Tenant(name) => ("tenants", name.clone()),
            Self::Namespace(name) => ("namespaces", name.to_string()),
            Self::Topic(name) => ("topics", short(name)),
            Self::Router(name) => ("routers", short(name)),
            Self::Schemas(name) => ("schemas", short(name)),
            Self::Subscription(topic, name) => {
                return write!(
                    f,
                    "[subscriptions.{}.{}]",
                    document::key(&short(topic)),
                    document::key(name)
                );
            }
        };
        write!(f, "[{group}.{}]", document::key(&name))
    }
}

impl Object {
    pub fn level(&self) -> Option<Level> {
        Some(match self.clone() {
            Self::Broker => Level::Broker,
            Self::Cluster(_) | Self::Schemas(_) | Self::Subscription(..) => return None,
            Self::Tenant(name) => Level::Tenant(name),
            Self::Namespace(name) => Level::Namespace(name),
            Self::Topic(name) | Self::Router(name) => Level::Topic(name),
        })
    }
}

impl Section {
    /// `None` if the object does not exist.
    fn of(object: &Object, now: &Snapshot) -> Option<Self> {
        let none = Self::default();
        Some(match object {
            Object::Broker => Self { limits: now.budget.limits.clone(), ..none },
            Object::Cluster(name) => Self { urls: now.clusters.get(name)?.clone(), ..none },
            Object::Tenant(name) => {
                let super::Tenant {
                    admin_roles,
                    allowed_clusters,
                    allowed_domains,
                    limits,
                    budget: _,
                } = now.tenants.get(name)?.clone();
                Self { admin_roles, allowed_domains, clusters: allowed_clusters, limits, ..none }
            }
            Object::Namespace(name) => {
                let super::Namespace {
                    policies,
                    clusters,
                    pool,
                    grants,
                    limits,
                    properties,
                    budget: _,
                } = now.namespaces.get(name)?.clone();
                let kafka = KafkaSetup::of(name, now);
                Self { policies, clusters, pool, grants, limits, properties, kafka, ..none }
            }
            Object::Schemas(name) => {
                now.schemas.latest(name)?;
                Self {
                    schemas: now.schemas.history(name).map(|(.., schema)| schema.clone()).collect(),
                    ..none
                }
            }
            Object::Subscription(..) => return None,
            Object::Topic(name) if now.is_router(name) => return None,
            Object::Topic(name) => Self::of_topic(now.topics.get(name)?),
            Object::Router(name) => {
                let router = now.routers.get(name)?;
                Self {
                    kind: Some(router.record.kind),
                    key_hash: router.record.key_hash,
                    refuses_unroutable: router.record.unroutable == Unroutable::Refuse,
                    alternate: if let Unroutable::Alternate(to) = &router.record.unroutable {
                        Some(to.topic.clone())
                    } else {
                        None
                    },
                    bindings: router
                        .bindings
                        .values()
                        .filter(|one| one.rule.arguments.is_none())
                        .map(|one| (one.to.topic.clone(), one.rule.clone()))
                        .collect(),
                    ..Self::of_topic(now.topics.get(name)?)
                }
            }
        })
    }

    fn of_topic(topic: &super::Topic) -> Self {
        Self {
            partitions: topic.partitioned.then(|| topic.partition_count()),
            policies: topic.policies,
            config: topic.config.clone(),
            limits: topic.limits.clone(),
            grants: topic.grants.clone(),
            properties: topic.properties.clone(),
            ..Self::default()
        }
    }
}

impl Blueprint {
    /// Exports the catalog. Omits topics that auto-creation would recreate exactly as they are, and AMQP's queues,
    /// exchanges and bindings.
    pub fn of(now: &Snapshot) -> Self {
        let topics = now.topics.keys().cloned().map(|name| {
            if now.is_router(&name) { Object::Router(name) } else { Object::Topic(name) }
        });
        let objects = [Object::Broker]
            .into_iter()
            .chain(now.clusters.keys().cloned().map(Object::Cluster))
            .chain(now.tenants.keys().cloned().map(Object::Tenant))
            .chain(now.namespaces.keys().cloned().map(Object::Namespace))
            .chain(topics)
            .chain(now.schemas.topics().map(Object::Schemas));
        let says_something = |(object, section): &(Object, Section)| match object {
            // Created from a file, a queue or an exchange would differ from what its clients declare.
            Object::Topic(name) | Object::Router(name) if now.is_declared(name) => false,
            Object::Topic(name) => {
                !matches!(now.creation(name), Ok(None)) || !section.lines(object).is_empty()
            }
            _ => true,
        };
        Self(
            objects
                .filter_map(|object| Section::of(&object, now).map(|section| (object, section)))
                .filter(says_something)
                .collect(),
        )
    }

    pub fn with_subscriptions(mut self, all: Subscriptions) -> Self {
        let section = |subscription| Section { subscription, ..Section::default() };
        self.0.extend(
            all.into_iter()
                .map(|((topic, name), setup)| (Object::Subscription(topic, name), section(setup))),
        );
        self
    }

    pub fn keeping(mut self, is_wanted: impl Fn(&Object) -> bool) -> Self {
        self.0.retain(|object, _| is_wanted(object));
        self
    }

    /// Each subscription, with the line on which its section starts.
    pub fn subscriptions(
        &self,
    ) -> impl Iterator<Item = (&TopicName, &str, &SubscriptionSetup, usize)> {
        self.0.iter().filter_map(|(object, section)| match object {
            Object::Subscription(topic, name) => {
                Some((topic, &**name, &section.subscription, section.line))
            }
            _ => None,
        })
    }

    /// Keeps only one topic with its schemas and subscriptions, under another name.
    pub fn of_topic(now: &Snapshot, from: &TopicName, to: &TopicName) -> Self {
        let each = [Object::Topic, Object::Schemas].into_iter();
        Self(
            each.filter_map(|kind| {
                Some((kind(to.clone()), Section::of(&kind(from.clone()), now)?))
            })
            .collect(),
        )
    }

    /// `subscriptions` has those of the blueprint's subscriptions that exist.
    pub fn differences(&self, now: &Snapshot, subscriptions: &Subscriptions) -> Vec<Difference> {
        let only_in = |these: &[String], those: &[String]| {
            let those: HashSet<_> = those.iter().collect();
            these.iter().filter(|line| !those.contains(line)).cloned().collect::<Vec<_>>()
        };
        let each = self.0.iter().map(|(object, wanted)| {
            let had = match object {
                Object::Subscription(topic, name) => {
                    subscriptions.get(&(topic.clone(), name.clone())).map(SubscriptionSetup::lines)
                }
                _ => Section::of(object, now).map(|had| had.lines(object)),
            };
            let wanted = wanted.lines(object);
            let (is_new, had) = (had.is_none(), had.unwrap_or_default());
            Difference {
                object: object.clone(),
                section: object.to_string(),
                is_new,
                removed: if matches!(object, Object::Schemas(_)) {
                    Vec::new()
                } else {
                    only_in(&had, &wanted)
                },
                added: only_in(&wanted, &had),
            }
        });
        each.filter(|one| one.is_new || !one.removed.is_empty() || !one.added.is_empty()).collect()
    }

    pub fn pools(&self) -> impl Iterator<Item = &str> {
        self.0.values().filter_map(|section| section.pool.as_deref())
    }

    /// The topics that have fewer partitions than the blueprint asks for, each with the requested
    /// count.
    pub fn growth<'a>(&'a self, now: &'a Snapshot) -> impl Iterator<Item = (&'a TopicName, u32)> {
        self.0.iter().filter_map(|(object, section)| {
            let Object::Topic(name) = object else { return None };
            let has = now.topics.get(name)?.partition_count();
            Some((name, section.partitions.filter(|wanted| *wanted > has)?))
        })
    }
}
