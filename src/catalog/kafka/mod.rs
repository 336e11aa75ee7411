//! What only Kafka's admin calls set: a group's settings, and a role's ACLs and quotas.

pub mod acls;
mod groups;
mod roles;
pub mod setup;

use acls::Resource;
pub use groups::{GROUP_SETTINGS, GroupRecord};
pub use roles::{Quota, RoleRecord};
use rpds::RedBlackTreeMapSync;
use serde::Serialize;
use serde_json::value::RawValue;

use super::Snapshot;
use super::store::{Writes, put};
use crate::coordinator::GroupId;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Refusal};

pub(super) const GROUPS: &str = "kafka-groups";
pub(super) const ROLES: &str = "kafka-roles";
/// The limit on the groups, and on the roles, that have a record in one namespace.
const MAX_RECORDS: usize = 10_000;

type Records<T> = RedBlackTreeMapSync<NamespaceName, RedBlackTreeMapSync<String, T>>;

#[derive(Clone, Default)]
pub struct KafkaRecords {
    groups: Records<GroupRecord>,
    roles: Records<RoleRecord>,
    /// For each name that the roles' ACLs reserve, how many ACLs have it as a name and how many as a prefix.
    reserved_groups: Records<[u32; 2]>,
    reserved_transactional_ids: Records<[u32; 2]>,
}

#[derive(Clone)]
pub enum KafkaChange {
    /// Sets some of a group's settings, and with `None` unsets them.
    ConfigureGroup(GroupId, Vec<(String, Option<String>)>),
    /// Records that a share group reads these topics.
    AddShareTopics(GroupId, Vec<String>),
    RemoveShareTopics(GroupId, Vec<String>),
    DeleteGroup(GroupId),
    SetQuotas(NamespaceName, String, Vec<(Quota, Option<u64>)>),
    CreateAcl(NamespaceName, acls::Acl),
    DeleteAcl(NamespaceName, acls::Acl),
    /// Deletes all of a role's ACLs that are not grants.
    DeleteAcls(NamespaceName, String),
}

fn apply_to<T: Clone>(
    records: &mut Records<T>,
    namespace: NamespaceName,
    name: &str,
    record: Option<T>,
) {
    let mut own = records.get(&namespace).cloned().unwrap_or_default();
    match record {
        Some(record) => own.insert_mut(name.into(), record),
        None => _ = own.remove_mut(name),
    }
    if own.is_empty() {
        _ = records.remove_mut(&namespace)
    } else {
        records.insert_mut(namespace, own)
    }
}

