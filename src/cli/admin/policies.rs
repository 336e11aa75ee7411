//! The flags for the policies that are neither limits nor about how long messages live. Each flag
//! has the name of its key in the file that `apply` takes.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use reqwest::Method;
use serde_json::{Value, json};

use super::consent::Effects;
use super::http::Api;
use super::pages::table_of;
use super::{Report, lifetime};
use crate::catalog::MAX_PARTITIONS;
use crate::cli::Failure;
use crate::schema::Strategy;
use crate::types::units::{format_millis, parse_millis, parse_or_off, parse_switch};

const WHEN_CAUGHT_UP: &str = "delete_when_subscriptions_caught_up";
/// Follows the time of `--topic-expiry`, if topics whose subscriptions have no backlog expire too.
const DESPITE_SUBSCRIPTIONS: &str = " despite subscriptions";
const WHEN_UNSUBSCRIBED: &str = "delete_when_no_subscriptions";

struct Policy {
    flag: &'static str,
    /// Pulsar's name for the policy.
    alias: &'static str,
    value_name: &'static str,
    help: &'static str,
    /// The policy's path suffix on a namespace, and on a topic if a topic can have the policy.
    paths: (&'static str, Option<&'static str>),
    /// Turns a flag's value into the body of the call.
    parse: fn(&str) -> Result<Value, String>,
    /// Turns the policy in force into a value that the flag takes.
    show: fn(&Value) -> String,
    /// The risk in changing the policy in force from the first value to the second, if there is one.
    risk: fn(&Value, &Value) -> Option<String>,
}

static POLICIES: [Policy; 10] = [
    Policy {
        flag: "deduplication",
        alias: "deduplication-enabled",
        value_name: "BOOL",
        help: "Store a message only once if a Pulsar producer resends it",
        paths: ("deduplication", Some("deduplicationEnabled")),
        parse: switch,
        show: show_switch,
        risk: |old, new| {
            if_turned_off(old, new, "a message that a Pulsar producer resends may be stored twice")
        },
    },
    Policy {
        flag: "topic-creation",
        alias: "auto-topic-creation",
        value_name: "BOOL|PARTITIONS",
        help: "Whether the first use of a name creates the topic: true, false, or like '4 partitions'",
        paths: ("autoTopicCreation", None),
        parse: topic_creation,
        show: |value| match value["defaultNumPartitions"].as_u64() {
            Some(count) => format!("{count} partitions"),
            None => show_switch(&value["allowAutoTopicCreation"]),
        },
        risk: |_, _| None,
    },
    Policy {
        flag: "subscription-creation",
        alias: "auto-subscription-creation",
        value_name: "BOOL",
        help: "Whether subscribing creates a subscription that does not exist",
        paths: ("autoSubscriptionCreation", Some("autoSubscriptionCreation")),
        parse: |text| Ok(json!({ "allowAutoSubscriptionCreation": parse_switch(text)? })),
        show: |value| show_switch(&value["allowAutoSubscriptionCreation"]),
        risk: |_, _| None,
    },
    Policy {
        flag: "encryption-required",
        alias: "require-encryption",
        value_name: "BOOL",
        help: "Close and refuse producers that do not encrypt their messages",
        paths: ("encryptionRequired", None),
        parse: switch,
        show: show_switch,
        risk: |old, new| {
            if_turned_off(old, new, "producers may send messages that are not encrypted")
        },
    },
    Policy {
        flag: "schema-strategy",
        alias: "schema-compatibility-strategy",
        value_name: "STRATEGY",
        help: "How a new schema must fit the earlier ones: backward, forward or full, each also with -transitive, or always-compatible or always-incompatible",
        paths: ("schemaCompatibilityStrategy", Some("schemaCompatibilityStrategy")),
        parse: strategy,
        show: |value| value.as_str().unwrap_or_default().to_lowercase().replace('_', "-"),
        risk: |old, new| {
            (old != new && new == "ALWAYS_COMPATIBLE")
                .then(|| "new schemas are no longer checked".into())
        },
    },
    Policy {
        flag: "schema-required",
        alias: "schema-validation-enforced",
        value_name: "BOOL",
        help: "Refuse producers that have no schema, on a topic that has one",
        paths: ("schemaValidationEnforced", Some("schemaValidationEnforced")),
        parse: switch,
        show: show_switch,
        risk: |old, new| {
            if_turned_off(old, new, "producers without a schema may send to a topic that has one")
        },
    },
    Policy {
        flag: "schema-updates",
        alias: "allow-auto-update-schema",
        value_name: "BOOL",
        help: "Whether clients may add schemas",
        paths: ("isAllowAutoUpdateSchema", None),
        parse: switch,
        show: show_switch,
        risk: |_, _| None,
    },
    Policy {
        flag: "replicate-positions",
        alias: "replicate-subscriptions",
        value_name: "BOOL",
        help: "Whether geo-replication also carries the positions of subscriptions and Kafka groups",
        paths: ("replicatePositions", Some("replicatePositions")),
        parse: switch,
        show: show_switch,
        risk: |old, new| {
            if_turned_off(old, new, "consumers no longer find their positions on other clusters")
        },
    },
    Policy {
        flag: "subscription-expiry",
        alias: "subscription-expiration-time",
        value_name: "DURATION",
        help: "Delete a subscription that has been unused for this long, or off",
        paths: ("subscriptionExpirationTime", Some("subscriptionExpirationTime")),
        parse: |text| Ok(in_units(parse_or_off(text, parse_millis)?, 60_000)),
        show: |minutes| show_expiry(subscription_expiry_ms(minutes)),
        risk: |old, new| {
            let expiry_ms = if_sooner(subscription_expiry_ms(old), subscription_expiry_ms(new))?;
            Some(format!(
                "a subscription that is unused for {} is deleted, with its backlog",
                format_millis(expiry_ms)
            ))
        },
    },
    Policy {
        flag: "topic-expiry",
        alias: "inactive-topic-expiry",
        value_name: "DURATION",
        help: "Delete a topic that has been unused for this long and has no subscriptions, or off. With '7d despite subscriptions', also a topic whose subscriptions have no backlog",
        paths: ("inactiveTopicPolicies", Some("inactiveTopicPolicies")),
        parse: topic_expiry,
        show: |value| {
            let expiry_ms = topic_expiry_ms(value);
            let is_wide = expiry_ms.is_some() && value["inactiveTopicDeleteMode"] == WHEN_CAUGHT_UP;
            show_expiry(expiry_ms) + if is_wide { DESPITE_SUBSCRIPTIONS } else { "" }
        },
        risk: |old, new| {
            let is_wide = |value: &Value| value["inactiveTopicDeleteMode"] == WHEN_CAUGHT_UP;
            let old_ms = topic_expiry_ms(old).filter(|_| is_wide(old) || !is_wide(new));
            let expiry_ms = if_sooner(old_ms, topic_expiry_ms(new))?;
            Some(format!(
                "a topic that is unused for {} may be deleted, with its messages",
                format_millis(expiry_ms)
            ))
        },
    },
];

