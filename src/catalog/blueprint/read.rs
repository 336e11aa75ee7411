//! Parses a blueprint file. Every error names its line, and nothing in the file is silently
//! ignored.

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;

use toml::de::{DeTable, DeValue};

use super::{
    Blueprint, DESPITE_SUBSCRIPTIONS, INHERIT, NOTHING, Object, Section, SubscriptionSetup,
};
use crate::catalog::kafka::Quota;
use crate::catalog::kafka::setup::KafkaSetup;
use crate::catalog::topic_config::{Edit, Operation, TopicConfig};
use crate::catalog::{Grant, Grants, MAX_PARTITIONS, change_limits, check_pool_name, set_grant};
use crate::quota::Limit;
use crate::routing::{Kind, Rule};
use crate::schema::{Schema, Strategy};
use crate::types::document::{Document, scalar, scalars};
use crate::types::error::quoted;
use crate::types::policy::{
    Policies, Retention, RetentionPolicy, TopicCreation, TopicExpiry, parse_ttl,
};
use crate::types::units::{parse_limit, parse_millis, parse_or_off, parse_size, parse_switch};
use crate::types::{Refusal, TopicName};

type Parsed<T> = Result<T, String>;

const POLICIES: &str = "retention-time retention-size message-ttl compaction-threshold deduplication subscription-creation schema-strategy schema-required subscription-expiry topic-expiry replicate-positions";

impl Object {
    fn named(group: &str, name: &str) -> Option<Parsed<Self>> {
        let topic = || match name_of::<TopicName>(name)? {
            topic if topic.as_partition().is_some() => {
                Err(format!("a partition follows its topic; name {}", topic.whole()))
            }
            topic => Ok(topic),
        };
        Some(match group {
            "clusters" => Ok(Self::Cluster(name.into())),
            "tenants" => Ok(Self::Tenant(name.into())),
            "namespaces" => name_of(name).map(Self::Namespace),
            "topics" => topic().map(Self::Topic),
            "routers" => topic().map(Self::Router),
            "schemas" => topic().map(Self::Schemas),
            // The subscriptions' names are one level further down.
            "subscriptions" => topic().map(|topic| Self::Subscription(topic, String::new())),
            _ => return None,
        })
    }

    /// Parses the name of a topic that this object's section refers to.
    fn neighbour(&self, text: &str) -> Parsed<TopicName> {
        match self {
            Self::Router(name) => name.neighbour(text).map_err(|refusal| refusal.message),
            _ => name_of(text),
        }
    }

    /// The keys that this object's section accepts, apart from its limits.
    fn keys(&self) -> impl Iterator<Item = &'static str> {
        let [own, shared] = match self {
            Self::Broker => ["", ""],
            Self::Schemas(_) => ["versions", ""],
            Self::Subscription(..) => [SubscriptionSetup::KEYS, ""],
            Self::Cluster(_) => ["url service-url service-url-tls broker-url broker-url-tls", ""],
            Self::Tenant(_) => ["admin-roles allowed-domains allowed-clusters", ""],
            Self::Namespace(_) => [
                "replication-clusters pool grants properties topic-creation encryption-required schema-updates kafka-acls kafka-quotas kafka-groups",
                POLICIES,
            ],
            Self::Topic(_) => ["partitions grants properties kafka", POLICIES],
            Self::Router(_) => [
                "type key-hash unroutable alternate-topic bindings grants properties kafka",
                POLICIES,
            ],
        };
        own.split_whitespace().chain(shared.split_whitespace())
    }
}

fn name_of<T: FromStr<Err = Refusal>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|refusal: Refusal| refusal.message)
}

fn table<'a>(value: &'a DeValue<'a>) -> Parsed<&'a DeTable<'a>> {
    value
        .as_table()
        .ok_or_else(|| format!("this must be a table, and is of the type {}", value.type_str()))
}