/// A record that has nothing in it is deleted.
fn plan_put<T: Default + PartialEq + Serialize>(
    records: &Records<T>,
    kind: &str,
    (namespace, name): (&NamespaceName, &str),
    record: T,
) -> Result<Writes, Refusal> {
    let (own, key) = (records.get(namespace), format!("{kind}/{namespace}/{name}"));
    Ok(match own.and_then(|own| own.get(name)) {
        old if record == T::default() => Vec::from_iter(old.map(|_| (key, None))),
        Some(old) if *old == record => Writes::new(),
        None if own.is_some_and(|own| own.size() >= MAX_RECORDS) => {
            let message = format!(
                "{namespace} has settings for {MAX_RECORDS} of Kafka's groups or roles; delete some"
            );
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        _ => vec![put(key, record)],
    })
}

impl KafkaRecords {
    pub fn group(&self, id: &GroupId) -> &GroupRecord {
        static NONE: GroupRecord = GroupRecord::NONE;
        self.groups.get(&id.namespace).and_then(|own| own.get(&id.name)).unwrap_or(&NONE)
    }

    pub fn groups(
        &self,
        namespace: &NamespaceName,
    ) -> impl Iterator<Item = (&String, &GroupRecord)> {
        self.groups.get(namespace).into_iter().flatten()
    }

    #[inline]
    pub fn role(&self, namespace: &NamespaceName, role: &str) -> Option<&RoleRecord> {
        self.roles.get(namespace)?.get(role)
    }

    pub fn roles(&self, namespace: &NamespaceName) -> impl Iterator<Item = (&String, &RoleRecord)> {
        self.roles.get(namespace).into_iter().flatten()
    }

    /// Whether some role's ACL reserves the name, or with `None` any name of this kind in the namespace.
    fn is_reserved(&self, namespace: &NamespaceName, kind: Resource, name: Option<&str>) -> bool {
        let reserved = match kind {
            Resource::Group => &self.reserved_groups,
            _ => &self.reserved_transactional_ids,
        };
        let Some(own) = reserved.get(namespace) else { return false };
        name.is_none_or(|name| {
            let mut prefixes = name.char_indices().map(|(end, _)| &name[..end]);
            own.contains_key(name)
                || prefixes.any(|prefix| own.get(prefix).is_some_and(|[_, count]| *count > 0))
        })
    }

    /// `key` is what follows the kind: a tenant, a namespace and a name.
    pub(super) fn apply(
        &mut self,
        kind: &str,
        key: &str,
        value: Option<&RawValue>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let [tenant, namespace, name] = key.splitn(3, '/').collect::<Vec<_>>()[..] else {
            return Err("it has no name".into());
        };
        let (namespace, json) = (NamespaceName::new(tenant, namespace)?, value.map(RawValue::get));
        if kind == GROUPS {
            apply_to(
                &mut self.groups,
                namespace,
                name,
                json.map(serde_json::from_str).transpose()?,
            );
        } else {
            let record = json.map(serde_json::from_str::<RoleRecord>).transpose()?;
            let record = record.map(|record| record.with_limiters(self.role(&namespace, name)));
            let old = self.role(&namespace, name).cloned();
            for (counted, step) in [(&old, -1), (&record, 1)] {
                for rule in counted.iter().flat_map(RoleRecord::reservations) {
                    let reserved = match rule.resource {
                        Resource::Group | Resource::Subscription => &mut self.reserved_groups,
                        _ => &mut self.reserved_transactional_ids,
                    };
                    let own = reserved.get(&namespace).and_then(|own| own.get(&rule.name));
                    let mut counts = own.copied().unwrap_or_default();
                    let count = &mut counts[usize::from(rule.is_prefix)];
                    *count = count.saturating_add_signed(step);
                    let counts = (counts != [0; 2]).then_some(counts);
                    apply_to(reserved, namespace.clone(), &rule.name, counts);
                }
            }
            apply_to(&mut self.roles, namespace, name, record);
        }
        Ok(())
    }

    pub(super) fn plan_delete_namespace(&self, namespace: &NamespaceName) -> Writes {
        let keys = self
            .groups(namespace)
            .map(|(name, _)| (GROUPS, name))
            .chain(self.roles(namespace).map(|(name, _)| (ROLES, name)));
        keys.map(|(kind, name)| (format!("{kind}/{namespace}/{name}"), None)).collect()
    }
}

impl Snapshot {
    fn edit_group(
        &self,
        id: &GroupId,
        edit: impl FnOnce(&mut GroupRecord) -> Result<(), Refusal>,
    ) -> Result<Writes, Refusal> {
        self.namespace(&id.namespace)?;
        check_label("group", &id.name)?;
        let mut record = self.kafka.group(id).clone();
        edit(&mut record)?;
        record.topics.retain(|local| {
            crate::types::TopicName::new(true, id.namespace.clone(), local)
                .is_ok_and(|name| self.topic(&name).is_ok())
        });
        plan_put(&self.kafka.groups, GROUPS, (&id.namespace, &id.name), record)
    }

    fn edit_role(
        &self,
        namespace: &NamespaceName,
        role: &str,
        edit: impl FnOnce(&mut RoleRecord) -> Result<(), Refusal>,
    ) -> Result<Writes, Refusal> {
        self.namespace(namespace)?;
        check_label("role", role)?;
        super::check_no_wildcard(role)?;
        let mut record = self.kafka.role(namespace, role).cloned().unwrap_or_default();
        edit(&mut record)?;
        plan_put(&self.kafka.roles, ROLES, (namespace, role), record)
    }
}

impl KafkaChange {
    pub(super) fn plan(self, now: &Snapshot) -> Result<Writes, Refusal> {
        match self {
            Self::ConfigureGroup(id, edits) => {
                now.edit_group(&id, |record| record.configure(edits))
            }
            Self::AddShareTopics(id, topics) => now.edit_group(&id, |record| {
                record.is_share = true;
                record.topics.extend(topics);
                Ok(())
            }),
            Self::RemoveShareTopics(id, topics) => now.edit_group(&id, |record| {
                topics.iter().for_each(|topic| _ = record.topics.remove(topic));
                Ok(())
            }),
            Self::DeleteGroup(id) => now.edit_group(&id, |record| {
                *record = GroupRecord::NONE;
                Ok(())
            }),
            Self::SetQuotas(namespace, role, quotas) => {
                now.edit_role(&namespace, &role, |record| {
                    quotas.into_iter().for_each(|(quota, rate)| record.set_quota(quota, rate));
                    Ok(())
                })
            }
            Self::CreateAcl(namespace, acl) => acl.plan_create(&namespace, now),
            Self::DeleteAcl(namespace, acl) => acl.plan_delete(&namespace, now),
            Self::DeleteAcls(namespace, role) => {
                now.plan_deleting_acls(&namespace, &role, |_| true, Writes::new())
            }
        }
    }
}
