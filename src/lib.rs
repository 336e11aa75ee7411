//! Geminga is a durable message broker: one binary, a thread per core on io_uring.
//!
//! This library is its Rust client. Start with [`client::Client`]. To build the client without the
//! broker, turn off the default feature, `server`.
#![deny(unsafe_code)]
#![cfg_attr(not(feature = "internals"), warn(missing_docs))]
// The modules that the client shares with the broker also have items that only the broker uses.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

// A module uses only those above it, and `tests/it/layout.rs` checks that. The blank lines keep
// rustfmt from sorting them.

mod types;

#[cfg(feature = "server")]
mod format;

#[cfg(feature = "server")]
mod auth;

#[cfg(feature = "server")]
mod schema;

mod filter;

#[cfg(feature = "server")]
mod routing;

#[cfg(feature = "server")]
mod quota;

#[cfg(feature = "server")]
mod runtime;

#[cfg(feature = "server")]
mod log;

#[cfg(feature = "server")]
mod raft;

#[cfg(feature = "server")]
mod engine;

#[cfg(feature = "server")]
mod coordinator;

#[cfg(feature = "server")]
mod catalog;

#[cfg(feature = "server")]
mod remote;

#[cfg(feature = "server")]
mod protocol;

pub mod client;

#[cfg(feature = "server")]
mod server;

#[cfg(feature = "server")]
mod cluster;

#[cfg(feature = "server")]
mod admin;

#[cfg(feature = "server")]
mod cli;

#[cfg(test)]
mod simulation;

#[cfg(any(test, feature = "fuzzing"))]
mod fuzzing;

// Without the broker, these three modules have only the parts that the client uses.

#[cfg(not(feature = "server"))]
mod format {
    pub mod batch;
    pub mod compression;
}

#[cfg(not(feature = "server"))]
mod auth {
    mod credentials;
    pub mod pem;

    pub use credentials::Credentials;
}

#[cfg(not(feature = "server"))]
mod protocol {
    pub mod native;
}

/// The `geminga` command. It is not part of the library's interface.
#[cfg(feature = "server")]
#[doc(hidden)]
pub use cli::main as run_command_line;

/// What the benchmarks and the fuzzer use. It is not part of the library's interface.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::engine::Cursor;
    pub use crate::engine::{Batch, Op, rig};
    pub use crate::format::Footprint;
    #[cfg(feature = "fuzzing")]
    pub use crate::fuzzing::{TARGETS, Target};
    pub use crate::log::Record;
    pub use crate::log::format::{GROUP_HEADER_BYTES, GroupHeader};
    pub use crate::protocol::native::client::Outbound;
    pub use crate::protocol::native::{Address, Encoder, server};
    pub use crate::types::{SubscriptionType, crc32c};
}
