//! What the brokers of a cluster do together: sharing out the shards, and asking each other for
//! what they hold. This module reaches the cores only through their inboxes. The answers to other
//! brokers' requests are in `admin`.
//!
//! `replicated` and `stateless` are the two modes. Each keeps the catalog's
//! [`OwnerTable`](crate::catalog::members::OwnerTable) current, and the rest of the broker goes by that.

pub mod budgets;
mod greeting;
mod keys;
pub mod messages;
mod peers;
pub mod prefetch;
pub mod replicated;
mod stateless;

pub use keys::PeerKeys;
pub use messages::PeerRequest;
pub use peers::Peers;
pub use stateless::StatelessMember;

use crate::catalog::{Items, StoreError};

/// Sleeps until the next multiple of `period_ms`. Periodic jobs then share their wake-ups, which are most of
/// what an idle broker costs.
pub async fn next_beat(period_ms: u64) {
    static START: std::sync::LazyLock<tokio::time::Instant> =
        std::sync::LazyLock::new(tokio::time::Instant::now);
    let at_ms = (START.elapsed().as_millis() as u64 + 1).next_multiple_of(period_ms);
    tokio::time::sleep_until(*START + std::time::Duration::from_millis(at_ms)).await;
}

/// What `admin` needs of the cluster, in either mode.
pub struct ClusterAccess {
    pub peers: std::sync::Arc<Peers>,
    /// Reads every key of the catalog, as of a moment after the call began. It blocks.
    pub export_catalog: Box<dyn Fn() -> Result<Items, StoreError> + Send + Sync>,
    /// Starts or ends this broker's drain. A replicated cluster records drains in its catalog instead.
    pub set_draining: Option<Box<dyn Fn(bool) + Send + Sync>>,
    /// Only a replicated cluster has this.
    pub recovery: Option<replicated::recovery::Recovery>,
}
