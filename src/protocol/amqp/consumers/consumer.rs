//! One consumer, and the handle that it has on its queue's shard.

use super::super::exception::{Exception, NOT_IMPLEMENTED, PRECONDITION_FAILED};
use super::super::methods::Consume;
use crate::catalog::queues::{Queue, QueueType, SUBSCRIPTION, parse_age};
use crate::engine::transactions::Isolation;
use crate::engine::{AdminOp, Op, QueueConsumer, Subscribe};
use crate::format::amqp::LAYOUT;
use crate::format::amqp::table::Value;
use crate::types::{Clock, Offset, PartitionId, SubscriptionType};

/// The most unacked messages of a consumer without a prefetch count.
pub const MAX_PREFETCH: u64 = 1_000_000;

/// Where a stream's consumer goes on.
#[derive(Clone, Copy)]
pub enum Start {
    Offset(Offset),
    Last,
    Time(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The handle was asked for at this time.
    Opening(u64),
    Open,
    /// The handle has been lost with its shard, and another is to be opened.
    Lost,
}

pub struct Consumer {
    pub channel: u16,
    /// Empty for the consumer that serves a channel's `basic.get` on one queue.
    pub tag: String,
    pub partition: PartitionId,
    pub kind: QueueType,
    pub is_auto_delete: bool,
    pub is_no_ack: bool,
    pub options: QueueConsumer,
    pub prefetch: u64,
    /// Its channel is closed once it has held a message for this long.
    pub timeout_ms: Option<u64>,
    pub start: Start,
    pub state: State,
    pub has_been_open: bool,
    pub is_cancelled: bool,
    pub generation: u64,
    pub unacked: u64,
    /// The permits that the shard has, or has used for deliveries that are on their way.
    pub permits: u64,
    pub used_ms: u64,
}

fn start_of(offset: Option<Value<'_>>, now_ms: u64) -> Option<Start> {
    Some(match offset {
        None | Some(Value::Text(b"next")) => Start::Offset(Offset::MAX),
        Some(Value::Text(b"first")) => Start::Offset(0),
        Some(Value::Text(b"last")) => Start::Last,
        Some(Value::Text(age)) => {
            Start::Time(now_ms.saturating_sub(parse_age(str::from_utf8(age).ok()?)?))
        }
        Some(Value::Integer(offset)) => Start::Offset(offset.try_into().ok()?),
        Some(Value::Timestamp(seconds)) => Start::Time(seconds.saturating_mul(1000)),
        Some(_) => return None,
    })
}

impl Consumer {
    /// The consumer for `basic.get`.
    pub fn polling(channel: u16, queue: &Queue) -> Self {
        Self {
            channel,
            tag: String::new(),
            partition: queue.partition.id,
            kind: queue.record.kind,
            is_auto_delete: false,
            is_no_ack: false,
            options: QueueConsumer { layout: LAYOUT, is_polling: true, ..QueueConsumer::default() },
            prefetch: MAX_PREFETCH,
            timeout_ms: queue.record.consumer_timeout_ms,
            start: Start::Offset(0),
            state: State::Lost,
            has_been_open: false,
            is_cancelled: false,
            generation: 0,
            unacked: 0,
            permits: 0,
            used_ms: 0,
        }
    }

