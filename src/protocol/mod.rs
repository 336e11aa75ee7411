//! The wire protocols. Each has a folder with a [`session::Session`], which translates frames to
//! engine requests, and engine events to frames. They do no I/O.

pub mod amqp;
pub mod kafka;
pub mod native;
pub mod outbox;
pub mod pattern;
pub mod pulsar;
pub mod session;
#[cfg(any(test, feature = "fuzzing"))]
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzzer only builds its seeds with them"))]
pub mod test_clients;
