//! A connection's published messages: their checks, their returns and confirms, and blocking.

use bytes::{BufMut, BytesMut};

use super::REPLY_TO;
use super::channel::{Channel, Channels, Mode};
use super::exception::{Exception, FRAME_ERROR, NO_ROUTE, PRECONDITION_FAILED};
use super::frames::{ContentWriter, put_method, put_plain};
use super::handshake::Terms;
use super::methods::{BASIC_RETURN, CONNECTION_BLOCKED, CONNECTION_UNBLOCKED};
use super::routes::Routes;
use super::send_queues::{Gathered, Origin, SendQueues, Settled};
use crate::catalog::queues::{MAX_TIME_MS, QueueOverflow};
use crate::engine::internal::PublishOutcome;
use crate::engine::queue::routed_letters::LetterRouter;
use crate::format::amqp::table::{MAX_SHORT_BYTES, Value, put_short_string};
use crate::format::amqp::{BCC, CC, Message, Outgoing, Properties, Property, routing_keys};
use crate::format::forwarded::ForwardedEntry;
use crate::protocol::session::Context;
use crate::types::{ErrorCode, PartitionId, Refusal};

/// The connection is not read while this much waits to be committed.
const MAX_UNCOMMITTED_BYTES: usize = 4 << 20;
/// The client is told that it is blocked once a message has waited for this long.
const BLOCKED_MS: u64 = 1000;
/// How often routers are told of the messages that have passed through them.
const REPORT_MS: u64 = 500;
const MAX_ROUTING_KEYS: usize = 1024;

#[derive(Default)]
pub struct Publisher {
    routes: Routes,
    pub queues: SendQueues,
    /// The memory of the channels' pending confirms.
    confirm_bytes: usize,
    is_blocked: bool,
    report_at_ms: u64,
}

fn check<'a>(message: &Message<'a>, terms: &Terms) -> Result<Properties<'a>, Exception> {
    let properties =
        Properties::parse(message.properties).filter(|found| found.headers().is_valid());
    let properties = properties.ok_or_else(|| {
        FRAME_ERROR.because("a message's properties are malformed, or its headers nest too deeply")
    })?;
    let shown = |bytes| String::from_utf8_lossy(bytes).escape_debug().to_string();
    if let Some(text) = properties.get(Property::Expiration)
        && properties.ttl_ms().is_none_or(|ttl_ms| ttl_ms > MAX_TIME_MS)
    {
        let detail = format!(
            "invalid expiration '{}': it must be whole milliseconds, up to ten years",
            shown(text)
        );
        return Err(PRECONDITION_FAILED.because(detail));
    }
    match properties.get(Property::UserId) {
        Some(claimed) if claimed != terms.user_name.as_bytes() => {
            Err(PRECONDITION_FAILED.because(format!(
                "user_id property set to '{}' but authenticated user was '{}'",
                shown(claimed),
                shown(terms.user_name.as_bytes())
            )))
        }
        _ => Ok(properties),
    }
}

/// The keys that the headers add, and whether there is a header that consumers must not get.
fn more_keys<'a>(properties: &Properties<'a>) -> Result<(Vec<&'a [u8]>, bool), Exception> {
    let (mut keys, mut has_hidden) = (Vec::new(), false);
    for field in properties.headers().fields() {
        let Some(name) = [CC, BCC].into_iter().find(|name| name.as_bytes() == field.name) else {
            continue;
        };
        keys.extend(routing_keys(properties, name).take(MAX_ROUTING_KEYS + 1));
        has_hidden |= name == BCC;
        let is_valid =
            keys.len() <= MAX_ROUTING_KEYS && keys.iter().all(|key| key.len() <= MAX_SHORT_BYTES);
        if !is_valid || !matches!(field.value, Value::Array(_)) {
            let detail = format!(
                "invalid message: the header {name} must be an array of up to {MAX_ROUTING_KEYS} routing keys"
            );
            return Err(PRECONDITION_FAILED.because(detail));
        }
    }
    Ok((keys, has_hidden))
}

