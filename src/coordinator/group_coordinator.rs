//! The group coordinator of one shard. It checks each request's permissions and memory, hands the
//! request to its group, and expires silent members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::classic_group::{IdSource, MAX_MEMBERS, SESSION_TIMEOUT_MS};
use super::group::GroupOutputs;
use super::member_memory::{Rejection, Reservation};
use super::outputs::Outputs;
use super::permissions::MemberGrant;
use super::recent_groups::RecentGroups;
use super::subscription::Sender;
use super::term::Term;
use super::{
    Group, GroupCatalog, GroupError, GroupId, GroupSummary, GroupType, Heartbeat, JoinRequest,
    MemberIdentity, MemberMemory, ModernGroup, Output, Permissions, Request, RequestId,
    RequestKind, Response, SyncRequest, Write, stored,
};
use crate::types::NamespaceName;
use crate::types::name::check_label;

/// No coordinator has issued a longer id.
const MAX_MEMBER_ID_BYTES: usize = 1024;
const TICK_MS: u64 = 250;
/// A tick this late shows that the host was paused, as under SIGSTOP or in a paused VM.
const PAUSE_MS: u64 = 500;

/// The groups that are placed on one shard.
///
/// Call [`Self::handle_request`] for each request, and [`Self::handle_timeout`] at
/// [`Self::deadline_ms`]. After any `handle_*` call, call [`Self::poll_write`] once, and [`Self::poll_output`] until it returns
/// `None`. Report each committed write with [`Self::handle_stored`]. Each request gets exactly one output, which for a join or a sync may come much later.
pub struct GroupCoordinator {
    tenants: BTreeMap<String, TenantGroups>,
    recent: RecentGroups,
    term: Term,
    memory: Arc<MemberMemory>,
    /// While there are groups, when the next tick is due.
    tick_at_ms: Option<u64>,
    outputs: Outputs,
}

struct TenantGroups {
    groups: BTreeMap<GroupId, Group>,
    /// The groups' memory use as of the last tick, plus what requests have added since.
    memory: Reservation,
}

/// One attempt at a request.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    id: RequestId,
    group: &'a GroupId,
    sender: Sender<'a>,
    eviction_timeout_ms: Option<u64>,
}

