//! Checks the credentials of every protocol, away from the cores where that is slow.

pub mod caller;
pub mod check_queue;
mod checks;
mod delay_queue;
pub mod gatekeeper;
mod throttle;
