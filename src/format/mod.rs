//! The layouts in which entries are stored (native, Pulsar, Kafka and AMQP), their compression, and
//! conversion between them. Nothing here does I/O or reads a clock.

pub mod amqp;
pub mod batch;
pub mod compression;
pub mod converted;
pub mod dead_letter;
pub mod entry;
pub mod forwarded;
pub mod kafka;
pub mod keys;
mod layout;
pub mod pulsar;
pub mod replica;
pub mod republished;
pub mod sequences;
mod whole_batch;

pub use entry::{Entry, EntryHeader, Footprint, ProducerMark};
pub use kafka::EpochSequence;
pub use layout::{Layout, PulsarLayout, Sequencing};
pub use pulsar::{ChunkMark, Numbering};
pub use whole_batch::WholeBatch;
