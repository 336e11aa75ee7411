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

/// What `admin` needs of the cluster, in either mode.
pub struct ClusterAccess {
    pub peers: std::sync::Arc<Peers>,
    /// Reads every key of the catalog, as of a moment after the call began. It blocks.
    pub export_catalog: Box<dyn Fn() -> Result<Items, StoreError> + Send + Sync>,
    /// Starts or ends this broker's drain. A replicated cluster records drains in its catalog instead.
    pub set_draining: Option<Box<dyn Fn(bool) + Send + Sync>>,
}
