//! `geminga migrate pulsar-setup`. Each of Pulsar's objects is added to an empty catalog under the usual rules, and the catalog
//! is then exported.

use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};

use super::pulsar_admin::{PulsarAdmin, Source, is_applications, larger_limit};
use crate::admin::PulsarSettings;
use crate::catalog::blueprint::{Blueprint, Object, SubscriptionSetup, Subscriptions};
use crate::catalog::kafka::KafkaChange;
use crate::catalog::kafka::acls::Acl;
use crate::catalog::{Change, Grant, Labels, Namespace, SchemaUse, Scope, Snapshot, Tenant};
use crate::cli::Failure;
use crate::cli::admin::http::{segment, topic_path};
use crate::cli::output::{note, print, waiting};
use crate::quota::Limit;
use crate::schema::Schema;
use crate::types::{NamespaceName, TopicName};

/// Print a Pulsar cluster's tenants, namespaces, topics, policies, grants, schemas and subscriptions as a file for `geminga apply`
///
/// Whatever cannot be carried over is listed with the reason, on standard error and in the file's comments.
#[derive(Args)]
pub struct Arguments {
    /// Only these tenants [default: all but Pulsar's own]
    #[arg(long = "tenant", value_name = "TENANT", value_delimiter = ',')]
    tenants: Vec<String>,
    /// Print Pulsar's policies as they are, for when the messages are copied and the consumers have moved. Without this, the file turns deduplication on, and leaves out expiry and backlog quotas
    #[arg(long)]
    after_move: bool,
    #[command(flatten)]
    source: Source,
}

/// The fields of a namespace that say where Pulsar keeps it, which is not carried over.
const OF_THE_OLD_CLUSTER: [&str; 5] =
    ["replication_clusters", "allowed_clusters", "bundles", "deleted", "migrated"];

struct Conversion {
    pulsar: PulsarAdmin,
    cluster: String,
    is_after_move: bool,
    catalog: Snapshot,
    subscriptions: Subscriptions,
    left_out: Vec<String>,
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn labels(object: &Value) -> Labels {
    members(object)
        .filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into())))
        .collect()
}

impl Conversion {
    /// Returns whether the change could be made.
    fn make(&mut self, of: &dyn std::fmt::Display, change: Change) -> bool {
        let after = self.catalog.after(change).map(|after| self.catalog = after);
        after.inspect_err(|refusal| self.left_out.push(format!("{of}: {refusal}"))).is_ok()
    }

    fn set(&mut self, of: &dyn std::fmt::Display, scope: Scope, settings: PulsarSettings) {
        let PulsarSettings { mut policies, mut limits, left_out } = settings;
        if !self.is_after_move {
            // Until their consumers move, the subscriptions here are unused and their backlogs grow.
            (policies.subscription_expiry_ms, policies.topic_expiry) = (None, None);
            limits.retain(|(limit, _)| !matches!(limit, Limit::BacklogQuota | Limit::BacklogAge));
            // Pulsar sends some messages again after a reconnect.
            policies.deduplication = matches!(scope, Scope::Namespace(_)).then_some(true);
        }
        self.left_out.extend(left_out.iter().map(|why| format!("{of}: {why}")));
        self.make(of, Change::SetPolicies(scope.clone(), Arc::new(move |own| *own = policies)));
        for limit in limits {
            self.make(of, Change::SetLimits(scope.clone().into(), vec![limit]));
        }
    }

    fn grant(&mut self, of: &dyn std::fmt::Display, scope: &Scope, grants: &Value) {
        for (role, actions) in members(grants) {
            let has = |action| texts(actions).any(|own| own == action);
            let grant = Grant { produce: has("produce"), consume: has("consume") };
            self.make(of, Change::SetGrant(scope.clone(), role.clone(), grant));
        }
    }

    fn tenant(&mut self, name: &str) -> Result<(), Failure> {
        let info = self.pulsar.get(&format!("tenants/{}", segment(name)))?;
        let admin_roles = Vec::from_iter(
            texts(&info["adminRoles"]).filter(|role| !role.is_empty()).map(String::from),
        );
        if self.catalog.tenant(name).is_err()
            && !self.make(&name, Change::CreateTenant(name.into(), Tenant::default()))
        {
            return Ok(());
        }
        self.make(
            &name,
            Change::UpdateTenant(
                name.into(),
                Arc::new(move |own| own.admin_roles.clone_from(&admin_roles)),
            ),
        );
        for namespace in self.pulsar.names(&format!("namespaces/{}", segment(name)))? {
            match namespace.parse() {
                Ok(namespace) => self.namespace(&namespace)?,
                Err(refusal) => self.left_out.push(format!("{namespace}: {refusal}")),
            }
        }
        Ok(())
    }

