//! A channel's state as a publisher. Its consumers are in `consumers`.

use bytes::BytesMut;
use foldhash::HashMap;

use super::confirms::Confirms;
use super::content::PartialMessage;
use super::methods::Verdict;
use super::send_queues::Gathered;
use super::unacked::Delivered;
use crate::types::PartitionId;

/// What a channel has done since its last commit. None of it has reached a queue.
#[derive(Default)]
pub struct Transaction {
    pub copies: HashMap<PartitionId, Gathered>,
    pub settled: Vec<(Delivered, Verdict)>,
    /// The frames of the mandatory messages that had no route.
    pub returns: BytesMut,
    pub size_bytes: usize,
}

#[derive(Default)]
pub enum Mode {
    #[default]
    Plain,
    Confirms(Confirms),
    Transactions(Box<Transaction>),
}

#[derive(Default)]
pub struct Channel {
    /// The broker has closed the channel, and discards its frames until the client confirms that.
    pub is_closing: bool,
    pub mode: Mode,
    pub partial: Option<Box<PartialMessage>>,
    /// The queue that an empty name stands for.
    pub last_queue: Option<String>,
    /// The tag of the consumer of direct reply-to, and the queue that stands in for the pseudo-queue.
    pub reply_to: Option<(String, String)>,
}

impl Channel {
    /// The memory of what the channel holds for as long as its client likes.
    pub fn held_bytes(&self) -> usize {
        let transaction_bytes =
            if let Mode::Transactions(open) = &self.mode { open.size_bytes } else { 0 };
        transaction_bytes + self.partial.as_ref().map_or(0, |partial| partial.size_bytes())
    }
}

pub type Channels = HashMap<u16, Channel>;
