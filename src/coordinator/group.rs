//! A group of any type, and what the coordinator and listings ask of all types alike.

use super::permissions::MemberGrant;
use super::stored::StoredMember;
use super::{ClassicGroup, GroupError, Member, MemberIdentity, ModernGroup, RequestId, Response};

/// The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupType {
    #[default]
    Classic = 0,
    Consumer = 1,
    Share = 2,
}

impl GroupType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
            Self::Share => "share",
        }
    }
}

pub enum Group {
    Classic(ClassicGroup),
    Modern(ModernGroup),
}

/// What a listing shows of a group.
#[derive(Clone)]
pub struct GroupSummary {
    pub kind: GroupType,
    pub state: &'static str,
    pub protocol_type: String,
    /// The grant of one of the members, or `None` if the group has no member.
    pub grant: Option<MemberGrant>,
}

impl Group {
    pub fn empty(kind: GroupType) -> Self {
        match kind {
            GroupType::Classic => Self::Classic(ClassicGroup::default()),
            _ => Self::Modern(ModernGroup::new(kind, Default::default())),
        }
    }

    pub fn kind(&self) -> GroupType {
        match self {
            Self::Classic(_) => GroupType::Classic,
            Self::Modern(group) => group.kind(),
        }
    }

    pub fn summary(&self) -> GroupSummary {
        let (state, protocol_type) = match self {
            Self::Classic(group) => (group.state(), group.protocol_type()),
            Self::Modern(group) => (group.state(), group.kind().name()),
        };
        GroupSummary {
            kind: self.kind(),
            state,
            protocol_type: protocol_type.into(),
            grant: self.any_grant().cloned(),
        }
    }

    pub fn has_members(&self) -> bool {
        self.any_grant().is_some()
    }

    /// The members in the classic protocol's form. Their subscriptions and assignments can be large, so a worker thread
    /// parses them, and not the coordinator's core.
    pub fn copy_members(&self) -> Vec<Member> {
        match self {
            Self::Classic(group) => group.members().values().cloned().collect(),
            Self::Modern(group) => {
                group.members().values().map(|one| group.as_classic(one)).collect()
            }
        }
    }

    fn grants(&self) -> Box<dyn Iterator<Item = &MemberGrant> + '_> {
        match self {
            Self::Classic(group) => Box::new(group.members().values().map(|one| &one.grant)),
            Self::Modern(group) => Box::new(group.members().values().map(|one| &one.grant)),
        }
    }

    pub(super) fn any_grant(&self) -> Option<&MemberGrant> {
        self.grants().next()
    }

    pub(super) fn may_admit(&self, grant: &MemberGrant) -> bool {
        self.grants().all(|other| other.may_share_group_with(grant))
    }

    /// A member's grant, and the size of what it has said of itself.
    pub(super) fn member(&self, id: &str) -> Option<(&MemberGrant, usize)> {
        match self {
            Self::Classic(group) => {
                group.members().get(id).map(|one| (&one.grant, one.profile.size_bytes()))
            }
            Self::Modern(group) => {
                group.members().get(id).map(|one| (&one.grant, one.profile.size_bytes()))
            }
        }
    }

    pub(super) fn leave(&mut self, who: &MemberIdentity, now_ms: u64) -> Result<(), GroupError> {
        match self {
            Self::Classic(group) => group.leave(who, now_ms),
            Self::Modern(group) => group.leave(who),
        }
    }

    pub(super) fn is_dead(&self) -> bool {
        match self {
            Self::Classic(group) => group.is_dead(),
            Self::Modern(group) => group.members().is_empty(),
        }
    }

    pub(super) fn size_bytes(&self) -> usize {
        match self {
            Self::Classic(group) => group.size_bytes(),
            Self::Modern(group) => group.size_bytes(),
        }
    }

    pub(super) fn postpone_deadlines(&mut self, span_ms: u64) {
        match self {
            Self::Classic(group) => group.postpone_deadlines(span_ms),
            Self::Modern(group) => group.postpone_deadlines(span_ms),
        }
    }

    pub(super) fn expire(&mut self, max_session_ms: u64, now_ms: u64) {
        match self {
            Self::Classic(group) => group.expire(max_session_ms, now_ms),
            Self::Modern(group) => group.expire(max_session_ms, now_ms),
        }
    }

    /// Takes the records to store, and the responses to earlier requests. Call this after every change to the group.
    /// A modern group that has only classic members left becomes a classic group here.
    pub(super) fn take_outputs(&mut self, now_ms: u64) -> GroupOutputs {
        match self {
            Self::Classic(group) => {
                GroupOutputs { records: group.take_changes(), responses: group.take_responses() }
            }
            Self::Modern(group) => {
                let records = group.take_changes();
                if let Some(classic) = group.to_classic(now_ms) {
                    *self = Self::Classic(classic);
                }
                GroupOutputs { records, responses: Vec::new() }
            }
        }
    }
}

pub(super) struct GroupOutputs {
    /// By member id. `None` deletes the member's record.
    pub records: Vec<(String, Option<StoredMember>)>,
    pub responses: Vec<(RequestId, Response)>,
}
