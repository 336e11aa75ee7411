//! One replica of a Raft group, whose Raft log is a [`Log`](crate::log::Log). The consensus is
//! openraft's, and this is the only module that names openraft. It does not know what the records
//! mean, opens no socket and reads no clock, so the simulation runs it as it is.
//!
//! Start with [`Replica`].
//!
//! | File | Its job |
//! |---|---|
//! | `executor`, `channels` | The runtime on which openraft's tasks run, inside the core's one task |
//! | `entry`, `history`, `storage` | openraft's log and state machine, on top of the segments |
//! | `messages`, `rpc`, `network`, `responses` | Requests to other replicas, and the answers to theirs |
//! | `snapshot` | Copying the files to a replica that the log cannot bring up to date |
//! | `followers`, `leader`, `reconfiguration` | What a leader knows and does beyond openraft |
//! | `founding` | The files of a new replica |
//! | `campaigns` | When a replica may ask for votes |
//! | `replay` | The committed records, for the state machine |

mod campaigns;
mod channels;
mod entry;
mod executor;
mod followers;
mod founding;
mod history;
mod leader;
mod messages;
mod network;
mod reconfiguration;
mod replay;
mod replica;
mod responses;
mod rpc;
mod snapshot;
mod storage;
#[cfg(test)]
mod tests;

pub use entry::Marks;
pub use followers::{FollowerReport, FollowerState};
pub use founding::{FIRST_TERM, Origin, create, found, last_term};
pub use history::LogEnd;
pub use leader::LeaderReport;
pub use messages::{Lane, Message};
pub use reconfiguration::Plan;
pub use replay::Replayed;
pub use replica::{Options, Replica, Report};
pub use snapshot::CopyPacer;
#[cfg(test)]
pub use storage::Sabotage;

use crate::types::ReplicaId;

/// How often a leader sends heartbeats. All the groups of a core send theirs at the same moment.
pub const HEARTBEAT_MS: u64 = 100;
/// For this long after hearing from its leader, a follower votes for no other. It then waits for a
/// random time between `MIN_ELECTION_MS` and `LEASE_MS`, and asks for votes itself.
const LEASE_MS: u64 = 300;
const MIN_ELECTION_MS: u64 = 150;

openraft::declare_raft_types!(
    pub Types: D = entry::Batch,
        R = (),
        NodeId = ReplicaId,
        Node = (),
        Responder<T> = leader::ProposalEnd,
        AsyncRuntime = executor::Runtime,
);

type Raft = openraft::Raft<Types, storage::StateMachine>;
type Entry = openraft::type_config::alias::EntryOf<Types>;
type LeaderId = openraft::type_config::alias::LeaderIdOf<Types>;
type LogId = openraft::type_config::alias::LogIdOf<Types>;
type Membership = openraft::type_config::alias::MembershipOf<Types>;
type SnapshotMeta = openraft::type_config::alias::SnapshotMetaOf<Types>;
type StoredMembership = openraft::type_config::alias::StoredMembershipOf<Types>;
type Vote = openraft::type_config::alias::VoteOf<Types>;
