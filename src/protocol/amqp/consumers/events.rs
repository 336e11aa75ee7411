//! Handles what the shards send to a connection's consumers.

use bytes::BufMut;

use super::consumer::{Start, State};
use super::{Consumers, OPENING, ask, deliver};
use crate::engine::{Delivery, Event, EventKind, Op, QueueOp};
use crate::format::amqp::table::put_short_string;
use crate::protocol::amqp::calls::count_of;
use crate::protocol::amqp::frames::put_method;
use crate::protocol::amqp::handshake::Terms;
use crate::protocol::amqp::methods::{BASIC_CANCEL, BASIC_GET_EMPTY, Verdict};
use crate::protocol::amqp::unacked::Delivered;
use crate::protocol::session::{Action, Context};
use crate::types::{ErrorCode, Offset, Refusal, ShardId};

/// What an event means for the operation that may be waiting on its handle.
pub enum News {
    None,
    /// The request with this id has been answered.
    Answered(u64),
    Failed(Refusal),
    /// The handle's shard cannot be reached for now. A listening consumer goes on by itself.
    Interrupted,
}

fn refund(refund: Option<(ShardId, usize)>, cx: &mut Context<'_>) {
    refund.inspect(|&(shard, cost_bytes)| cx.act(Action::Refund { shard, cost_bytes }));
}

impl Consumers {
    /// Call [`Consumers::flush`] afterwards. An error concerns the channel that it names.
    #[inline]
    pub fn handle_event(
        &mut self,
        shard: Option<ShardId>,
        event: Event,
        terms: &Terms,
        cx: &mut Context<'_>,
    ) -> Result<News, (u16, Refusal)> {
        let Event { request, handle, cost_bytes, kind, .. } = event;
        let cost = shard.zip((cost_bytes > 0).then_some(cost_bytes));
        let Some(consumer) = self.all.get_mut(&handle).filter(|one| one.state != State::Lost)
        else {
            refund(cost, cx);
            return Ok(if matches!(kind, EventKind::Closed(_)) {
                News::Interrupted
            } else {
                News::Answered(request)
            });
        };
        match kind {
            EventKind::Deliver(delivery) if consumer.options.is_polling => {
                self.got = Some((delivery, cost))
            }
            EventKind::Deliver(delivery) => self.deliver(handle, (delivery, cost), None, terms, cx),
            EventKind::QueueStatus(status) => match self.got.take() {
                Some(got) => self.deliver(handle, got, Some(count_of(status.ready)), terms, cx),
                None => put_method(cx.out.headers(), consumer.channel, BASIC_GET_EMPTY, |out| {
                    out.put_u8(0)
                }),
            },
            EventKind::Located { offset } => return Ok(self.start_at(handle, offset, cx)),
            EventKind::Bounds(kept) => {
                return Ok(self.start_at(handle, kept.end.saturating_sub(1).max(kept.start), cx));
            }
            EventKind::Opened { generation, offset } => {
                (consumer.state, consumer.has_been_open) = (State::Open, true);
                (consumer.generation, consumer.start) = (generation, Start::Offset(offset));
                if !consumer.options.is_polling {
                    self.watched.remove(&handle);
                }
                self.touched.push(handle);
            }
            EventKind::Rewound { generation, .. } => consumer.generation = generation,
            // After the answer to a cancel, no delivery is on its way.
            EventKind::Done if consumer.is_cancelled => {
                consumer.permits = 0;
                self.touched.push(handle);
            }
            EventKind::Refused(refusal) if request != OPENING => return Ok(News::Failed(refusal)),
            EventKind::Refused(refusal) | EventKind::Closed(refusal) => {
                return self.lose(handle, refusal, terms, cx);
            }
            _ => {}
        }
        Ok(News::Answered(request))
    }

    fn start_at(&mut self, handle: u32, offset: Offset, cx: &mut Context<'_>) -> News {
        if let Some(consumer) = self.all.get_mut(&handle) {
            consumer.start = Start::Offset(offset);
            ask(OPENING, handle, consumer.opening_op(), cx);
        }
        News::None
    }

    #[inline]
    fn deliver(
        &mut self,
        handle: u32,
        (mut delivery, cost): (Delivery, Option<(ShardId, usize)>),
        ready: Option<u32>,
        terms: &Terms,
        cx: &mut Context<'_>,
    ) {
        let own = &self.all[&handle];
        let room =
            self.channel_room(own.channel).filter(|_| own.shares_window()).unwrap_or(u64::MAX);
        let consumer = self.all.get_mut(&handle).expect("it was just found");
        let (start, sent) = (delivery.first_offset, u64::from(delivery.count));
        let count = sent.min(room);
        consumer.permits = consumer.permits.saturating_sub(sent);
        self.touched.push(handle);
        // Each consumer has permits for all the room of a shared window, so together they can be sent too much.
        if count < sent {
            ask(0, handle, Op::Queue(QueueOp::GiveBack(start + count..start + sent)), cx);
        }
        if count == 0 {
            return refund(cost, cx);
        }
        let inbox = self.inboxes.entry(consumer.channel).or_default();
        let run = Delivered {
            first_tag: inbox.last_tag + 1,
            handle,
            generation: consumer.generation,
            offsets: start..start + count,
            sent_ms: cx.now.steady_ms,
        };
        inbox.last_tag += count;
        delivery.count = count as u32;
        deliver::frames(consumer, &delivery, run.first_tag, ready, terms.max_frame_bytes)
            .finish(cx.out, cost);
        (consumer.unacked, consumer.start) =
            (consumer.unacked + count, Start::Offset(start + count));
        if consumer.is_no_ack {
            self.settle(run, Some(Verdict::Ack))
        } else {
            inbox.unacked.insert(run)
        }
    }

    fn lose(
        &mut self,
        handle: u32,
        refusal: Refusal,
        terms: &Terms,
        cx: &mut Context<'_>,
    ) -> Result<News, (u16, Refusal)> {
        let consumer = self.all.get_mut(&handle).expect("its event has found it");
        // The consumer's own lost handle may still be in the way. A partition that has just moved counts as missing.
        let is_passing = refusal.code.is_retryable()
            || (consumer.has_been_open && refusal.code == ErrorCode::InUse)
            || (refusal.code == ErrorCode::NotFound
                && consumer.state != State::Open
                && cx.catalog.partition(consumer.partition).is_some());
        if is_passing && consumer.is_listening() {
            consumer.state = State::Lost;
            self.watched.insert(handle);
            return Ok(News::Interrupted);
        }
        let consumer = self.remove(handle).expect("its event has found it");
        if consumer.options.is_polling {
            refund(self.got.take().and_then(|(_, cost)| cost), cx);
        }
        match refusal.code {
            _ if is_passing => Ok(News::Interrupted),
            _ if !consumer.is_listening() || !consumer.has_been_open && consumer.used_ms == 0 => {
                Ok(News::Failed(refusal))
            }
            ErrorCode::NotFound => {
                if terms.takes_cancels {
                    put_method(cx.out.headers(), consumer.channel, BASIC_CANCEL, |out| {
                        put_short_string(out, consumer.tag.as_bytes());
                        out.put_u8(1);
                    });
                }
                Ok(News::Failed(refusal))
            }
            _ => Err((consumer.channel, refusal)),
        }
    }
}
