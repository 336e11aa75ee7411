//! Decodes the methods that clients send on a channel.

use super::calls::{BindTarget, QueueRequest};
use super::exception::{Exception, FRAME_ERROR, NOT_IMPLEMENTED};
use crate::catalog::queues::{ExchangeDeclaration, QueueDeclaration};
use crate::format::amqp::table::{Reader, Table};

/// A class in the high half and a method in the low half, as they are on the wire.
pub type MethodId = u32;

pub const BASIC_CLASS: u16 = 60;

const fn id(class: u16, method: u16) -> MethodId {
    (class as u32) << 16 | method as u32
}

pub const CONNECTION_START: MethodId = id(10, 10);
pub const CONNECTION_START_OK: MethodId = id(10, 11);
pub const CONNECTION_TUNE: MethodId = id(10, 30);
pub const CONNECTION_TUNE_OK: MethodId = id(10, 31);
pub const CONNECTION_OPEN: MethodId = id(10, 40);
pub const CONNECTION_CLOSE: MethodId = id(10, 50);
pub const CONNECTION_BLOCKED: MethodId = id(10, 60);
pub const CONNECTION_UNBLOCKED: MethodId = id(10, 61);
pub const CONNECTION_UPDATE_SECRET: MethodId = id(10, 70);
pub const CHANNEL_OPEN: MethodId = id(20, 10);
pub const CHANNEL_FLOW: MethodId = id(20, 20);
pub const CHANNEL_CLOSE: MethodId = id(20, 40);
pub const CHANNEL_CLOSE_OK: MethodId = id(20, 41);
pub const EXCHANGE_DECLARE: MethodId = id(40, 10);
pub const EXCHANGE_DELETE: MethodId = id(40, 20);
pub const EXCHANGE_BIND: MethodId = id(40, 30);
pub const EXCHANGE_UNBIND: MethodId = id(40, 40);
pub const QUEUE_DECLARE: MethodId = id(50, 10);
pub const QUEUE_BIND: MethodId = id(50, 20);
pub const QUEUE_PURGE: MethodId = id(50, 30);
pub const QUEUE_DELETE: MethodId = id(50, 40);
pub const QUEUE_UNBIND: MethodId = id(50, 50);
pub const BASIC_QOS: MethodId = id(60, 10);
pub const BASIC_CONSUME: MethodId = id(60, 20);
pub const BASIC_CANCEL: MethodId = id(60, 30);
pub const BASIC_CANCEL_OK: MethodId = id(60, 31);
pub const BASIC_PUBLISH: MethodId = id(60, 40);
pub const BASIC_RETURN: MethodId = id(60, 50);
pub const BASIC_DELIVER: MethodId = id(60, 60);
pub const BASIC_GET: MethodId = id(60, 70);
pub const BASIC_GET_EMPTY: MethodId = id(60, 72);
pub const BASIC_ACK: MethodId = id(60, 80);
pub const BASIC_REJECT: MethodId = id(60, 90);
pub const BASIC_RECOVER_ASYNC: MethodId = id(60, 100);
pub const BASIC_RECOVER: MethodId = id(60, 110);
pub const BASIC_NACK: MethodId = id(60, 120);
pub const CONFIRM_SELECT: MethodId = id(85, 10);
pub const TX_SELECT: MethodId = id(90, 10);
pub const TX_COMMIT: MethodId = id(90, 20);
pub const TX_ROLLBACK: MethodId = id(90, 30);

/// The method that answers a request.
pub fn reply_to(request: MethodId) -> MethodId {
    if request == EXCHANGE_UNBIND { id(40, 51) } else { request + 1 }
}

/// What a client has decided about deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ack,
    Requeue,
    Reject,
}

#[derive(Clone, Copy)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub is_mandatory: bool,
}

pub struct Consume<'a> {
    pub queue: String,
    pub tag: String,
    pub is_no_ack: bool,
    pub is_exclusive: bool,
    pub arguments: Table<'a>,
}

