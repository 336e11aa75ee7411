//! Declares, counts and deletes AMQP's queues, exchanges and bindings, for AMQP's connections and for RabbitMQ's
//! management API. A connection has only one of these requests in progress at a time.

pub mod definitions;
pub mod lifetimes;
pub mod management;
mod policies;
mod requests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Admin;
use crate::auth::Principal;
use crate::catalog::queues::{QueueChange, SUBSCRIPTION};
use crate::catalog::{Change, Placement, Snapshot};
use crate::engine::{AdminOp, EventKind, QueueStatus};
use crate::protocol::amqp::{QueueCall, counts_reply};
use crate::protocol::session::CallReply;
use crate::server::Origin;
use crate::types::Refusal;
use requests::Caller;

/// How long a change is tried while the catalog cannot be written, as during an election. AMQP's clients do not try
/// again by themselves.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY_EVERY: Duration = Duration::from_millis(100);

pub(super) async fn answer(
    admin: &Admin,
    QueueCall { namespace, user, request }: QueueCall,
    (principal, address): (Arc<Principal>, Option<SocketAddr>),
) -> CallReply {
    let origin = Origin { protocol: "amqp", address, principal: Some(&principal) };
    let caller =
        Caller { admin, namespace: &namespace, user, principal: &principal, origin: Some(&origin) };
    lifetimes::clear_left_overs(admin).await?;
    let outcome = caller.run(request).await;
    outcome
        .map(counts_reply)
        .inspect_err(|refusal| admin.cores.gatekeeper().note_refusal(refusal, || origin.to_json()))
}

async fn change(admin: &Admin, change: QueueChange) -> Result<Arc<Snapshot>, Refusal> {
    let started = Instant::now();
    loop {
        match admin.change(Change::Queues(change.clone().into())).await {
            Err(refusal)
                if refusal.code.is_retryable()
                    && admin.cluster.is_some()
                    && started.elapsed() < PATIENCE =>
            {
                tokio::time::sleep(RETRY_EVERY).await
            }
            outcome => return outcome,
        }
    }
}

async fn ask_queue(
    admin: &Admin,
    partition: Placement,
    op: AdminOp,
) -> Result<QueueStatus, Refusal> {
    match admin.run_on(partition, op).await? {
        EventKind::QueueStatus(status) => Ok(status),
        other => unreachable!("a shard answered a queue's request with {other:?}"),
    }
}

/// The status of a queue's subscription. Asking counts as a use of the queue if `is_use`.
async fn subscription_status(
    admin: &Admin,
    partition: Placement,
    is_use: bool,
) -> Result<QueueStatus, Refusal> {
    ask_queue(admin, partition, AdminOp::QueueStatus { name: SUBSCRIPTION.into(), is_use }).await
}
