//! Geminga is a durable message broker: one binary, a thread per core on io_uring.
//!
//! This library is its Rust client. Start with [`client::Client`].
#![deny(unsafe_code)]
#![warn(missing_docs)]

// docs/architecture.md says which module may use which.
mod broker;
mod catalog;
mod cli;
pub mod client;
mod control;
#[cfg(test)]
mod fuzzing;
mod log;
mod model;
mod protocol;
mod remote;
mod runtime;
mod shard;

/// The `geminga` command. It is not part of the library's interface.
#[doc(hidden)]
pub use cli::main as run_command_line;