pub enum Method<'a> {
    Open,
    Flow,
    Close,
    CloseOk,
    Call(Box<QueueRequest>),
    Qos {
        count: u16,
        is_global: bool,
    },
    Consume(Consume<'a>),
    Cancel(String),
    Get {
        queue: String,
        is_no_ack: bool,
    },
    Publish(Publish<'a>),
    Settle {
        tag: u64,
        is_multiple: bool,
        verdict: Verdict,
    },
    Recover,
    SelectConfirms,
    SelectTransactions,
    Commit,
    Rollback,
    /// A reply to the broker that changes nothing.
    Ignored,
}

pub fn malformed() -> Exception {
    FRAME_ERROR
        .because("a method is cut short, or has a name that is not UTF-8 or a malformed table")
}

pub fn text(reader: &mut Reader<'_>) -> Option<String> {
    Some(str::from_utf8(reader.short_string()?).ok()?.into())
}

/// As in RabbitMQ, a name loses its line ends, which it may have kept from a file.
fn name(reader: &mut Reader<'_>) -> Option<String> {
    Some(text(reader)?.replace(['\r', '\n'], ""))
}

fn flags<const N: usize>(reader: &mut Reader<'_>) -> Option<[bool; N]> {
    reader.u8().map(|byte| std::array::from_fn(|bit| byte >> bit & 1 == 1))
}

/// Returns the method, and whether the client wants no reply.
#[inline]
pub fn decode(id: MethodId, mut reader: Reader<'_>) -> Result<(Method<'_>, bool), Exception> {
    let mut unsupported = None;
    let method = read(id, &mut reader, &mut unsupported);
    match unsupported {
        Some(what) => Err(NOT_IMPLEMENTED.because(what)),
        None => method.ok_or_else(malformed),
    }
}

#[inline]
fn read<'a>(
    id: MethodId,
    reader: &mut Reader<'a>,
    unsupported: &mut Option<&str>,
) -> Option<(Method<'a>, bool)> {
    let mut refuse = |is_refused: bool, what| *unsupported = is_refused.then_some(what);
    let requeue = |is_wanted| if is_wanted { Verdict::Requeue } else { Verdict::Reject };
    let method = match id {
        BASIC_PUBLISH => {
            let (_, exchange, routing_key) =
                (reader.u16()?, reader.short_string()?, reader.short_string()?);
            let [is_mandatory, is_immediate] = flags(reader)?;
            refuse(is_immediate, "immediate=true");
            Method::Publish(Publish { exchange, routing_key, is_mandatory })
        }
        BASIC_ACK | BASIC_NACK | BASIC_REJECT => {
            let (tag, [first, second]) = (reader.u64()?, flags(reader)?);
            match id {
                BASIC_ACK => Method::Settle { tag, is_multiple: first, verdict: Verdict::Ack },
                BASIC_NACK => Method::Settle { tag, is_multiple: first, verdict: requeue(second) },
                _ => Method::Settle { tag, is_multiple: false, verdict: requeue(first) },
            }
        }
        CHANNEL_OPEN => Method::Open,
        CHANNEL_FLOW => {
            refuse(flags(reader)? == [false], "active=false");
            Method::Flow
        }
        CHANNEL_CLOSE => Method::Close,
        CHANNEL_CLOSE_OK => Method::CloseOk,
        BASIC_QOS => {
            refuse(reader.u32()? != 0, "prefetch_size!=0");
            let (count, [is_global]) = (reader.u16()?, flags(reader)?);
            Method::Qos { count, is_global }
        }
        BASIC_CONSUME => {
            let (_, queue, tag) = (reader.u16()?, name(reader)?, text(reader)?);
            let ([_no_local, is_no_ack, is_exclusive, no_wait], arguments) =
                (flags(reader)?, reader.table()?);
            return Some((
                Method::Consume(Consume { queue, tag, is_no_ack, is_exclusive, arguments }),
                no_wait,
            ));
        }
        BASIC_CANCEL => return Some((Method::Cancel(text(reader)?), flags(reader)? == [true])),
        BASIC_CANCEL_OK => Method::Ignored,
        BASIC_GET => {
            let (_, queue, [is_no_ack]) = (reader.u16()?, name(reader)?, flags(reader)?);
            Method::Get { queue, is_no_ack }
        }
        BASIC_RECOVER | BASIC_RECOVER_ASYNC => {
            refuse(flags(reader)? == [false], "requeue=false");
            return Some((Method::Recover, id == BASIC_RECOVER_ASYNC));
        }
        CONFIRM_SELECT => return Some((Method::SelectConfirms, flags(reader)? == [true])),
        TX_SELECT => Method::SelectTransactions,
        TX_COMMIT => Method::Commit,
        TX_ROLLBACK => Method::Rollback,
        EXCHANGE_DECLARE | EXCHANGE_DELETE | EXCHANGE_BIND | EXCHANGE_UNBIND | QUEUE_DECLARE
        | QUEUE_BIND | QUEUE_PURGE | QUEUE_DELETE | QUEUE_UNBIND => {
            return read_call(id, reader)
                .map(|(request, no_wait)| (Method::Call(request.into()), no_wait));
        }
        _ => {
            refuse(true, "a client may not send this method on a channel");
            return None;
        }
    };
    Some((method, false))
}