fn labels(value: &DeValue<'_>) -> Parsed<BTreeMap<String, String>> {
    let one = |name: &str, value| {
        Ok((
            name.to_owned(),
            scalar(value).map_err(|problem| {
                format!("{}: {problem}; a name with a dot goes in quotes", quoted(name))
            })?,
        ))
    };
    table(value)?.iter().map(|(name, value)| one(name.get_ref(), value.get_ref())).collect()
}

fn names(value: &DeValue<'_>) -> Parsed<Vec<String>> {
    let items = scalars(value)?;
    if value.as_array().is_none() && items[0].contains(',') {
        return Err("write several as a list, like [\"a\", \"b\"]".into());
    }
    Ok(items.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect())
}

fn grants(value: &DeValue<'_>) -> Parsed<Grants> {
    let mut grants = Grants::default();
    for (role, actions) in table(value)? {
        let role = role.get_ref();
        let actions = names(actions.get_ref()).map_err(|problem| {
            format!("{}: {problem}; a role with a dot goes in quotes", quoted(role))
        })?;
        let actions: Vec<_> = actions.iter().map(|action| normal(action)).collect();
        let grant = Grant::of(actions.iter().map(String::as_str))?;
        set_grant(&mut grants, role.to_string(), grant).map_err(|refusal| refusal.message)?;
    }
    Ok(grants)
}

/// A table with a value for each role or group.
fn by_name<T: Default + PartialEq>(
    value: &DeValue<'_>,
    parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
) -> Parsed<BTreeMap<String, T>> {
    let mut all = BTreeMap::new();
    for (name, value) in table(value)? {
        let name = name.get_ref();
        let parsed = parse(value.get_ref()).map_err(|problem| {
            format!("{}: {problem}; a name with a dot goes in quotes", quoted(name))
        })?;
        all.extend((parsed != T::default()).then(|| (name.to_string(), parsed)));
    }
    Ok(all)
}

fn quotas(value: &DeValue<'_>) -> Parsed<BTreeMap<Quota, u64>> {
    let one = |(name, rate): (String, String)| {
        let quota = Quota::ALL.into_iter().find(|quota| normal(quota.name()) == normal(&name));
        let quota = quota.ok_or("the quotas are producer_byte_rate and consumer_byte_rate")?;
        let rate = Some(parse_size(&rate)?).filter(|rate| *rate > 0);
        Ok((quota, rate.ok_or("a quota must be at least 1 byte a second")?))
    };
    labels(value)?.into_iter().map(one).collect()
}

fn partitions(text: &str) -> Parsed<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_PARTITIONS).contains(count));
    count.ok_or_else(|| format!("{} is not a number from 1 to {MAX_PARTITIONS}", quoted(text)))
}

fn creation(text: &str) -> Parsed<TopicCreation> {
    match text.trim().to_lowercase().trim_end_matches('s').strip_suffix("partition") {
        Some(count) => Ok(TopicCreation { allowed: true, partitions: Some(partitions(count)?) }),
        None => Ok(TopicCreation {
            allowed: parse_switch(text)
                .map_err(|problem| format!("{problem}, or like \"4 partitions\""))?,
            partitions: None,
        }),
    }
}

fn topic_expiry(text: &str) -> Parsed<TopicExpiry> {
    let text = normal(text);
    let span = text.strip_suffix(DESPITE_SUBSCRIPTIONS);
    let unused_ms = parse_ttl(span.unwrap_or(&text))
        .map_err(|problem| format!("{problem}, or like \"7d{DESPITE_SUBSCRIPTIONS}\""))?;
    Ok(TopicExpiry { unused_ms, despite_subscriptions: span.is_some() })
}

