//! How a worker thread reaches a group's coordinator, which runs on the core of the group's
//! shard.

use super::Call;
use crate::admin::{Admin, answer};
use crate::coordinator::{
    Group, GroupCoordinator, GroupError, GroupId, GroupType, Permissions, Request, Response,
};
use crate::protocol::kafka::Code;
use crate::types::ShardId;

/// Runs `work` on the shard's coordinator, and gives it the time.
pub(super) async fn on_coordinator<T: Send + 'static>(
    admin: &Admin,
    shard: ShardId,
    work: impl FnOnce(&mut GroupCoordinator, u64) -> T + Send + 'static,
) -> Result<T, Code> {
    let done = answer(|reply| {
        admin.cores.on_coordinator(shard, |found, now_ms| {
            reply(found.map(|coordinator| work(coordinator, now_ms)))
        })
    });
    done.await.ok().flatten().ok_or(Code::NotCoordinator)
}

impl Call<'_> {
    pub(super) fn with_permissions<T>(&self, check: impl FnOnce(&dyn Permissions) -> T) -> T {
        check(
            &self.caller.permissions(&self.admin.catalog.snapshot(), self.admin.cores.gatekeeper()),
        )
    }

    pub(super) fn group_id(&self, name: &str) -> GroupId {
        GroupId::new(&self.caller.namespace, name)
    }

    /// Runs `work` on the coordinator of one of the namespace's groups.
    pub(super) async fn on_coordinator_of<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&mut GroupCoordinator, &GroupId, u64) -> T + Send + 'static,
    ) -> Result<T, Code> {
        let id = self.group_id(name);
        let shard = self.admin.catalog.snapshot().group_shard(&id);
        on_coordinator(self.admin, shard, move |found, now_ms| work(found, &id, now_ms)).await
    }

    /// Calls `read` with the group. A group without members is passed as an empty group.
    pub(super) async fn read_group<T: Send + 'static>(
        &self,
        name: &str,
        read: impl FnOnce(&Group) -> T + Send + 'static,
    ) -> Result<T, Code> {
        self.on_coordinator_of(name, |coordinator, id, _| {
            read(coordinator.group(id).unwrap_or(&Group::empty(GroupType::Classic)))
        })
        .await
    }

    pub(super) async fn ask_coordinator(&self, request: Request) -> Response {
        let (reply, response) = tokio::sync::oneshot::channel();
        let (Admin { cores, catalog, .. }, caller) = (self.admin, self.caller.clone());
        cores.ask_coordinator(request, caller, &catalog.snapshot(), |one| _ = reply.send(one));
        response.await.unwrap_or(Response::Failed(GroupError::NotCoordinator))
    }
}