fn read_call(id: MethodId, reader: &mut Reader<'_>) -> Option<(QueueRequest, bool)> {
    let (_, first) = (reader.u16()?, name(reader)?);
    Some(match id {
        EXCHANGE_DECLARE => {
            let (type_name, [is_passive, is_durable, is_auto_delete, is_internal, no_wait]) =
                (text(reader)?, flags(reader)?);
            let (name, arguments) = (first, reader.table()?.to_json());
            let declaration = ExchangeDeclaration {
                name,
                type_name,
                is_durable,
                is_auto_delete,
                is_internal,
                arguments,
            };
            match is_passive {
                true => (QueueRequest::FindExchange(declaration.name), no_wait),
                false => (QueueRequest::DeclareExchange(declaration), no_wait),
            }
        }
        EXCHANGE_DELETE => {
            let [if_unused, no_wait] = flags(reader)?;
            (QueueRequest::DeleteExchange { name: first, if_unused }, no_wait)
        }
        QUEUE_DECLARE => {
            let [is_passive, is_durable, is_exclusive, is_auto_delete, no_wait] = flags(reader)?;
            let (name, arguments) = (first, reader.table()?.to_json());
            let declaration =
                QueueDeclaration { name, is_durable, is_exclusive, is_auto_delete, arguments };
            match is_passive {
                true => (QueueRequest::FindQueue(declaration.name), no_wait),
                false => {
                    (QueueRequest::DeclareQueue { declaration, is_named_by_broker: false }, no_wait)
                }
            }
        }
        QUEUE_PURGE => (QueueRequest::PurgeQueue(first), flags(reader)? == [true]),
        QUEUE_DELETE => {
            let [if_unused, if_empty, no_wait] = flags(reader)?;
            (QueueRequest::DeleteQueue { name: first, if_unused, if_empty }, no_wait)
        }
        _ => {
            let (exchange, key) = (name(reader)?, text(reader)?);
            let no_wait = id != QUEUE_UNBIND && flags(reader)? == [true];
            let to = if matches!(id, QUEUE_BIND | QUEUE_UNBIND) {
                BindTarget::Queue(first)
            } else {
                BindTarget::Exchange(first)
            };
            let (arguments, is_removal) =
                (reader.table()?.to_json(), matches!(id, QUEUE_UNBIND | EXCHANGE_UNBIND));
            (QueueRequest::Bind { exchange, to, key, arguments, is_removal }, no_wait)
        }
    })
}