fn binding(router: &Object, value: &DeValue<'_>) -> Parsed<(TopicName, Rule)> {
    let (mut topic, mut rule) = (None, Rule::default());
    for (name, value) in table(value)? {
        match (normal(name.get_ref()).as_str(), value.get_ref()) {
            ("topic", value) => topic = Some(router.neighbour(&scalar(value)?)?),
            ("key", value) => rule.key = Some(scalar(value)?),
            ("headers", value) => rule.headers = labels(value)?,
            ("present", value) => rule.present = names(value)?.into_iter().collect(),
            ("match-any", value) => rule.match_any = parse_switch(&scalar(value)?)?,
            (other, _) => {
                return Err(format!(
                    "unknown key {}; a binding has topic, key, headers, present and match-any",
                    quoted(other)
                ));
            }
        }
    }
    Ok((topic.ok_or("a binding needs a topic")?, rule))
}

fn schema(value: &DeValue<'_>) -> Parsed<Schema> {
    let (mut kind, mut text, mut properties) = (String::new(), String::new(), BTreeMap::new());
    for (name, value) in table(value)? {
        match (normal(name.get_ref()).as_str(), value.get_ref()) {
            ("type", value) => kind = scalar(value)?.trim().to_uppercase(),
            ("schema", value) => text = scalar(value)?,
            ("properties", value) => properties = labels(value)?,
            (other, _) => {
                return Err(format!(
                    "unknown key {}; a version has type, schema and properties",
                    quoted(other)
                ));
            }
        }
    }
    Schema::from_rest(&kind, &text, properties).map_err(|refusal| refusal.message)
}

/// Normalizes case and separators, because the broker's configuration file uses underscores and
/// flags use dashes.
fn normal(word: &str) -> String {
    word.trim().to_lowercase().replace('_', "-")
}

fn topic_config(value: &DeValue<'_>) -> Parsed<TopicConfig> {
    let edits =
        labels(value)?.into_iter().map(|(name, text)| Edit::new(&name, Operation::Set(text)));
    let (mut config, mut policies) = (TopicConfig::default(), Policies::default());
    let edits = edits.collect::<Result<Vec<_>, _>>();
    edits
        .and_then(|edits| config.edit(&mut policies, &edits))
        .map_err(|refusal| refusal.message)?;
    if !policies.retention.is_unset() {
        return Err("retention is given as retention-time and retention-size".into());
    }
    Ok(config)
}

/// One limit of retention, as the file has it.
#[derive(Clone, Copy)]
enum GivenLimit {
    Inherit,
    Nothing,
    Amount(Option<u64>),
}

fn given_limit(text: &str, parse: fn(&str) -> Parsed<u64>) -> Parsed<GivenLimit> {
    match normal(text).as_str() {
        INHERIT => Ok(GivenLimit::Inherit),
        NOTHING => Ok(GivenLimit::Nothing),
        _ => parse_limit(text, parse).map(GivenLimit::Amount),
    }
}

/// Combines the time and size limits. If only one is given, the other is unlimited.
fn retention(given: [Option<GivenLimit>; 2]) -> Parsed<RetentionPolicy> {
    let [time_ms, size_bytes] = given.map(|limit| match limit {
        None => Some(None),
        Some(GivenLimit::Inherit) => None,
        Some(GivenLimit::Nothing) => Some(Some(0)),
        Some(GivenLimit::Amount(amount)) => Some(amount),
    });
    match given {
        [None, None] => Ok(RetentionPolicy::default()),
        [Some(GivenLimit::Amount(_)), Some(GivenLimit::Amount(_))] => {
            Retention::of(time_ms, size_bytes).map(RetentionPolicy::whole)
        }
        _ => Ok(RetentionPolicy { time_ms, size_bytes }),
    }
}

/// A section being parsed, with the values that can be validated only once all of it is read.
#[derive(Default)]
struct Draft {
    section: Section,
    retention: [Option<GivenLimit>; 2],
    unroutable: Option<String>,
}

