//! Writes one setting a line, always in the same order and form, so that two files can be compared.

use std::fmt;

use super::{Blueprint, DESPITE_SUBSCRIPTIONS, INHERIT, NOTHING, Object, Section, short};
use crate::catalog::kafka::setup::KafkaSetup;
use crate::routing::Rule;
use crate::schema::Schema;
use crate::types::TopicName;
use crate::types::document::{key, literal, string};
use crate::types::policy::{Policies, RetentionPolicy, TopicCreation, TopicExpiry};
use crate::types::units::{exact_millis, exact_size};

fn array<T: AsRef<str>>(items: &[T]) -> String {
    format!("[{}]", Vec::from_iter(items.iter().map(|item| string(item.as_ref()))).join(", "))
}

fn retention_limits(retention: RetentionPolicy) -> [Option<String>; 2] {
    let limit = |limit: Option<Option<u64>>, write: fn(u64) -> String| match limit {
        None => INHERIT.into(),
        Some(None) => "unlimited".into(),
        Some(Some(0)) if retention != RetentionPolicy::whole(retention.limits()) => NOTHING.into(),
        Some(Some(amount)) => write(amount),
    };
    let is_set = !retention.is_unset();
    [
        is_set.then(|| limit(retention.time_ms, exact_millis)),
        (is_set && retention.size_bytes != Some(None))
            .then(|| limit(retention.size_bytes, exact_size)),
    ]
}

