//! Kafka's consumer groups, as a state machine that a shard hosts. Nothing here does I/O, reads a
//! clock or knows a wire format.
//!
//! Only membership is kept here, and the shard stores a record of each member. Each committed offset is stored by the
//! shard of its partition.

mod assignor;
mod classic_group;
mod consumer_protocol;
mod group;
mod group_coordinator;
mod member;
mod member_memory;
mod messages;
mod modern_group;
mod outputs;
mod permissions;
mod recent_groups;
mod stored;
mod subscription;
mod term;
#[cfg(test)]
mod tests;

pub use assignor::Assignor;
pub use classic_group::ClassicGroup;
pub use group::{Group, GroupSummary, GroupType};
pub use group_coordinator::GroupCoordinator;
pub use member::{Member, MemberProfile};
pub use member_memory::MemberMemory;
pub use messages::{
    GroupError, GroupId, Heartbeat, JoinRequest, Joined, MemberIdentity, Request, RequestId,
    RequestKind, Response, SyncRequest,
};
pub use modern_group::{ModernGroup, ModernMember};
pub use outputs::{Output, Write};
pub use permissions::Permissions;
pub use subscription::{Assignment, GroupCatalog, MemberTimes, TopicId, TopicShape, by_topic};
