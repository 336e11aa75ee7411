//! The frames of an AMQP client that uses one channel. It is not a [`super::Client`], since AMQP has neither offsets nor
//! resends that outlast a connection.

use bytes::{BufMut, BytesMut};

use crate::format::amqp::table::{Reader, Value, put_long_string, put_short_string, table_of};
use crate::format::amqp::{Properties, Property};
use crate::protocol::amqp::frames::{
    self, BODY, ContentWriter, Frame, HEADER, METHOD, PROTOCOL_HEADER,
};
pub use crate::protocol::amqp::methods as id;
use Argument::{Bits, Long, Short, Table, Tag, Text};

const CHANNEL: u16 = 1;

pub type Fields<'a> = &'a [(&'a str, Value<'a>)];

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Bits(u8),
    Short(u16),
    Long(u32),
    Tag(u64),
    Text(&'a str),
    LongText(&'a str),
    Table(Fields<'a>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Confirm { tag: u64, is_multiple: bool },
    Delivery { consumer: String, tag: u64, body: Vec<u8> },
    Other(id::MethodId),
}

pub fn method(method: id::MethodId, arguments: &[Argument<'_>]) -> Vec<u8> {
    let (mut frame, is_of_connection) =
        (BytesMut::new(), method >> 16 == id::CONNECTION_OPEN >> 16);
    frames::put_method(&mut frame, if is_of_connection { 0 } else { CHANNEL }, method, |out| {
        for argument in arguments {
            match *argument {
                Bits(bits) => out.put_u8(bits),
                Short(number) => out.put_u16(number),
                Long(number) => out.put_u32(number),
                Tag(number) => out.put_u64(number),
                Text(text) => put_short_string(out, text.as_bytes()),
                Argument::LongText(text) => put_long_string(out, text.as_bytes()),
                Table(fields) => put_long_string(out, &table_of(fields.iter().copied())),
            }
        }
    });
    frame.into()
}

/// The frames that open a connection and its channel.
pub fn greeting() -> [Vec<u8>; 5] {
    let login = [Table(&[]), Text("PLAIN"), Argument::LongText("\0guest\0guest"), Text("en_US")];
    [
        PROTOCOL_HEADER.into(),
        method(id::CONNECTION_START_OK, &login),
        method(id::CONNECTION_TUNE_OK, &[Short(0), Long(0), Short(0)]),
        method(id::CONNECTION_OPEN, &[Text("/"), Text(""), Bits(0)]),
        method(id::CHANNEL_OPEN, &[Text("")]),
    ]
}

/// The method, the content header and the body of a mandatory message.
pub fn publish(exchange: &str, key: &str, properties: Properties<'_>, body: &[u8]) -> Vec<u8> {
    let mut writer = ContentWriter::new(CHANNEL, frames::MIN_FRAME_BYTES, 0);
    writer.put_content(&properties.with(Property::DeliveryMode, Some(&[2])).encode(), body, None);
    [&method(id::BASIC_PUBLISH, &[Short(0), Text(exchange), Text(key), Bits(1)])[..], &writer.tail]
        .concat()
}

/// The consumer's tag is the queue's name.
pub fn consume(queue: &str, arguments: Fields<'_>) -> Vec<u8> {
    method(id::BASIC_CONSUME, &[Short(0), Text(queue), Text(queue), Bits(0), Table(arguments)])
}

pub fn prefetch(count: u16, is_global: bool) -> Vec<u8> {
    method(id::BASIC_QOS, &[Long(0), Short(count), Bits(is_global.into())])
}

/// Splits bytes into whole frames.
pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let size_bytes = frames::frame_len(bytes, frames::MAX_FRAME_BYTES).unwrap()?;
        bytes.split_off(..size_bytes)
    })
}

/// Reads what a broker has written, and panics at anything that a client could not read.
pub fn decode(mut bytes: &[u8]) -> Vec<Reply> {
    let mut replies = Vec::new();
    while !bytes.is_empty() && bytes != PROTOCOL_HEADER {
        let frame = Frame::take(&mut bytes).expect("a frame is whole");
        if frame.kind == frames::HEARTBEAT {
            continue;
        }
        assert_eq!(frame.kind, METHOD);
        replies.push(read_method(Reader(frame.payload), &mut bytes).expect("a method is whole"));
    }
    replies
}

fn read_method(mut reader: Reader<'_>, rest: &mut &[u8]) -> Option<Reply> {
    Some(match reader.u32()? {
        id::BASIC_ACK => Reply::Confirm { tag: reader.u64()?, is_multiple: reader.u8()? == 1 },
        id::BASIC_DELIVER => {
            let (consumer, tag) = (id::text(&mut reader)?, reader.u64()?);
            Reply::Delivery { consumer, tag, body: read_content(rest)? }
        }
        other if other == id::BASIC_RETURN || other == id::reply_to(id::BASIC_GET) => {
            read_content(rest).map(|_| Reply::Other(other))?
        }
        other => Reply::Other(other),
    })
}

fn read_content(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let mut header = Reader(Frame::take(rest).filter(|frame| frame.kind == HEADER)?.payload);
    let (_, size_bytes, mut body) = (header.u32()?, header.u64()? as usize, Vec::new());
    Properties::parse(header.0).filter(|properties| properties.headers().is_valid())?;
    while body.len() < size_bytes {
        body.extend(Frame::take(rest).filter(|frame| frame.kind == BODY)?.payload);
    }
    (body.len() == size_bytes).then_some(body)
}
