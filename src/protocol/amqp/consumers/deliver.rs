//! Writes a delivery's messages as frames.

use bytes::BufMut;

use super::super::frames::{ContentWriter, put_method};
use super::super::methods::{BASIC_DELIVER, BASIC_GET, reply_to};
use super::consumer::Consumer;
use crate::catalog::queues::QueueType;
use crate::engine::Delivery;
use crate::format::amqp::table::{Value, put_field, put_short_string};
use crate::format::amqp::{Message, Property, from_sliceable};
use crate::format::batch::MessageView;

fn with_header(message: &Message<'_>, name: &str, number: u64) -> Vec<u8> {
    let properties = message.parsed_properties();
    let mut headers = properties.headers().filtered(|own| own != name.as_bytes());
    put_field(&mut headers, name, Value::Integer(number as i64));
    properties.with(Property::Headers, Some(&headers)).encode()
}

/// Writes the delivery's messages under the tags from `first_tag` on. `ready` is given for a reply to `basic.get`, and
/// is the number of messages that are left.
pub fn frames(
    consumer: &Consumer,
    delivery: &Delivery,
    first_tag: u64,
    ready: Option<u32>,
    max_frame_bytes: usize,
) -> ContentWriter {
    let count = delivery.count as usize;
    let capacity_bytes =
        ContentWriter::capacity_for(count, delivery.body.len()) + count * consumer.tag.len();
    let mut writer = ContentWriter::new(consumer.channel, max_frame_bytes, capacity_bytes);
    let is_redelivered =
        !consumer.is_stream() && (delivery.redelivery_count > 0 || delivery.is_recovered);
    let (mut rest, mut converted) = (&delivery.body[..], Vec::new());
    for index in 0..u64::from(delivery.count) {
        let framed = MessageView::take(&mut rest).unwrap_or_default();
        let message = from_sliceable(delivery.layout, &framed, &mut converted);
        let method = if ready.is_some() { reply_to(BASIC_GET) } else { BASIC_DELIVER };
        put_method(&mut writer.tail, consumer.channel, method, |out| {
            if ready.is_none() {
                put_short_string(out, consumer.tag.as_bytes());
            }
            out.put_u64(first_tag + index);
            out.put_u8(is_redelivered.into());
            put_short_string(out, message.exchange);
            put_short_string(out, message.routing_key);
            ready.inspect(|count| out.put_u32(*count));
        });
        let changed = match consumer.kind {
            QueueType::Stream => {
                Some(with_header(&message, "x-stream-offset", delivery.first_offset + index))
            }
            QueueType::Quorum if delivery.redelivery_count > 0 => {
                Some(with_header(&message, "x-delivery-count", delivery.redelivery_count.into()))
            }
            QueueType::Classic | QueueType::Quorum => None,
        };
        writer.put_content(
            changed.as_deref().unwrap_or(message.properties),
            message.body,
            Some(&delivery.body),
        );
    }
    writer
}