impl GroupCoordinator {
    /// Begins a term with the members that the shard has stored. `seed` must differ from the seeds of the shard's earlier
    /// terms.
    pub fn new<'a>(
        memory: Arc<MemberMemory>,
        shard_count: u32,
        records: impl Iterator<Item = (&'a String, &'a Bytes)>,
        seed: u64,
        now_ms: u64,
    ) -> Self {
        let (groups, useless_keys) = stored::decode(records, now_ms);
        let mut coordinator = Self {
            tenants: BTreeMap::new(),
            recent: RecentGroups::new(shard_count),
            term: Term::new(seed, now_ms),
            memory,
            tick_at_ms: None,
            outputs: Outputs::new(seed, useless_keys),
        };
        for (id, group) in groups {
            coordinator.recent.note(&id, Some(group.kind()), now_ms);
            coordinator.tenant(&id, now_ms).groups.insert(id, group);
        }
        coordinator
    }

    /// `eviction_timeout_ms` is the session timeout of the request's last [`Output::Evict`], if it
    /// had one.
    pub fn handle_request(
        &mut self,
        id: RequestId,
        Request { group, kind }: &Request,
        (permissions, catalog): (&dyn Permissions, &dyn GroupCatalog),
        eviction_timeout_ms: Option<u64>,
        now_ms: u64,
    ) {
        self.excuse_pause(now_ms);
        let sender = Sender { namespace: &group.namespace, permissions, catalog, now_ms };
        let response = match self.dispatch(Attempt { id, group, sender, eviction_timeout_ms }, kind)
        {
            Ok(response) => response,
            Err(Rejection::Failed(error)) => Some(Response::Failed(error)),
            Err(Rejection::NeedsEviction(timeout_ms)) => {
                return self.outputs.ready.push_back((id, Output::Evict(timeout_ms)));
            }
        };
        if let Some(found) = group_mut(&mut self.tenants, group) {
            self.outputs.add(group, found.take_outputs(now_ms));
        }
        let responses = Vec::from_iter(response.map(|response| (id, response)));
        self.outputs.add(group, GroupOutputs { records: Vec::new(), responses });
    }

    pub fn poll_write(&mut self) -> Option<Write> {
        self.outputs.poll_write()
    }

    pub fn handle_stored(&mut self, ticket: u64) {
        self.outputs.handle_stored(ticket);
    }

    /// Records that the group has committed an offset, so that it is listed for a while even if its
    /// offsets are deleted.
    pub fn handle_committed(&mut self, group: &GroupId, now_ms: u64) {
        self.recent.note(group, None, now_ms);
    }

    pub fn handle_deleted(&mut self, group: &GroupId) {
        self.recent.forget(group);
    }

    /// Removes the tenant's members that have been silent for `session_timeout_ms`.
    pub fn handle_eviction(&mut self, tenant: &str, session_timeout_ms: u64, now_ms: u64) {
        self.excuse_pause(now_ms);
        if let Some(tenant) = self.tenants.get_mut(tenant) {
            tenant.expire(session_timeout_ms, now_ms, &mut self.outputs);
        }
    }

    /// Expires members and rebalances. Before the deadline, this does nothing.
    pub fn handle_timeout(&mut self, now_ms: u64) {
        if self.tick_at_ms.is_none_or(|at_ms| now_ms < at_ms) {
            return;
        }
        self.excuse_pause(now_ms);
        self.tenants.retain(|_, tenant| {
            tenant.expire(*SESSION_TIMEOUT_MS.end(), now_ms, &mut self.outputs);
            !tenant.groups.is_empty()
        });
        self.tick_at_ms = (!self.tenants.is_empty()).then_some(now_ms + TICK_MS);
    }

    pub fn poll_output(&mut self) -> Option<(RequestId, Output)> {
        self.outputs.ready.pop_front()
    }

    /// `None` while the coordinator has no group.
    pub fn deadline_ms(&self) -> Option<u64> {
        self.tick_at_ms
    }

    pub fn group(&self, id: &GroupId) -> Option<&Group> {
        self.tenants.get(id.namespace.tenant())?.groups.get(id)
    }

    /// The groups of one tenant, or of all tenants.
    pub fn groups(&self, tenant: Option<&str>) -> impl Iterator<Item = (&GroupId, &Group)> {
        let chosen =
            self.tenants.iter().filter(move |(name, _)| tenant.is_none_or(|one| one == *name));
        chosen.flat_map(|(_, own)| &own.groups)
    }

    /// `None` unless the group has members, or has recently had a member or a commit.
    pub fn summary(&self, id: &GroupId, now_ms: u64) -> Option<GroupSummary> {
        let live = self.group(id).filter(|group| group.has_members()).map(Group::summary);
        live.or_else(|| Some(Group::empty(self.recent.kind_of(id, now_ms)?).summary()))
    }

    /// The names and summaries of the namespace's groups.
    pub fn list(&self, namespace: &NamespaceName, now_ms: u64) -> Vec<(String, GroupSummary)> {
        let live =
            self.tenants.get(namespace.tenant()).into_iter().flat_map(|one| one.groups.keys());
        let live = live.filter(|id| id.namespace == *namespace);
        let all = BTreeSet::from_iter(live.chain(self.recent.of(namespace)));
        all.into_iter()
            .filter_map(|id| Some((id.name.clone(), self.summary(id, now_ms)?)))
            .collect()
    }

    /// Extends all deadlines by the length of a pause, since heartbeats sent during the pause are
    /// still in their sockets.
    fn excuse_pause(&mut self, now_ms: u64) {
        let pause_ms = self.tick_at_ms.map_or(0, |at_ms| now_ms.saturating_sub(at_ms));
        if pause_ms > PAUSE_MS {
            self.tick_at_ms = Some(now_ms);
            self.term.extend(pause_ms);
            let groups = self.tenants.values_mut().flat_map(|tenant| tenant.groups.values_mut());
            groups.for_each(|group| group.postpone_deadlines(pause_ms));
        }
    }

    /// Returns `None` if the group gives the response, now or later.
    fn dispatch(
        &mut self,
        attempt: Attempt<'_>,
        kind: &RequestKind,
    ) -> Result<Option<Response>, Rejection> {
        let Attempt { group: id, sender, .. } = attempt;
        id.check_name()?;
        sender.permissions.authorize_group(&id.name)?;
        let accepted = |()| Some(Response::Accepted);
        Ok(match kind {
            RequestKind::Join(join) => self.join(attempt, join)?,
            RequestKind::Sync(sync) => self.sync(attempt, sync)?,
            RequestKind::ModernHeartbeat(beat) => Some(self.modern_heartbeat(attempt, beat)?),
            RequestKind::Heartbeat(who) => {
                accepted(self.as_member(attempt, &who.member_id, |group, source| match group {
                    Group::Classic(group) => group.heartbeat(who, source, sender.now_ms),
                    Group::Modern(group) => group.heartbeat_classic(who, sender),
                })?)
            }
            RequestKind::ValidateCommit(_) if sender.catalog.is_share_group() => {
                Some(Response::Failed(GroupError::GroupIdNotFound))
            }
            RequestKind::ValidateCommit(who) => {
                accepted(self.as_member(attempt, &who.member_id, |group, source| match group {
                    Group::Classic(group) => group.validate_commit(who, source, sender.now_ms),
                    Group::Modern(group) => group.validate_commit(who),
                })?)
            }
            RequestKind::Leave(members) if members.len() > MAX_MEMBERS => {
                Some(Response::Failed(GroupError::InvalidRequest))
            }
            RequestKind::Leave(members) => {
                let leave = |who: &MemberIdentity| {
                    self.as_member(attempt, &who.member_id, |group, _| {
                        group.leave(who, sender.now_ms)
                    })
                };
                Some(Response::Left(members.iter().map(leave).collect()))
            }
        })
    }

    /// Acts on a group on behalf of a member. A group that does not exist is treated as empty.
    fn as_member<T>(
        &mut self,
        Attempt { group: id, sender: Sender { permissions, now_ms, .. }, .. }: Attempt<'_>,
        member_id: &str,
        act: impl FnOnce(&mut Group, IdSource) -> Result<T, GroupError>,
    ) -> Result<T, GroupError> {
        let mut empty = Group::empty(GroupType::Classic);
        let group = group_mut(&mut self.tenants, id).unwrap_or(&mut empty);
        let named = group.member(member_id).map(|(grant, _)| grant);
        if let Some(grant) = named.or_else(|| group.any_grant()) {
            if !grant.is_held_by(permissions) {
                // Only a sender that knows a member's id may learn that the group exists.
                if named.is_none() && !permissions.may_consume(None) {
                    return Err(GroupError::UnknownMemberId);
                }
                permissions.authorize(None)?;
            }
            self.recent.note(id, Some(group.kind()), now_ms);
        }
        act(group, self.term.source_of(member_id, now_ms))
    }

    /// Authorizes a join by a member that subscribes to these topics.
    fn admit<'a>(
        &self,
        Attempt { group: id, sender, .. }: Attempt<'_>,
        topics: impl Iterator<Item = &'a str>,
    ) -> Result<MemberGrant, GroupError> {
        let grant = MemberGrant::for_join(&id.namespace, topics, sender.permissions)?;
        if self.group(id).is_some_and(|group| !group.may_admit(&grant))
            && !sender.permissions.has_group_acl(&id.name)
        {
            return Err(GroupError::GroupAuthorizationFailed);
        }
        Ok(grant)
    }

    fn join(
        &mut self,
        attempt: Attempt<'_>,
        join: &JoinRequest,
    ) -> Result<Option<Response>, Rejection> {
        let Attempt { id: request, group: id, sender, .. } = attempt;
        let mut profile = join.profile.clone();
        profile.check_names()?;
        let grant = self.admit(attempt, profile.topics())?;
        if sender.catalog.is_share_group() {
            return Err(GroupError::InconsistentGroupProtocol.into());
        }
        let old = self.group(id).and_then(|group| group.member(&join.member_id));
        let added_bytes =
            profile.size_bytes().saturating_sub(old.map_or(0, |(_, size_bytes)| size_bytes));
        let mut member_id = join.member_id.clone();
        let mut source = self.term.source_of(&member_id, sender.now_ms);
        if member_id.is_empty() {
            let prefix = profile.instance_id.as_ref().unwrap_or(&profile.client_id);
            member_id = self.term.new_member_id(prefix);
            source =
                if join.supports_member_id_required { IdSource::Pending } else { IdSource::New };
        }
        profile.client_id = profile.client_id.replace(char::is_control, "?");
        let group = self.reserve(attempt, added_bytes)?;
        if group.is_dead() {
            *group = Group::empty(GroupType::Classic);
        }
        Ok(match group {
            Group::Classic(group) => group
                .join(request, &member_id, source, profile, grant, sender.now_ms)
                .map(|()| None)?,
            Group::Modern(_) if member_id.len() > MAX_MEMBER_ID_BYTES => {
                Some(Response::Failed(GroupError::UnknownMemberId))
            }
            Group::Modern(group) => {
                Some(group.join_classic(&member_id, source, profile, grant, sender)?)
            }
        })
    }

    fn sync(
        &mut self,
        attempt: Attempt<'_>,
        sync: &SyncRequest,
    ) -> Result<Option<Response>, Rejection> {
        let Attempt { id: request, sender, .. } = attempt;
        // Validation comes first, so that only a member can use up the tenant's memory.
        let response =
            self.as_member(attempt, &sync.member.member_id, |group, source| match group {
                Group::Classic(group) => {
                    group.validate_sync(sync, source, sender.now_ms).map(|()| None)
                }
                Group::Modern(group) => group.sync_classic(sync, sender).map(Some),
            })?;
        let size_bytes = sync.assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        if response.is_none()
            && let Group::Classic(group) = self.reserve(attempt, size_bytes)?
        {
            group.sync(request, sync, sender.now_ms)?;
        }
        Ok(response)
    }

    fn modern_heartbeat(
        &mut self,
        attempt: Attempt<'_>,
        beat: &Heartbeat,
    ) -> Result<Response, Rejection> {
        let Attempt { group: id, sender, .. } = attempt;
        beat.profile.check_names()?;
        check_label("member", &beat.member_id).map_err(|_| GroupError::InvalidRequest)?;
        let grant = if beat.epoch == 0 {
            if sender.permissions.has_group_acl(&id.name)
                && !beat.names.iter().flatten().all(|name| sender.may_consume(name))
            {
                return Err(GroupError::TopicAuthorizationFailed.into());
            }
            let pattern = beat.pattern.as_deref().filter(|_| !sender.permissions.may_consume(None));
            let (matched, _) =
                pattern.and_then(|pattern| sender.catalog.matching(pattern)).unwrap_or_default();
            let matched =
                matched.iter().map(|shape| &*shape.name).filter(|name| sender.may_consume(name));
            let grant = self
                .admit(attempt, beat.names.iter().flatten().map(String::as_str).chain(matched))?;
            self.convert(attempt, beat.kind)?;
            Some(grant)
        } else {
            self.as_member(attempt, &beat.member_id, |_, _| Ok(()))?;
            None
        };
        let added_bytes = match self.group(id) {
            Some(Group::Modern(group)) if group.kind() == beat.kind => group.added_bytes(beat),
            _ => return Err(GroupError::UnknownMemberId.into()),
        };
        let Group::Modern(group) = self.reserve(attempt, added_bytes)? else {
            unreachable!("it was just looked at")
        };
        let response = group.heartbeat(beat, grant, sender)?;
        self.recent.note(id, Some(beat.kind), sender.now_ms);
        Ok(response)
    }

    /// Gives the group the type that a joining member needs, if the group can change its type.
    fn convert(&mut self, attempt: Attempt<'_>, kind: GroupType) -> Result<(), Rejection> {
        if kind != GroupType::Share && attempt.sender.catalog.is_share_group() {
            return Err(GroupError::GroupIdNotFound.into());
        }
        let group = self.reserve(attempt, 0)?;
        match &*group {
            same if same.kind() == kind => {}
            other if !other.has_members() => *group = Group::empty(kind),
            Group::Classic(classic) if kind == GroupType::Consumer => {
                *group = Group::Modern(ModernGroup::from_classic(classic, attempt.sender)?)
            }
            _ => return Err(GroupError::GroupIdNotFound.into()),
        }
        Ok(())
    }

    fn tenant(&mut self, id: &GroupId, now_ms: u64) -> &mut TenantGroups {
        self.tick_at_ms.get_or_insert(now_ms + TICK_MS);
        self.tenants.entry(id.namespace.tenant().into()).or_insert_with_key(|name| TenantGroups {
            groups: BTreeMap::new(),
            memory: Reservation::new(&self.memory, name),
        })
    }

    /// Reserves memory for the request, and returns its group, which is created if necessary.
    fn reserve(
        &mut self,
        Attempt { group: id, eviction_timeout_ms, sender, .. }: Attempt<'_>,
        size_bytes: usize,
    ) -> Result<&mut Group, Rejection> {
        let tenant = self.tenant(id, sender.now_ms);
        tenant.memory.grow(size_bytes, eviction_timeout_ms, sender.now_ms)?;
        Ok(tenant.groups.entry(id.clone()).or_insert_with(|| Group::empty(GroupType::Classic)))
    }
}

impl TenantGroups {
    /// Expires members, forgets the groups that have none left, and corrects the reservation.
    fn expire(&mut self, max_session_ms: u64, now_ms: u64, outputs: &mut Outputs) {
        self.groups.retain(|id, group| {
            group.expire(max_session_ms, now_ms);
            outputs.add(id, group.take_outputs(now_ms));
            !group.is_dead()
        });
        self.memory.resize(self.groups.values().map(Group::size_bytes).sum());
    }
}

fn group_mut<'a>(
    tenants: &'a mut BTreeMap<String, TenantGroups>,
    id: &GroupId,
) -> Option<&'a mut Group> {
    tenants.get_mut(id.namespace.tenant())?.groups.get_mut(id)
}
