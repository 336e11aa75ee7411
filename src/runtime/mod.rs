//! Cores, sockets, files, timers and inboxes. The only module that names glommio, and the only one
//! with hand-written `unsafe`. It knows nothing of topics or logs.
#![allow(unsafe_code)]

pub mod allocator;
mod audit;
pub mod cgroup;
pub mod clock;
mod core;
pub mod direct;
mod disk;
mod epoll;
pub mod files;
mod helpers;
pub mod host;
mod inbox;
mod lent_buffer;
mod local_disk;
pub mod probe;
mod socket;
mod stream;
pub mod sysfs;
mod tcp;
mod tls;
pub mod topology;
mod uring_file;
mod wake;

pub use self::core::{CoreContext, CoreOptions, Io, Ticker};
pub use audit::Audit;

pub use disk::{Disk, File, IoFuture, Medium};
pub use files::{replace_file, sync_directory};
pub use inbox::Inbox;
pub use local_disk::LocalDisk;
pub use socket::{Detached, Listener, Socket};
pub use stream::Stream;
pub use wake::{ReadyList, Token};
