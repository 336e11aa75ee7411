//! Clusters, tenants and namespaces: their records, and the rules that tie them together.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Labels;
use super::permissions::{Grants, check_new_grants, check_no_wildcard};
use super::snapshot::Snapshot;
use super::store::{Writes, put};
use crate::quota::{Budget, Limits};
use crate::types::error::quoted;
use crate::types::name::{check_identifier, check_label};
use crate::types::policy::Policies;
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName, native_url};

const MAX_CLUSTERS: usize = 1000;
/// The maximum number of namespaces in one tenant.
const MAX_NAMESPACES: usize = 10_000;

/// Where another cluster, or this one, can be reached: by its native port, and by Pulsar's four
/// kinds of URL.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The token for geo-replication to this cluster. It is never shown, and is kept unless a new
    /// token is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_url_tls: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_service_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_service_url_tls: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tenant {
    pub admin_roles: Vec<String>,
    /// The clusters that the tenant may use. Empty means any.
    pub allowed_clusters: Vec<String>,
    /// The domains that a role must belong to in order to use the tenant. Empty means any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_domains: Vec<String>,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    #[serde(skip)]
    pub budget: Option<Arc<Budget>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Namespace {
    #[serde(flatten)]
    pub policies: Policies,
    /// The clusters that serve the namespace. Empty means whichever cluster has this catalog.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(default, skip_serializing_if = "Grants::is_empty")]
    pub grants: Grants,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub properties: Labels,
    #[serde(skip)]
    pub budget: Option<Arc<Budget>>,
}

impl Tenant {
    fn allows(&self, cluster: &String) -> bool {
        self.allowed_clusters.is_empty() || self.allowed_clusters.contains(cluster)
    }
}

fn check_domain(domain: &str) -> Result<(), Refusal> {
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    if domain.len() <= 253 && domain.split('.').all(is_label) {
        return Ok(());
    }
    let message =
        format!("{} is not a domain; write one like example.com, with no wildcard", quoted(domain));
    Err(Refusal::new(ErrorCode::InvalidName, message))
}

impl Snapshot {
    /// The names of the registered clusters and of this cluster.
    pub fn clusters(&self) -> std::collections::BTreeSet<&String> {
        self.clusters.keys().chain([&self.here]).collect()
    }

    pub fn cluster(&self, name: &str) -> Result<&Cluster, Refusal> {
        self.clusters.get(name).ok_or_else(|| {
            let shown = if check_identifier("cluster", name).is_ok() { name } else { "NAME" };
            Refusal::not_found(format!(
                "cluster {} does not exist; register it with `geminga clusters create {shown}`, or name this one, {}",
                quoted(name),
                self.here
            ))
        })
    }

    /// Checks that a cluster named in a setting is registered or is this cluster.
    fn check_cluster(&self, name: &String) -> Result<(), Refusal> {
        match self.cluster(name) {
            Err(missing) if *name != self.here => Err(Refusal::bad_setting(missing.message)),
            _ => Ok(()),
        }
    }

    pub fn clusters_of<'a>(&'a self, namespace: &'a Namespace) -> &'a [String] {
        if namespace.clusters.is_empty() {
            std::slice::from_ref(&self.here)
        } else {
            &namespace.clusters
        }
    }

    /// The clusters to which this cluster geo-replicates the namespace.
    fn others_of<'a>(&'a self, namespace: &'a Namespace) -> impl Iterator<Item = &'a String> {
        let all =
            if namespace.clusters.contains(&self.here) { &namespace.clusters[..] } else { &[] };
        all.iter().filter(|cluster| **cluster != self.here)
    }

    /// The clusters to which this cluster geo-replicates the topic.
    pub fn replicas<'a>(&'a self, topic: &'a TopicName) -> impl Iterator<Item = &'a String> {
        let namespace = self.namespaces.get(topic.namespace()).filter(|found| {
            found.clusters.len() > 1 && topic.is_persistent() && !self.is_router(topic)
        });
        namespace.into_iter().flat_map(|found| self.others_of(found))
    }

    /// Whether the namespace lists this cluster only by a former name, as after a start without
    /// `--cluster-name`. The geo-replication backlog must then be kept, and not treated as
    /// cancelled.
    pub fn is_misnamed_for(&self, name: &NamespaceName) -> bool {
        self.namespaces.get(name).is_some_and(|found| {
            !found.clusters.contains(&self.here)
                && found.clusters.iter().any(|cluster| !self.clusters.contains_key(cluster))
        })
    }

    pub fn replicates(&self) -> bool {
        self.clusters.values().any(|cluster| cluster.url.is_some())
    }

