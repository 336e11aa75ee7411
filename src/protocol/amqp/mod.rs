//! AMQP 0-9-1, as RabbitMQ speaks it.
//!
//! `session` takes the frames. A publish is routed right here, by the catalog's routers (`routes`), and joins the entries
//! for its queues (`send_queues`). `consumers` turns deliveries into frames. Any other method that needs an answer is an
//! `operation`, and those that change the catalog are calls for a worker thread.

mod calls;
mod channel;
mod confirms;
mod consumers;
mod content;
mod exception;
pub(super) mod frames;
mod handshake;
pub mod methods;
mod operation;
mod publisher;
mod routes;
mod send_queues;
mod session;
mod unacked;

pub use calls::{BindTarget, QueueCall, QueueRequest, counts_reply};

use super::session::{Protocol, Throttling};

pub const PROTOCOL: Protocol = Protocol {
    name: "amqp",
    new_session: |_| Box::new(session::AmqpSession::default()),
    has_greeting: true,
    idle_timeout_ms: 10_000,
    throttling: Throttling::AfterSend,
    is_forwarded: true,
};

/// The pseudo-queue of direct reply-to, and the start of the names of the queues that stand in for it.
pub const REPLY_TO: &str = "amq.rabbitmq.reply-to";
