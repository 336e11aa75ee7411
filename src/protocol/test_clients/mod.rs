//! A minimal client for each protocol, behind one interface, for the conformance tests, the
//! simulation and the fuzzer's seeds. A client only encodes and decodes, and uses one partition.

pub mod amqp;
mod kafka;
mod native;
mod pulsar;

use bytes::Buf;
pub use kafka::client as kafka;
pub use native::hello as native_hello;

use super::session::Protocol;
use crate::types::{Offset, PartitionId};

/// Makes a client for a topic, given the topic's name and its only partition.
pub type NewClient = fn(&str, PartitionId) -> Box<dyn Client>;

/// Every protocol whose clients see offsets must be listed here, so that it is tested.
pub const CLIENTS: [NewClient; 3] = [native::client, pulsar::client, kafka::client];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub key: Option<Vec<u8>>,
    pub payload: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    /// The producer or the consumer is open.
    Opened,
    /// A receipt for a resend may have no offset.
    Receipt { sequence: u64, first_offset: Option<Offset> },
    /// Messages that are acked together.
    Delivery(Vec<(Offset, Message)>),
    /// The ack with this request id is durable.
    Acked(u64),
    /// The offset that the consumer has asked for is not in the partition.
    OutOfRange,
    /// A request was refused, or the broker has closed the producer or the consumer.
    Refused { is_retryable: bool, why: String },
}

/// Each method but `decode` returns frames for the broker. A protocol that lacks a step returns
/// none.
pub trait Client {
    fn protocol(&self) -> Protocol;
    fn greet(&mut self) -> Vec<u8>;
    /// Opens a producer whose resends the broker recognizes, also on another connection.
    fn open_producer(&mut self) -> Vec<u8>;
    /// Sends one batch, whose messages are numbered from `sequence`.
    fn send(&mut self, sequence: u64, messages: &[Message]) -> Vec<u8>;
    /// Joins an exclusive subscription, which starts at the earliest message if it is new.
    fn subscribe(&mut self, name: &str) -> Vec<u8>;
    /// Asks for about `count` more messages. A consumer with no subscription reads from `offset`.
    fn pull(&mut self, offset: Offset, count: u32) -> Vec<u8>;
    /// Acks all that a [`Reply::Delivery`] had, and asks for a [`Reply::Acked`].
    fn ack(&mut self, request: u64, offsets: &[Offset]) -> Vec<u8>;
    /// Takes one whole frame off `bytes`. Returns nothing for a frame that the tests ignore.
    fn decode(&mut self, bytes: &mut &[u8]) -> Vec<Reply>;

    fn decode_all(&mut self, mut bytes: &[u8]) -> Vec<Reply> {
        let frames = std::iter::from_fn(|| (!bytes.is_empty()).then(|| self.decode(&mut bytes)));
        frames.flatten().collect()
    }
}

/// Takes a length of four bytes off `bytes`, and then that many bytes.
pub fn take_sized<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let size = bytes.get_u32() as usize;
    bytes.split_off(..size).expect("a length is within its frame")
}