fn policies(all: Policies) -> [(&'static str, Option<String>); 14] {
    let Policies {
        deduplication,
        encryption_required,
        topic_creation,
        subscription_creation,
        schema_strategy,
        schema_required,
        schema_updates,
        retention,
        message_ttl_ms,
        compaction_threshold_bytes,
        subscription_expiry_ms,
        topic_expiry,
        replicates_positions,
    } = all;
    let [time, size] = retention_limits(retention);
    let or_off = |amount: Option<u64>, write: fn(u64) -> String| {
        amount.map(|amount| if amount == 0 { "off".into() } else { write(amount) })
    };
    let switch = |value: Option<bool>| value.map(|value| value.to_string());
    let creation = |TopicCreation { allowed, partitions }| {
        partitions.map_or(allowed.to_string(), |count| format!("{count} partitions"))
    };
    let expiry = |TopicExpiry { unused_ms, despite_subscriptions }| {
        let suffix =
            if despite_subscriptions && unused_ms > 0 { DESPITE_SUBSCRIPTIONS } else { "" };
        Some(or_off(Some(unused_ms), exact_millis)? + suffix)
    };
    [
        ("retention-time", time),
        ("retention-size", size),
        ("message-ttl", or_off(message_ttl_ms, exact_millis)),
        ("compaction-threshold", or_off(compaction_threshold_bytes, exact_size)),
        ("deduplication", switch(deduplication)),
        ("encryption-required", switch(encryption_required)),
        ("topic-creation", topic_creation.map(creation)),
        ("subscription-creation", switch(subscription_creation)),
        ("schema-strategy", schema_strategy.map(|one| one.name().to_lowercase().replace('_', "-"))),
        ("schema-required", switch(schema_required)),
        ("schema-updates", switch(schema_updates)),
        ("subscription-expiry", or_off(subscription_expiry_ms, exact_millis)),
        ("topic-expiry", topic_expiry.and_then(expiry)),
        ("replicate-positions", switch(replicates_positions)),
    ]
}

fn kafka(KafkaSetup { acls, quotas, groups }: &KafkaSetup) -> impl Iterator<Item = String> {
    let acls = acls.iter().map(|(role, lines)| {
        let lines = Vec::from_iter(lines.iter().map(ToString::to_string));
        format!("kafka-acls.{} = {}", key(role), array(&lines))
    });
    let quotas = quotas.iter().flat_map(|(role, rates)| {
        rates.iter().map(|(quota, rate)| {
            format!("kafka-quotas.{}.{} = {}", key(role), quota.name(), literal(&exact_size(*rate)))
        })
    });
    let groups = groups.iter().flat_map(|(group, settings)| {
        settings.iter().map(|(name, value)| {
            format!("kafka-groups.{}.{} = {}", key(group), key(name), literal(value))
        })
    });
    acls.chain(quotas).chain(groups)
}

pub(super) fn binding(
    topic: &TopicName,
    Rule { key: routing_key, headers, match_any, present, arguments: _ }: &Rule,
) -> String {
    let mut fields = vec![format!("topic = {}", string(&short(topic)))];
    fields.extend(routing_key.iter().map(|text| format!("key = {}", string(text))));
    fields.extend(
        headers.iter().map(|(name, value)| format!("headers.{} = {}", key(name), string(value))),
    );
    fields.extend(
        (!present.is_empty()).then(|| format!("present = {}", array(&Vec::from_iter(present)))),
    );
    fields.extend(match_any.then(|| "match-any = true".into()));
    format!("{{ {} }}", fields.join(", "))
}

fn schema(schema: &Schema) -> String {
    let mut fields = vec![format!("type = {}", string(schema.kind().name()))];
    fields.extend(
        Some(schema.rest_data())
            .filter(|text| !text.is_empty())
            .map(|text| format!("schema = {}", string(&text))),
    );
    fields.extend(
        schema
            .properties()
            .iter()
            .map(|(name, value)| format!("properties.{} = {}", key(name), string(value))),
    );
    format!("{{ {} }}", fields.join(", "))
}

impl Section {
    /// The section's lines. The lines of bindings and of schemas come last, and start with a brace.
    pub(super) fn lines(&self, object: &Object) -> Vec<String> {
        match object {
            Object::Schemas(_) => return self.schemas.iter().map(schema).collect(),
            Object::Subscription(..) => return self.subscription.lines(),
            _ => {}
        }
        let texts = [
            ("url", self.urls.url.clone()),
            ("service-url", self.urls.service_url.clone()),
            ("service-url-tls", self.urls.service_url_tls.clone()),
            ("broker-url", self.urls.broker_service_url.clone()),
            ("broker-url-tls", self.urls.broker_service_url_tls.clone()),
            ("pool", self.pool.clone()),
            ("partitions", self.partitions.map(|count| count.to_string())),
            ("type", self.kind.map(|kind| kind.to_string())),
            ("key-hash", (!self.key_hash.is_default()).then(|| self.key_hash.to_string())),
            ("unroutable", self.refuses_unroutable.then(|| "refuse".into())),
            ("alternate-topic", self.alternate.as_ref().map(short)),
        ];
        let lists = [
            ("admin-roles", &self.admin_roles),
            ("allowed-domains", &self.allowed_domains),
            (
                if matches!(object, Object::Tenant(_)) {
                    "allowed-clusters"
                } else {
                    "replication-clusters"
                },
                &self.clusters,
            ),
        ];
        let limits =
            self.limits.iter().map(|(limit, bound)| (limit.name(), Some(limit.exact(*bound))));
        let mut bindings: Vec<_> =
            self.bindings.iter().map(|(topic, rule)| binding(topic, rule)).collect();
        bindings.sort_unstable();
        bindings.dedup();
        lists
            .into_iter()
            .filter(|(_, items)| !items.is_empty())
            .map(|(name, items)| format!("{name} = {}", array(items)))
            .chain(
                texts
                    .into_iter()
                    .chain(policies(self.policies))
                    .chain(limits)
                    .filter_map(|(name, text)| Some(format!("{name} = {}", literal(&text?)))),
            )
            .chain(
                (self.config.given().iter())
                    .map(|(name, value)| format!("kafka.{} = {}", key(name), literal(value))),
            )
            .chain(
                self.grants.iter().map(|(role, grant)| {
                    format!("grants.{} = {}", key(role), array(&grant.actions()))
                }),
            )
            .chain(
                self.properties
                    .iter()
                    .map(|(name, value)| format!("properties.{} = {}", key(name), string(value))),
            )
            .chain(kafka(&self.kafka))
            .chain(bindings)
            .collect()
    }
}

impl fmt::Display for Blueprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# `geminga apply` makes each section the whole truth about its object, and deletes no object."
        )?;
        for (object, section) in &self.0 {
            let (bindings, plain): (Vec<_>, Vec<_>) =
                section.lines(object).into_iter().partition(|line| line.starts_with('{'));
            writeln!(f, "\n{object}")?;
            plain.iter().try_for_each(|line| writeln!(f, "{line}"))?;
            if !bindings.is_empty() {
                let name =
                    if matches!(object, Object::Schemas(_)) { "versions" } else { "bindings" };
                writeln!(f, "{name} = [\n  {},\n]", bindings.join(",\n  "))?;
            }
        }
        Ok(())
    }
}
