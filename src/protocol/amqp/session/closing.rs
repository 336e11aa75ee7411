//! Closes channels and the connection, for an error or at the client's request, and cleans up after them.

use super::AmqpSession;
use crate::protocol::amqp::calls::QueueRequest;
use crate::protocol::amqp::channel::Channel;
use crate::protocol::amqp::exception::Exception;
use crate::protocol::amqp::methods::{self as id, MethodId};
use crate::protocol::amqp::operation;
use crate::protocol::session::{Action, Context};
use crate::types::PartitionId;

impl AmqpSession {
    pub(super) fn close(&mut self, cx: &mut Context<'_>) {
        self.has_closed = true;
        cx.act(Action::Close);
    }

    /// Closes the channel or the connection for an error in the method.
    #[cold]
    pub(super) fn raise(
        &mut self,
        (channel, method): (u16, MethodId),
        exception: &Exception,
        cx: &mut Context<'_>,
    ) {
        if self.has_closed || self.channels.get(&channel).is_some_and(|found| found.is_closing) {
            return;
        }
        tracing::debug!(
            "closing an AMQP channel or connection with {}: {}",
            exception.code.0,
            exception.detail
        );
        if channel == 0 || exception.closes_connection() {
            exception.put_close(cx.out.headers(), 0, method);
            return self.close(cx);
        }
        // The client has closed the channel since it published the message that has failed.
        if !self.channels.contains_key(&channel) {
            return;
        }
        // A cancel or a get cannot be answered now, since the channel's handles are closed.
        self.operation
            .take_if(|operation| operation.channel == channel && operation.method != id::TX_COMMIT);
        exception.put_close(cx.out.headers(), channel, method);
        let (_, queues) = self.close_channel(0, channel, cx);
        if !queues.is_empty() {
            operation::call(
                0,
                QueueRequest::AutoDelete { queues, is_early: true },
                &self.terms,
                cx,
            );
        }
        self.channels.insert(channel, Channel { is_closing: true, ..Channel::default() });
    }

    /// Returns what [`Consumers::close_channel`] does.
    pub(super) fn close_channel(
        &mut self,
        request: u64,
        number: u16,
        cx: &mut Context<'_>,
    ) -> (Vec<u32>, Vec<PartitionId>) {
        if let Some(channel) = self.channels.remove(&number) {
            self.held_bytes -= channel.held_bytes();
            self.publisher.forget(&channel);
        }
        self.consumers.close_channel(request, number, cx)
    }

    /// Closes every channel. Returns the handles that will answer, and the calls that clean up afterwards.
    pub(super) fn close_all(
        &mut self,
        request: u64,
        cx: &mut Context<'_>,
    ) -> (Vec<u32>, Vec<QueueRequest>) {
        let (mut handles, mut queues) = (Vec::new(), Vec::new());
        for number in Vec::from_iter(self.channels.keys().copied()) {
            let closed = self.close_channel(request, number, cx);
            handles.extend(closed.0);
            queues.extend(closed.1);
        }
        let names = Vec::from_iter(std::mem::take(&mut self.exclusive));
        let exclusive = (!names.is_empty()).then_some(QueueRequest::DeleteExclusive(names));
        (handles, exclusive.into_iter().chain(auto_delete(queues)).collect())
    }
}

pub(super) fn auto_delete(queues: Vec<PartitionId>) -> Vec<QueueRequest> {
    Vec::from_iter(
        (!queues.is_empty()).then_some(QueueRequest::AutoDelete { queues, is_early: false }),
    )
}
