//! Wire protocols: bytes to broker requests and back. They only translate, and do no I/O.

pub mod kafka;
pub mod native;
pub mod pulsar;
