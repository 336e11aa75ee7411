//! Keeps one partition's acks in transactions until the broker has answered them.

use std::ops::Range;
use std::sync::Arc;

use crate::client::Error;
use crate::client::connection::Channel;
use crate::client::operations::{Operation, Operations};
use crate::protocol::native::MAX_RANGES;
use crate::protocol::native::client::Outbound;
use crate::types::{Offset, extend_runs};

/// The acks of one frame.
struct Batch {
    operation: Operation,
    ranges: Vec<Range<Offset>>,
    /// The request number, once the frame has been sent on the current handle.
    request: Option<u64>,
}

#[derive(Default)]
pub struct TransactionAcks(Vec<Batch>);

impl TransactionAcks {
    pub fn add(&mut self, offset: Offset, transaction: &Arc<Operations>) {
        let (run, last) = (offset..offset + 1, self.0.last_mut());
        let has_room = |batch: &Batch| batch.request.is_none() && batch.ranges.len() < MAX_RANGES;
        match last.filter(|last| last.operation.transaction() == transaction.id && has_room(last)) {
            Some(batch) => extend_runs(&mut batch.ranges, run),
            None => self.0.push(Batch {
                operation: transaction.start(),
                ranges: Vec::from([run]),
                request: None,
            }),
        }
    }

    pub fn send(&mut self, channel: &Channel, generation: u64) {
        for Batch { operation, ranges, request } in
            self.0.iter_mut().filter(|one| one.request.is_none())
        {
            let (transaction, ranges) = (operation.transaction(), ranges.clone());
            *request = Some(
                channel.send(Outbound::AckInTransaction { transaction, generation, ranges }, true),
            );
        }
    }

    /// Queues every unanswered ack to be sent again.
    pub fn reconnect(&mut self) {
        self.0.iter_mut().for_each(|batch| batch.request = None);
    }

    /// Takes the broker's answer, and returns the offsets of acks that it has refused for good.
    pub fn settle(&mut self, request: u64, outcome: Result<(), Error>) -> Vec<Range<Offset>> {
        let Some(index) = self.0.iter().position(|batch| batch.request == Some(request)) else {
            return Vec::new();
        };
        if outcome.as_ref().is_err_and(Error::is_retryable) {
            self.0[index].request = None;
            return Vec::new();
        }
        let Batch { operation, ranges, .. } = self.0.remove(index);
        let refused = if outcome.is_ok() { Vec::new() } else { ranges };
        operation.settle(outcome);
        refused
    }
}