impl Draft {
    fn set(&mut self, object: &Object, key: &str, value: &DeValue<'_>) -> Parsed<()> {
        let (section, text) = (&mut self.section, || scalar(value));
        let (policies, switch) = (&mut section.policies, || parse_switch(&text()?).map(Some));
        match key {
            _ if let Object::Subscription(topic, _) = object => {
                section.subscription.set(topic, key, &text()?)?
            }
            "versions" => {
                for (item, number) in value.as_array().ok_or("this must be a list")?.iter().zip(1..)
                {
                    section.schemas.push(
                        schema(item.get_ref())
                            .map_err(|problem| format!("number {number}: {problem}"))?,
                    );
                }
            }
            "url" => section.urls.url = Some(text()?),
            "service-url" => section.urls.service_url = Some(text()?),
            "service-url-tls" => section.urls.service_url_tls = Some(text()?),
            "broker-url" => section.urls.broker_service_url = Some(text()?),
            "broker-url-tls" => section.urls.broker_service_url_tls = Some(text()?),
            "admin-roles" => section.admin_roles = names(value)?,
            "allowed-domains" => section.allowed_domains = names(value)?,
            "allowed-clusters" | "replication-clusters" => section.clusters = names(value)?,
            "pool" => {
                check_pool_name(section.pool.insert(text()?)).map_err(|refusal| refusal.message)?
            }
            "partitions" => section.partitions = Some(partitions(&text()?)?),
            "properties" => section.properties = labels(value)?,
            "kafka" => section.config = topic_config(value)?,
            "kafka-acls" => {
                section.kafka.acls =
                    by_name(value, |lines| names(lines)?.iter().map(|line| line.parse()).collect())?
            }
            "kafka-quotas" => section.kafka.quotas = by_name(value, quotas)?,
            "kafka-groups" => {
                section.kafka.groups = by_name(value, |given| {
                    KafkaSetup::group_settings(labels(given)?).map_err(|refusal| refusal.message)
                })?
            }
            "grants" => section.grants = grants(value)?,
            "retention-time" => self.retention[0] = Some(given_limit(&text()?, parse_millis)?),
            "retention-size" => self.retention[1] = Some(given_limit(&text()?, parse_size)?),
            "message-ttl" => policies.message_ttl_ms = Some(parse_ttl(&text()?)?),
            "compaction-threshold" => {
                policies.compaction_threshold_bytes = Some(parse_or_off(&text()?, parse_size)?)
            }
            "subscription-expiry" => policies.subscription_expiry_ms = Some(parse_ttl(&text()?)?),
            "topic-expiry" => policies.topic_expiry = Some(topic_expiry(&text()?)?),
            "replicate-positions" => policies.replicates_positions = switch()?,
            "deduplication" => policies.deduplication = switch()?,
            "encryption-required" => policies.encryption_required = switch()?,
            "topic-creation" => policies.topic_creation = Some(creation(&text()?)?),
            "subscription-creation" => policies.subscription_creation = switch()?,
            "schema-required" => policies.schema_required = switch()?,
            "schema-updates" => policies.schema_updates = switch()?,
            "schema-strategy" => {
                policies.schema_strategy = Some(
                    Strategy::from_name(&text()?.trim().to_uppercase().replace('-', "_")).ok_or(
                        "this must be a strategy such as full, backward or always-compatible",
                    )?,
                )
            }
            "type" => {
                section.kind =
                    Some(serde_json::from_value::<Kind>(normal(&text()?).into()).map_err(
                        |_| "this must be direct, fanout, topic, headers or consistent-hash",
                    )?)
            }
            "key-hash" => section.key_hash = text()?.parse()?,
            "unroutable" => self.unroutable = Some(normal(&text()?)),
            "alternate-topic" => section.alternate = Some(object.neighbour(&text()?)?),
            "bindings" => {
                for (item, number) in value.as_array().ok_or("this must be a list")?.iter().zip(1..)
                {
                    section.bindings.push(
                        binding(object, item.get_ref())
                            .map_err(|problem| format!("number {number}: {problem}"))?,
                    );
                }
            }
            _ => unreachable!("{key} is in no object's keys"),
        }
        Ok(())
    }

