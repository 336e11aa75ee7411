//! etcd and the object store, as the catalog's store and as the logs' disks.
//!
//! Their clients run on threads of their own, which start on first use, so that no core waits for
//! the network.

mod bucket;
mod cache;
mod catalog;
mod catalog_copy;
mod deletions;
mod etcd;
mod identity;
mod location;
mod marker;
mod read_only;
mod recovery;
mod shard_store;
mod stats;
mod tier;

use std::io;
use std::sync::LazyLock;

pub use bucket::{Bucket, Cause, check_url};
pub use catalog::SharedStore;
pub use etcd::{EtcdAccess, EtcdLogin};
pub use location::{Claim, ClusterLocation, ClusterState, LEASE, Owner, Registration};
pub use read_only::read_shard;
pub use recovery::{Recovery, ShardSurvey, Survey};
pub use shard_store::ShardStore;
pub use stats::{STATS, Stats};
pub use tier::{OBJECT_BYTES, Stub, Tier, TieredDisk, adopt, disown, recognize_format_1};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::AbortHandle;

use crate::runtime::host;

/// The Tokio runtime on which the etcd and object store clients run.
pub fn threads() -> &'static Handle {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let built = Builder::new_multi_thread()
            .worker_threads((cpus / 2).clamp(2, 8))
            .thread_name("remote")
            .enable_all()
            .build();
        built.unwrap_or_else(|error| {
            host::exit_fatally(format_args!("cannot start a thread: {error}"))
        })
    });
    RUNTIME.handle()
}

struct Abort(AbortHandle);

impl Drop for Abort {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Starts `work` on the remote threads. Any thread may await the returned future, and dropping it
/// aborts the work.
pub fn run<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> + Send + 'static {
    let task = threads().spawn(work);
    let abort = Abort(task.abort_handle());
    async move {
        let _abort = abort;
        task.await.expect("it is not aborted while it is awaited")
    }
}

/// Builds a transient error, which does not mean that data is damaged.
fn unavailable(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::NetworkDown, why.to_string())
}

/// Formats an error with its innermost cause, which HTTP clients leave out of their own message.
fn explained(error: &(dyn std::error::Error + 'static)) -> String {
    let text = error.to_string();
    let cause = std::iter::successors(error.source(), |error| error.source()).last();
    let text = match cause.map(ToString::to_string).filter(|cause| !text.contains(cause)) {
        Some(cause) => format!("{text}: {cause}"),
        None => text,
    };
    text.replace(char::is_control, " ").chars().take(600).collect()
}

fn random_name() -> String {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    format!("{:032x}", u128::from_le_bytes(bytes))
}