fn switch(text: &str) -> Result<Value, String> {
    parse_switch(text).map(Value::from)
}

fn show_switch(value: &Value) -> String {
    (*value == true).to_string()
}

fn if_turned_off(old: &Value, new: &Value, risk: &str) -> Option<String> {
    (*old == true && *new != true).then(|| risk.into())
}

fn strategy(text: &str) -> Result<Value, String> {
    let found = Strategy::from_name(&text.trim().to_uppercase().replace('-', "_"));
    found.map(|strategy| strategy.name().into()).ok_or_else(|| {
        let names = Strategy::ALL.map(|one| one.name().to_lowercase().replace('_', "-"));
        format!("choose one of {}", names.join(", "))
    })
}

fn topic_creation(text: &str) -> Result<Value, String> {
    let lower = text.trim().to_lowercase();
    let count = lower.trim_end_matches('s').strip_suffix("partition");
    if let (None, Ok(allowed)) = (count, parse_switch(text)) {
        return Ok(json!({ "allowAutoTopicCreation": allowed, "topicType": "non-partitioned" }));
    }
    let count = count.and_then(|count| count.trim().parse().ok());
    let count: u32 =
        count.filter(|count| (1..=MAX_PARTITIONS).contains(count)).ok_or_else(|| {
            format!("write true, false, or 1 to {MAX_PARTITIONS} partitions, as in '4 partitions'")
        })?;
    Ok(
        json!({ "allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": count }),
    )
}

/// A duration as a number of units, which is whole if it can be.
fn in_units(span_ms: u64, unit_ms: u64) -> Value {
    match span_ms % unit_ms {
        0 => json!(span_ms / unit_ms),
        _ => json!(span_ms as f64 / unit_ms as f64),
    }
}

/// Reverses [`in_units`], and returns `None` for a policy that is unset or off.
fn to_millis(units: &Value, unit_ms: f64) -> Option<u64> {
    units.as_f64().filter(|units| *units > 0.0).map(|units| (units * unit_ms).round() as u64)
}

fn topic_expiry(text: &str) -> Result<Value, String> {
    let wide =
        text.to_ascii_lowercase().trim_end().strip_suffix(DESPITE_SUBSCRIPTIONS).map(str::len);
    let span = text[..wide.unwrap_or(text.len())].trim_end_matches([',', ' ']);
    let unused_ms = parse_or_off(span, parse_millis)
        .map_err(|problem| format!("{problem}, or like '7d{DESPITE_SUBSCRIPTIONS}'"))?;
    Ok(json!({
        "inactiveTopicDeleteMode": if wide.is_some() { WHEN_CAUGHT_UP } else { WHEN_UNSUBSCRIBED },
        "maxInactiveDurationSeconds": in_units(unused_ms, 1000),
        "deleteWhileInactive": unused_ms > 0,
    }))
}