    fn finish(self, object: &Object) -> Parsed<Section> {
        let Self { mut section, retention: limits, unroutable } = self;
        section.policies.retention = retention(limits)?;
        section.subscription.check()?;
        section.refuses_unroutable = match (unroutable.as_deref(), &section.alternate) {
            (None, _) | (Some("drop"), None) | (Some("alternate"), Some(_)) => false,
            (Some("refuse"), None) => true,
            _ => {
                return Err(
                    "unroutable is drop or refuse, or else there is an alternate-topic".into()
                );
            }
        };
        if matches!(object, Object::Router(_)) && section.kind.is_none() {
            return Err("a router needs a type: direct, fanout, topic or headers".into());
        }
        Ok(section)
    }
}

fn section(
    document: &Document<'_>,
    object: &Object,
    line: usize,
    value: &DeValue<'_>,
) -> Parsed<Section> {
    let mut draft = Draft { section: Section { line, ..Section::default() }, ..Draft::default() };
    let mut seen = HashSet::new();
    let whole = |problem| format!("line {line}: {object}: {problem}");
    for (name, value) in table(value).map_err(whole)? {
        let (key, value) = (normal(name.get_ref()), value.get_ref());
        let outcome = match Limit::named(&key).zip(object.level()) {
            _ if !seen.insert(key.clone()) => Err("it is given twice".into()),
            Some((limit, level)) => {
                scalar(value).and_then(|text| limit.parse(&text)).and_then(|bound| {
                    change_limits(&mut draft.section.limits, &level, vec![(limit, Some(bound))])
                        .map_err(|refusal| refusal.message)
                })
            }
            None if object.keys().any(|known| known == key) => draft.set(object, &key, value),
            None => {
                let known: Vec<_> = object
                    .keys()
                    .chain(object.level().map(|_| "the limits that its `update --help` lists"))
                    .collect();
                Err(format!("unknown key; {object} has {}", known.join(", ")))
            }
        };
        outcome.map_err(|problem| {
            format!("line {}: {}: {problem}", document.line_of(name), quoted(name.get_ref()))
        })?;
    }
    draft.finish(object).map_err(whole)
}

impl Blueprint {
    pub fn read(bytes: &[u8]) -> Parsed<Self> {
        let (document, mut all) = (Document::parse(bytes)?, BTreeMap::new());
        for (group, members) in &document.table {
            let (line, group) = (document.line_of(group), group.get_ref().as_ref());
            let unknown = || {
                format!(
                    "line {line}: {} is not a section; there are [broker], and [clusters.NAME], tenants, namespaces, topics, routers, schemas and subscriptions",
                    quoted(group)
                )
            };
            if group == "broker" {
                all.insert(
                    Object::Broker,
                    section(&document, &Object::Broker, line, members.get_ref())?,
                );
                continue;
            }
            for (name, value) in
                Object::named(group, "").and(members.get_ref().as_table()).ok_or_else(unknown)?
            {
                let line = document.line_of(name);
                let object = Object::named(group, name.get_ref())
                    .ok_or_else(unknown)?
                    .map_err(|problem| format!("line {line}: {problem}"))?;
                let members = match object {
                    Object::Subscription(topic, _) => {
                        let named = table(value.get_ref())
                            .map_err(|problem| format!("line {line}: {problem}"))?;
                        let each = named.iter().map(|(name, value)| {
                            (
                                Object::Subscription(topic.clone(), name.get_ref().to_string()),
                                document.line_of(name),
                                value,
                            )
                        });
                        each.collect()
                    }
                    object => vec![(object, line, value)],
                };
                for (object, line, value) in members {
                    if let Object::Subscription(topic, name) = &object {
                        SubscriptionSetup::check_name(topic, name)
                            .map_err(|refusal| format!("line {line}: {refusal}"))?;
                    }
                    if let Some(other) = all
                        .insert(object.clone(), section(&document, &object, line, value.get_ref())?)
                    {
                        return Err(format!(
                            "line {line}: {object} is also on line {}",
                            other.line
                        ));
                    }
                }
            }
        }
        if all.is_empty() {
            Err("line 1: it has no sections; `geminga export` writes a file to start from".into())
        } else {
            Ok(Self(all))
        }
    }
}
