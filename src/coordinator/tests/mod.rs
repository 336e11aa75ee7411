//! The coordinator's rules, under a clock that is advanced by hand.

mod assignor;
mod classic_group;
mod group_coordinator;
mod ownership;

use bytes::Bytes;

use super::*;
use crate::types::{PartitionId, TopicName};

struct SuperUser;

impl Permissions for SuperUser {
    fn role(&self) -> &str {
        "admin"
    }

    fn may_consume(&self, _: Option<&TopicName>) -> bool {
        true
    }

    fn authorize(&self, _: Option<&TopicName>) -> Result<(), GroupError> {
        Ok(())
    }

    fn authorize_group(&self, _: &str) -> Result<(), GroupError> {
        Ok(())
    }

    fn has_group_acl(&self, _: &str) -> bool {
        false
    }

    fn namespace_exists(&self) -> bool {
        true
    }
}

/// The partition counts of topics that are named after their ids.
#[derive(Default)]
struct Topics(Vec<u32>);

impl GroupCatalog for Topics {
    fn revision(&self) -> u64 {
        self.0.iter().map(|count| u64::from(*count)).sum()
    }

    fn topic(&self, name: &str) -> Option<TopicShape> {
        let id = name.parse().ok()?;
        Some(TopicShape {
            id: PartitionId(id),
            name: name.into(),
            partition_count: *self.0.get(id as usize)?,
        })
    }

    fn matching(&self, _: &str) -> Option<(Vec<TopicShape>, usize)> {
        Some(((0..self.0.len()).filter_map(|id| self.topic(&id.to_string())).collect(), 0))
    }

    fn is_granted(&self, _: &str, _: &str) -> bool {
        true
    }

    fn times(&self, _: GroupType) -> MemberTimes {
        MemberTimes { session_timeout_ms: 45_000, heartbeat_interval_ms: 5000 }
    }

    fn is_share_group(&self) -> bool {
        false
    }
}

fn profile(instance_id: Option<&str>) -> MemberProfile {
    MemberProfile {
        instance_id: instance_id.map(Into::into),
        protocol_type: "consumer".into(),
        protocols: vec![("range".into(), Bytes::new())],
        session_timeout_ms: 10_000,
        rebalance_timeout_ms: 30_000,
        ..MemberProfile::default()
    }
}

fn member(id: &str, generation: i32) -> MemberIdentity {
    MemberIdentity { member_id: id.into(), instance_id: None, generation }
}