    fn namespace(&mut self, name: &NamespaceName) -> Result<(), Failure> {
        let Value::Object(mut fields) = self.pulsar.get(&format!("namespaces/{name}"))? else {
            return Ok(());
        };
        let [grants, properties] =
            ["auth_policies", "properties"].map(|field| fields.remove(field).unwrap_or_default());
        fields.retain(|field, _| !OF_THE_OLD_CLUSTER.contains(&field.as_str()));
        if self.catalog.namespace(name).is_err()
            && !self.make(name, Change::CreateNamespace(name.clone(), Box::<Namespace>::default()))
        {
            return Ok(());
        }
        let (scope, properties) = (Scope::Namespace(name.clone()), labels(&properties));
        self.make(
            name,
            Change::SetProperties(scope.clone(), Arc::new(move |own| own.clone_from(&properties))),
        );
        let mut topics = self.pulsar.topics_at(&format!("persistent/{name}/partitioned"))?;
        topics.extend(self.pulsar.partitions(name)?.iter().map(TopicName::whole));
        for topic in topics {
            self.topic(&topic, &grants["destination_auth"][topic.to_string()])?;
        }
        // These come after the topics, whose number a limit may no longer allow.
        self.set(name, scope.clone(), PulsarSettings::of_namespace(fields, &self.cluster));
        self.grant(name, &scope, &grants["namespace_auth"]);
        for (subscription, roles) in members(&grants["subscription_auth_roles"]) {
            for role in texts(roles) {
                self.make(
                    name,
                    Change::Kafka(
                        KafkaChange::CreateAcl(
                            name.clone(),
                            Acl::on_subscription(subscription, role),
                        )
                        .into(),
                    ),
                );
            }
        }
        Ok(())
    }

    fn topic(&mut self, name: &TopicName, grants: &Value) -> Result<(), Failure> {
        let path = topic_path(name);
        let read = |end: &str| {
            Ok::<_, Failure>(
                self.pulsar
                    .find(&format!("{path}/{end}"))?
                    .map_or(Value::Null, |answer| answer.json),
            )
        };
        let partitions = read("partitions")?["partitions"]
            .as_u64()
            .filter(|count| *count > 0)
            .map(|count| count as u32);
        let stats = read(if partitions.is_some() {
            "partitioned-stats?perPartition=false"
        } else {
            "stats"
        })?;
        let (properties, mut settings) = (labels(&read("properties")?), PulsarSettings::default());
        for policy in PulsarSettings::topic_paths() {
            let value = read(&policy)?;
            if !value.is_null() && value != json!({}) {
                settings.add_of_topic(&policy, &value);
            }
        }
        if !self.make(name, Change::CreateTopic(name.clone(), partitions, properties)) {
            return Ok(());
        }
        self.set(name, Scope::Topic(name.clone()), settings);
        self.grant(name, &Scope::Topic(name.clone()), grants);
        for (subscription, _) in
            members(&stats["subscriptions"]).filter(|(name, stats)| is_applications(name, stats))
        {
            self.subscriptions
                .insert((name.clone(), subscription.clone()), SubscriptionSetup::default());
        }
        let schemas = self.pulsar.find(&format!(
            "schemas/{}/{}/schemas",
            name.namespace(),
            segment(name.local())
        ))?;
        for version in schemas
            .iter()
            .filter_map(|answer| answer.json["getSchemaResponses"].as_array())
            .flatten()
        {
            let [kind, data] =
                ["type", "data"].map(|field| version[field].as_str().unwrap_or_default());
            match Schema::from_rest(kind, data, labels(&version["properties"])) {
                Ok(schema) => {
                    _ = self.make(
                        name,
                        Change::UseSchema {
                            topic: name.clone(),
                            schema,
                            by: SchemaUse::Setup,
                            time_ms: 0,
                        },
                    )
                }
                Err(refusal) => self
                    .left_out
                    .push(format!("{name}: schema version {}: {refusal}", version["version"])),
            }
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let (pulsar, spinner) = (arguments.source.connect()?, waiting("reading Pulsar's setup"));
    let tenants = match &arguments.tenants[..] {
        [] => pulsar.names("tenants")?.into_iter().filter(|name| name != "pulsar").collect(),
        given => given.to_vec(),
    };
    let (cluster, needed_bytes) = (pulsar.setting("clusterName")?, pulsar.needed_message_bytes()?);
    let catalog = Snapshot::default().after(Change::Initialize(1)).map_err(Failure::failed)?;
    let mut conversion = Conversion {
        pulsar,
        cluster,
        is_after_move: arguments.after_move,
        catalog,
        subscriptions: Subscriptions::new(),
        left_out: Vec::new(),
    };
    tenants.iter().try_for_each(|tenant| conversion.tenant(tenant))?;
    drop(spinner);
    let Conversion { catalog, subscriptions, left_out, .. } = conversion;
    let is_pulsars = |object: &Object| {
        object.level().is_none_or(|level| {
            level.tenant().is_some_and(|name| tenants.iter().any(|own| own == name))
        })
    };
    let blueprint = Blueprint::of(&catalog).with_subscriptions(subscriptions).keeping(is_pulsars);
    let left_out = Vec::from_iter(
        left_out
            .iter()
            .map(|line| format!("not carried over: {}", line.replace(char::is_control, "?"))),
    );
    left_out.iter().for_each(note);
    if !arguments.after_move {
        note(format_args!(
            "before the copy begins, start Geminga with {}",
            larger_limit(needed_bytes)
        ));
    }
    print(format_args!(
        "{}{}",
        String::from_iter(left_out.iter().map(|line| format!("# {line}\n"))),
        blueprint.to_string().trim_end()
    ))
}