    /// A `prefetch` of zero means no limit.
    pub fn listening(
        channel: u16,
        queue: &Queue,
        asked: &Consume<'_>,
        (prefetch, shared_prefetch): (u16, u16),
        now_ms: u64,
    ) -> Result<Self, Exception> {
        let invalid = |name: &str| {
            PRECONDITION_FAILED.because(format!("invalid arg '{name}' for this consumer"))
        };
        let priority = asked
            .arguments
            .get("x-priority")
            .map_or(Some(0), Value::as_integer)
            .ok_or_else(|| invalid("x-priority"))?;
        let (offset, is_stream) =
            (asked.arguments.get("x-stream-offset"), queue.record.kind == QueueType::Stream);
        let start = match offset {
            None if !is_stream => Some(Start::Offset(0)),
            _ => start_of(offset, now_ms).filter(|_| is_stream),
        };
        if shared_prefetch > 0 && queue.record.kind != QueueType::Classic {
            return Err(NOT_IMPLEMENTED.because("only a classic queue supports global qos"));
        }
        if is_stream && prefetch == 0 && !asked.is_no_ack {
            return Err(
                PRECONDITION_FAILED.because("consumer prefetch count is not set for a stream")
            );
        }
        if is_stream && asked.is_no_ack {
            return Err(
                NOT_IMPLEMENTED.because("automatic acknowledgement is not supported by streams")
            );
        }
        if asked.arguments.get("x-stream-filter").is_some() {
            return Err(invalid("x-stream-filter"));
        }
        let timeout_ms = asked.arguments.get("x-consumer-timeout").map(|value| {
            value
                .as_integer()
                .and_then(|span_ms| u64::try_from(span_ms).ok())
                .ok_or_else(|| invalid("x-consumer-timeout"))
        });
        let priority = priority.clamp(-i64::from(i32::MAX), i32::MAX.into()) as i32;
        Ok(Self {
            tag: asked.tag.clone(),
            is_auto_delete: queue.record.is_auto_delete,
            is_no_ack: asked.is_no_ack,
            options: QueueConsumer {
                takes_locks: false,
                layout: LAYOUT,
                priority,
                is_exclusive: asked.is_exclusive,
                is_polling: false,
            },
            prefetch: if prefetch == 0 || asked.is_no_ack { MAX_PREFETCH } else { prefetch.into() },
            timeout_ms: timeout_ms.transpose()?.or(queue.record.consumer_timeout_ms),
            start: start.ok_or_else(|| invalid("x-stream-offset"))?,
            ..Self::polling(channel, queue)
        })
    }

    pub fn is_stream(&self) -> bool {
        self.kind == QueueType::Stream
    }

    pub fn is_listening(&self) -> bool {
        !self.is_cancelled && !self.options.is_polling
    }

    /// Whether a limit for the whole channel applies to the consumer.
    pub fn shares_window(&self) -> bool {
        !self.is_no_ack && !self.options.is_polling && !self.is_stream()
    }

    /// The next request on the way to an open handle.
    pub fn opening_op(&self) -> Op {
        let partition = self.partition;
        let start = match self.start {
            Start::Offset(offset) => offset,
            Start::Last => return Op::Admin(partition, AdminOp::Bounds(Isolation::ReadCommitted)),
            Start::Time(time_ms) => return Op::Locate { partition, clock: Clock::Append, time_ms },
        };
        Op::Subscribe(Subscribe {
            partition,
            subscription: (!self.is_stream()).then(|| SUBSCRIPTION.into()),
            kind: if self.is_stream() {
                SubscriptionType::Exclusive
            } else {
                SubscriptionType::Shared
            },
            start,
            // A consumer's name may be neither a dot nor have a control character.
            consumer: if self.tag.trim_matches('.').is_empty() {
                String::new()
            } else {
                self.tag.replace(char::is_control, "?")
            },
            reads_compacted: false,
            filter: None,
            entry_settings: None,
            queue_options: Some(self.options),
        })
    }

    /// Takes the permits to grant now, given the room that the channel has.
    #[inline]
    pub fn take_due_permits(&mut self, channel_room: u64) -> u64 {
        let room = self.prefetch.saturating_sub(self.unacked).min(if self.shares_window() {
            channel_room
        } else {
            u64::MAX
        });
        let has_plenty = self.permits > MAX_PREFETCH / 2;
        let due = if self.state == State::Open && self.is_listening() && !has_plenty {
            room.saturating_sub(self.permits)
        } else {
            0
        };
        self.permits += due;
        due
    }
}