/// The properties as they are stored, if they differ from those that were sent.
fn rewritten(
    properties: Properties<'_>,
    has_hidden: bool,
    channel: &Channel,
) -> Result<Option<Vec<u8>>, Exception> {
    let is_direct = properties.get(Property::ReplyTo) == Some(REPLY_TO.as_bytes());
    if !is_direct && !has_hidden {
        return Ok(None);
    }
    let headers = properties.headers().filtered(|name| name != BCC.as_bytes());
    let mut properties = properties;
    if has_hidden {
        properties = properties.with(Property::Headers, Some(&headers));
    }
    if is_direct {
        let (_, queue) = channel
            .reply_to
            .as_ref()
            .ok_or_else(|| PRECONDITION_FAILED.because("fast reply consumer does not exist"))?;
        properties = properties.with(Property::ReplyTo, Some(queue.as_bytes()));
    }
    Ok(Some(properties.encode()))
}

fn delay_ms(properties: &Properties<'_>) -> Option<u64> {
    let delay_ms = match properties.headers().get("x-delay")? {
        Value::Integer(number) => u64::try_from(number).ok()?,
        Value::Float(number) => number as u64,
        Value::Text(text) => str::from_utf8(text).ok()?.parse().ok()?,
        _ => return None,
    };
    (delay_ms > 0).then_some(delay_ms.min(MAX_TIME_MS))
}

fn returned(message: &Message<'_>, channel: u16, terms: &Terms) -> BytesMut {
    let mut writer = ContentWriter::new(channel, terms.max_frame_bytes, 0);
    put_method(&mut writer.tail, channel, BASIC_RETURN, |out| {
        out.put_u16(NO_ROUTE.0);
        [NO_ROUTE.1.as_bytes(), message.exchange, message.routing_key]
            .iter()
            .for_each(|text| put_short_string(out, text));
    });
    writer.put_content(message.properties, message.body, None);
    writer.tail
}

impl Publisher {
    pub fn size_bytes(&self) -> usize {
        self.queues.size_bytes() + self.confirm_bytes
    }