    /// Refuses the traffic of a namespace that other clusters serve.
    pub fn check_served(&self, name: &NamespaceName) -> Result<(), Refusal> {
        match self.namespaces.get(name).map(|found| self.clusters_of(found)) {
            Some(clusters) if !clusters.contains(&self.here) => Err(Refusal::not_allowed(format!(
                "namespace {name} is served by cluster {}, and this is {}; connect to that one, or change its --replication-clusters",
                clusters.join(", "),
                self.here
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn plan_cluster(&self, name: &str, cluster: &Cluster) -> Result<Writes, Refusal> {
        check_identifier("cluster", name)?;
        if self.cluster(name).is_err() && self.clusters.size() >= MAX_CLUSTERS {
            let message =
                format!("the broker knows its limit of {MAX_CLUSTERS} clusters; delete some");
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        let copied =
            self.namespaces.iter().find(|(_, one)| self.others_of(one).any(|other| other == name));
        if let Some((namespace, _)) = copied.filter(|_| cluster.url.is_none()) {
            return Err(Refusal::new(
                ErrorCode::InUse,
                format!("{namespace} is copied to cluster {name}, so that needs a url"),
            ));
        }
        if let Some(url) = cluster.url.as_ref().filter(|url| native_url::parse(url).is_none()) {
            return Err(Refusal::bad_setting(native_url::problem(url)));
        }
        let token = cluster
            .token
            .clone()
            .or_else(|| self.clusters.get(name)?.token.clone())
            .filter(|token| !token.is_empty());
        Ok(vec![put(format!("clusters/{name}"), Cluster { token, ..cluster.clone() })])
    }

    pub(super) fn plan_delete_cluster(&self, name: &String) -> Result<Writes, Refusal> {
        self.cluster(name)?;
        let tenants = self.tenants.iter().filter(|(_, one)| one.allowed_clusters.contains(name));
        let namespaces = self.namespaces.iter().filter(|(_, one)| one.clusters.contains(name));
        let mut users = tenants
            .map(|(tenant, _)| format!("tenant {tenant}"))
            .chain(namespaces.map(|(namespace, _)| format!("namespace {namespace}")));
        match users.next() {
            Some(user) => Err(Refusal::new(
                ErrorCode::InUse,
                format!("{user} lists cluster {name}; take it off first"),
            )),
            None => Ok(vec![(format!("clusters/{name}"), None)]),
        }
    }

    pub(super) fn plan_tenant(&self, name: &str, tenant: &Tenant) -> Result<Writes, Refusal> {
        check_identifier("tenant", name)?;
        tenant.admin_roles.iter().try_for_each(|role| check_label("role", role))?;
        let stored = self.tenants.get(name).map_or(&[][..], |found| &found.admin_roles);
        for role in &tenant.admin_roles {
            match check_no_wildcard(role) {
                Err(refusal) if !stored.contains(role) => return Err(refusal),
                _ => {}
            }
        }
        tenant.allowed_domains.iter().try_for_each(|domain| check_domain(domain))?;
        let before = self.tenants.get(name).map(|found| &found.allowed_clusters);
        if before != Some(&tenant.allowed_clusters) {
            tenant.allowed_clusters.iter().try_for_each(|cluster| self.check_cluster(cluster))?;
            for (namespace, found) in self.namespaces.iter().filter(|(one, _)| one.tenant() == name)
            {
                if let Some(cluster) =
                    self.clusters_of(found).iter().find(|one| !tenant.allows(one))
                {
                    let message = format!(
                        "{namespace} is on cluster {cluster}, so its tenant must allow that"
                    );
                    return Err(Refusal::new(ErrorCode::InUse, message));
                }
            }
        }
        Ok(vec![put(format!("tenants/{name}"), tenant)])
    }

    pub(super) fn plan_delete_tenant(&self, name: &str) -> Result<Writes, Refusal> {
        self.tenant(name)?;
        if let Some(namespace) = self.namespaces(name).next() {
            let message = format!(
                "tenant {name} still has namespaces, such as {namespace}; delete them first"
            );
            return Err(Refusal::new(ErrorCode::InUse, message));
        }
        Ok(vec![(format!("tenants/{name}"), None)])
    }

    /// Validates a namespace that is new or whose clusters have changed.
    pub fn check_namespace(
        &self,
        name: &NamespaceName,
        namespace: &Namespace,
    ) -> Result<(), Refusal> {
        let (tenant, clusters) = (self.tenant(name.tenant())?, self.clusters_of(namespace));
        super::topics::check_properties(name, &namespace.properties)?;
        check_new_grants(&namespace.grants, self.namespaces.get(name).map(|found| &found.grants))?;
        clusters.iter().try_for_each(|cluster| self.check_cluster(cluster))?;
        let refused = |message| Err(Refusal::bad_setting(message));
        if let Some(other) = self
            .others_of(namespace)
            .find(|other| self.clusters.get(*other).is_none_or(|found| found.url.is_none()))
        {
            return refused(format!(
                "copying to cluster {other} needs its address; give it with `geminga clusters update {other} --url geminga://HOST:PORT`"
            ));
        }
        if let Some(cluster) = clusters.iter().find(|cluster| !tenant.allows(cluster)) {
            return refused(format!(
                "tenant {0} is not allowed on cluster {cluster}; add it with `geminga tenants update {0} --allowed-clusters`",
                name.tenant()
            ));
        }
        if !self.namespaces.contains_key(name)
            && self.namespaces(name.tenant()).count() >= MAX_NAMESPACES
        {
            let message = format!(
                "tenant {} has its limit of {MAX_NAMESPACES} namespaces; delete some",
                name.tenant()
            );
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        Ok(())
    }

    pub(super) fn edit_namespace(
        &self,
        name: &NamespaceName,
        edit: impl FnOnce(&mut Namespace) -> Result<(), Refusal>,
    ) -> Result<Writes, Refusal> {
        let mut namespace = self.namespace(name)?.clone();
        edit(&mut namespace)?;
        Ok(vec![put(format!("namespaces/{name}"), namespace)])
    }

    pub(super) fn plan_delete_namespace(&self, name: &NamespaceName) -> Result<Writes, Refusal> {
        self.namespace(name)?;
        if let Some((topic, _)) = self.topics(name).next() {
            let kind = if self.is_router(topic) { "routers" } else { "topics" };
            let message =
                format!("namespace {name} still has {kind}, such as {topic}; delete them first");
            return Err(Refusal::new(ErrorCode::InUse, message));
        }
        let mut writes = vec![(format!("namespaces/{name}"), None)];
        writes.extend(
            self.queue_policies.get(name).map(|_| (format!("queue-policies/{name}"), None)),
        );
        writes.extend(self.schemas.plan_delete_namespace(name));
        writes.extend(self.kafka.plan_delete_namespace(name));
        Ok(writes)
    }
}
