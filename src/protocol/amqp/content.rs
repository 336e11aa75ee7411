//! Puts a published message together from its frames.

use super::exception::{Exception, FRAME_ERROR, PRECONDITION_FAILED, UNEXPECTED_FRAME};
use super::frames::{BODY, Frame, HEADER};
use super::methods::{BASIC_CLASS, Publish};
use crate::format::amqp::Message;
use crate::format::amqp::table::Reader;

/// A content header: the size of the body, and the properties.
pub fn read_header(payload: &[u8]) -> Option<(u64, &[u8])> {
    let mut reader = Reader(payload);
    let (_, _, size_bytes) =
        (reader.u16().filter(|class| *class == BASIC_CLASS)?, reader.u16()?, reader.u64()?);
    Some((size_bytes, reader.0))
}

/// Takes the message off `frames` if its header and its whole body come next, as they mostly do.
#[inline]
pub fn take_whole<'a>(
    publish: Publish<'a>,
    channel: u16,
    frames: &mut &'a [u8],
) -> Option<Message<'a>> {
    let mut rest = *frames;
    let mut next = |kind| {
        Frame::take(&mut rest).filter(|frame| (frame.kind, frame.channel) == (kind, channel))
    };
    let (size_bytes, properties) = read_header(next(HEADER)?.payload)?;
    let body = if size_bytes == 0 {
        &[]
    } else {
        next(BODY).filter(|frame| frame.payload.len() as u64 == size_bytes)?.payload
    };
    *frames = rest;
    Some(Message {
        exchange: publish.exchange,
        routing_key: publish.routing_key,
        path: &[],
        properties,
        body,
    })
}

/// A message of which only some frames have arrived.
pub struct PartialMessage {
    exchange: Vec<u8>,
    routing_key: Vec<u8>,
    pub is_mandatory: bool,
    header: Option<(usize, Vec<u8>)>,
    body: Vec<u8>,
}

impl PartialMessage {
    pub fn new(Publish { exchange, routing_key, is_mandatory }: Publish<'_>) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            is_mandatory,
            header: None,
            body: Vec::new(),
        }
    }

    /// The memory that the message will take once it is whole.
    pub fn size_bytes(&self) -> usize {
        self.header.as_ref().map_or(0, |(body_bytes, properties)| body_bytes + properties.len())
    }

    pub fn add(&mut self, frame: Frame<'_>, max_message_bytes: usize) -> Result<(), Exception> {
        match (frame.kind, &self.header) {
            (HEADER, None) => {
                let (size_bytes, properties) = read_header(frame.payload)
                    .ok_or_else(|| FRAME_ERROR.because("a content header is malformed"))?;
                if size_bytes > max_message_bytes as u64 {
                    return Err(too_large(size_bytes, max_message_bytes));
                }
                self.header = Some((size_bytes as usize, properties.into()));
                self.body.reserve_exact(size_bytes as usize);
            }
            (BODY, Some((size_bytes, _)))
                if self.body.len() + frame.payload.len() <= *size_bytes =>
            {
                self.body.extend_from_slice(frame.payload)
            }
            (BODY, Some(_)) => {
                return Err(FRAME_ERROR.because("a body is longer than its content header says"));
            }
            (_, None) => return Err(UNEXPECTED_FRAME.because("expected a content header")),
            (_, Some(_)) => return Err(UNEXPECTED_FRAME.because("expected a content body")),
        }
        Ok(())
    }

    /// The message, once it is whole.
    pub fn message(&self) -> Option<Message<'_>> {
        let (_, properties) =
            self.header.as_ref().filter(|(size_bytes, _)| *size_bytes == self.body.len())?;
        Some(Message {
            exchange: &self.exchange,
            routing_key: &self.routing_key,
            path: &[],
            properties,
            body: &self.body,
        })
    }
}

fn too_large(size_bytes: u64, max_message_bytes: usize) -> Exception {
    PRECONDITION_FAILED.because(format!(
        "message size {size_bytes} is larger than configured max size {max_message_bytes}; split it, or raise max_message_size"
    ))
}