    pub fn is_full(&self) -> bool {
        self.size_bytes() > MAX_UNCOMMITTED_BYTES
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Routes a message, and queues its copies or adds them to the channel's transaction.
    #[inline]
    pub fn publish(
        &mut self,
        (number, channel): (u16, &mut Channel),
        message: Message<'_>,
        is_mandatory: bool,
        terms: &Terms,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let properties = check(&message, terms)?;
        let (more_keys, has_hidden) = more_keys(&properties)?;
        let stored = rewritten(properties, has_hidden, channel)?;
        let message =
            Message { properties: stored.as_deref().unwrap_or(message.properties), ..message };
        message.check_size(cx.settings.max_message_bytes)?;
        let is_delayed = self.routes.find((&message, &properties), &more_keys, terms, cx)?;
        let copies = self.routes.found.len();
        if is_mandatory && copies == 0 {
            let frames = returned(&message, number, terms);
            match &mut channel.mode {
                Mode::Transactions(open) => {
                    open.size_bytes += frames.len();
                    open.returns.extend_from_slice(&frames);
                }
                _ => cx.out.push_answer(frames.freeze()),
            }
        }
        let mut origin = Origin { channel: number, tag: 0 };
        if let Mode::Confirms(confirms) = &mut channel.mode {
            self.confirm_bytes -= confirms.size_bytes();
            origin.tag = confirms.add(copies, number, cx.out.headers());
            self.confirm_bytes += confirms.size_bytes();
        }
        let mut outgoing = Outgoing::new(message, copies);
        outgoing.deliver_at_ms =
            is_delayed.then(|| Some(cx.now.unix_ms + delay_ms(&properties)?)).flatten();
        for index in 0..copies {
            let to = self.routes.found[index];
            let stands_alone = self.routes.overflow(to, cx) != QueueOverflow::DropHead;
            cx.work_bytes += match &mut channel.mode {
                Mode::Transactions(open) => {
                    let size_bytes =
                        open.copies.entry(to).or_default().push(&outgoing, origin, stands_alone);
                    open.size_bytes += size_bytes;
                    size_bytes
                }
                _ => self.queues.push(to, &outgoing, origin, stands_alone),
            };
        }
        Ok(())
    }

    /// Call before a channel's confirms are dropped.
    pub fn forget(&mut self, channel: &Channel) {
        if let Mode::Confirms(confirms) = &channel.mode {
            self.confirm_bytes -= confirms.size_bytes();
        }
    }

    /// Confirms what a round has settled. Returns the channels without confirms that have had a message refused, and
    /// the reason, unless they have asked for that by an overflow rule.
    pub fn handle_outcome(
        &mut self,
        to: PartitionId,
        outcome: PublishOutcome,
        channels: &mut Channels,
        cx: &mut Context<'_>,
    ) -> Option<(Vec<u16>, Refusal)> {
        let overflow = if outcome.refusal.is_some() {
            self.routes.overflow(to, cx)
        } else {
            QueueOverflow::DropHead
        };
        let Settled { stored, refused } = self.queues.handle_outcome(
            to,
            outcome,
            overflow != QueueOverflow::DropHead,
            cx.now.steady_ms,
        );
        self.confirm(&stored, false, channels, cx);
        let (origins, entries, refusal) = refused?;
        self.confirm(&origins, true, channels, cx);
        let has_overflowed = refusal.code == ErrorCode::QuotaExceeded;
        if has_overflowed
            && overflow == QueueOverflow::RejectPublishDlx
            && self.queues.transaction.is_none()
        {
            self.dead_letter(to, &entries, cx);
        }
        let is_told = |origin: &&Origin| {
            let is_transactional =
                |channel: &Channel| matches!(channel.mode, Mode::Transactions(_));
            origin.tag == 0
                && (!has_overflowed || channels.get(&origin.channel).is_some_and(is_transactional))
        };
        let mut numbers =
            Vec::from_iter(origins.iter().filter(is_told).map(|origin| origin.channel));
        numbers.dedup();
        Some((numbers, refusal))
    }

    fn confirm(
        &mut self,
        origins: &[Origin],
        has_failed: bool,
        channels: &mut Channels,
        cx: &mut Context<'_>,
    ) {
        for same in origins.chunk_by(|one, next| one.channel == next.channel) {
            let number = same[0].channel;
            if let Some(Channel { mode: Mode::Confirms(confirms), .. }) = channels.get_mut(&number)
            {
                self.confirm_bytes -= confirms.size_bytes();
                same.iter()
                    .filter(|origin| origin.tag > 0)
                    .for_each(|origin| confirms.settle_copy(origin.tag, has_failed));
                confirms.put_due(number, cx.out.headers());
                self.confirm_bytes += confirms.size_bytes();
            }
        }
    }

    /// Sends refused messages to their queue's dead-letter exchange. Their publisher has had a nack, so a letter that
    /// cannot be routed loses nothing.
    fn dead_letter(
        &mut self,
        queue: PartitionId,
        entries: &[ForwardedEntry],
        cx: &Context<'_>,
    ) -> Option<()> {
        let exchange = cx.catalog.dead_letter_exchange(queue)?;
        let mut router =
            LetterRouter::new(exchange, cx.driver.directory().0, queue, cx.now.unix_ms).ok()?;
        entries.iter().try_for_each(|entry| router.add_refused(entry)).ok()?;
        router
            .finish()
            .into_iter()
            .for_each(|(to, letters)| self.queues.append(to, Gathered::of_entries(letters)));
        Some(())
    }

    pub fn has_timed_work(&self) -> bool {
        !self.queues.is_empty() || self.is_blocked || self.routes.has_uncounted()
    }

    pub fn handle_timeout(&mut self, terms: &Terms, cx: &mut Context<'_>) {
        let reason = self.queues.retry(cx.now.steady_ms.saturating_sub(BLOCKED_MS), cx);
        if std::mem::replace(&mut self.is_blocked, reason.is_some()) != self.is_blocked
            && terms.takes_blocking
        {
            match reason {
                Some(why) => put_method(cx.out.headers(), 0, CONNECTION_BLOCKED, |out| {
                    put_short_string(
                        out,
                        &why.as_bytes()[..why.floor_char_boundary(MAX_SHORT_BYTES)],
                    )
                }),
                None => put_plain(cx.out, 0, CONNECTION_UNBLOCKED),
            }
        }
        if self.report_at_ms <= cx.now.steady_ms {
            self.report_at_ms = cx.now.steady_ms + REPORT_MS;
            self.routes.report(cx);
        }
    }

    /// Call when the connection has ended.
    pub fn finish(&mut self, cx: &mut Context<'_>) {
        self.queues.send_rest(cx);
        self.routes.report(cx);
    }
}