fn subscription_expiry_ms(minutes: &Value) -> Option<u64> {
    to_millis(minutes, 60_000.0)
}

fn topic_expiry_ms(policy: &Value) -> Option<u64> {
    to_millis(&policy["maxInactiveDurationSeconds"], 1000.0)
        .filter(|_| policy["deleteWhileInactive"] == true)
}

fn show_expiry(expiry_ms: Option<u64>) -> String {
    expiry_ms.map_or("off".into(), format_millis)
}

fn if_sooner(old_ms: Option<u64>, new_ms: Option<u64>) -> Option<u64> {
    new_ms.filter(|new_ms| old_ms.is_none_or(|old_ms| *new_ms < old_ms))
}

impl Policy {
    /// The policy's path under the namespace or topic at `base`.
    fn path(&self, base: &str) -> Option<String> {
        let suffix = if base.starts_with("namespaces/") { self.paths.0 } else { self.paths.1? };
        Some(format!("{base}/{suffix}"))
    }

    fn in_force(&self, api: &Api, base: &str) -> Result<Option<Value>, Failure> {
        self.path(base).map(|path| api.get(&format!("{path}?applied=true"))).transpose()
    }

    /// What the topic at `base` would inherit. A namespace inherits a default, which is given as null.
    fn inherited(&self, api: &Api, base: &str) -> Result<Value, Failure> {
        let namespace = match base.split('/').collect::<Vec<_>>()[..] {
            [_, tenant, namespace, _] => format!("namespaces/{tenant}/{namespace}"),
            _ => return Ok(Value::Null),
        };
        Ok(self.in_force(api, &namespace)?.unwrap_or_default())
    }
}

/// The flags of a namespace, or those of a topic. Null unsets a policy.
pub struct PolicyFlags<const ON_NAMESPACE: bool>(Vec<(&'static Policy, Value)>);

pub type NamespacePolicies = PolicyFlags<true>;
pub type TopicPolicies = PolicyFlags<false>;

impl<const ON_NAMESPACE: bool> PolicyFlags<ON_NAMESPACE> {
    fn known() -> impl Iterator<Item = &'static Policy> {
        POLICIES.iter().filter(|policy| ON_NAMESPACE || policy.paths.1.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn effects(&self, api: &Api, base: &str) -> Result<Effects, Failure> {
        let mut effects = Vec::new();
        for (policy, body) in &self.0 {
            let new = if body.is_null() { policy.inherited(api, base)? } else { body.clone() };
            effects.extend((policy.risk)(&policy.in_force(api, base)?.unwrap_or_default(), &new));
        }
        Ok(effects)
    }

    pub(super) fn apply(&self, api: &Api, base: &str) -> Result<(), Failure> {
        for (policy, body) in &self.0 {
            if let Some(path) = policy.path(base) {
                api.call(if body.is_null() { Method::DELETE } else { Method::POST }, &path, body)?;
            }
        }
        Ok(())
    }
}

impl<const ON_NAMESPACE: bool> Args for PolicyFlags<ON_NAMESPACE> {
    fn augment_args(command: Command) -> Command {
        command.args(Self::known().map(|policy| {
            let parse = |text: &str| match text.trim().eq_ignore_ascii_case("inherit") {
                true => Ok(Value::Null),
                false => (policy.parse)(text),
            };
            let flag = Arg::new(policy.flag)
                .long(policy.flag)
                .alias(policy.alias)
                .value_name(policy.value_name)
                .value_parser(parse)
                .help(policy.help)
                .help_heading("Other policies (`inherit` unsets one)");
            match policy.value_name {
                "BOOL" => flag.num_args(0..=1).default_missing_value("true"),
                _ => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const ON_NAMESPACE: bool> FromArgMatches for PolicyFlags<ON_NAMESPACE> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |policy: &'static Policy| {
            Some((policy, matches.get_one::<Value>(policy.flag)?.clone()))
        };
        Ok(Self(Self::known().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// The policies in force on the namespace or topic at `base`, whichever level has set them.
pub(super) fn list(api: &Api, base: &str) -> Result<Report, Failure> {
    let names = ["retention", "message-ttl", "compaction-threshold"];
    let mut rows = Vec::from_iter(names.into_iter().zip(lifetime::describe(api, base)?));
    for policy in &POLICIES {
        rows.extend(policy.in_force(api, base)?.map(|value| (policy.flag, (policy.show)(&value))));
    }
    let text = table_of(
        ["POLICY", "IN FORCE"],
        rows.iter().map(|(name, value)| [name.to_string(), value.clone()]),
    );
    Ok(Report { text, json: rows.into_iter().collect() })
}
