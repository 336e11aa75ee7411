//! The properties that record a dead letter's reason and origin, and the detection of dead-letter
//! loops.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::batch::MessageView;
use crate::types::name::MAX_NAME_BYTES;
use crate::types::{Offset, ProducerId, TopicName, key_hash};

pub const PREFIX: &str = "geminga.dead.";
pub const REASON: &str = "geminga.dead.reason";
pub const TOPIC: &str = "geminga.dead.topic";
pub const SUBSCRIPTION: &str = "geminga.dead.subscription";
const OFFSET: &str = "geminga.dead.offset";
const DELIVERIES: &str = "geminga.dead.deliveries";
const COUNT: &str = "geminga.dead.count";
const PATH: &str = "geminga.dead.path";
/// The message's schema version in its source topic.
const SCHEMA: &str = "geminga.dead.schema";
/// A hash of the topic that a dead letter with a path was written to.
const PATH_END: &str = "geminga.dead.path_end";
const PATH_STEP_BYTES: usize = 8;
/// A longer path counts as a loop, which bounds the property's size.
const MAX_PATH_STEPS: usize = 128;
const DEFAULT_TOPIC_SUFFIX: &str = "-DLQ";

/// Why a message was dead-lettered. The numbers are stored in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected = 0,
    DeliveryLimit = 1,
    Expired = 2,
    Overflow = 3,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Rejected, Self::DeliveryLimit, Self::Expired, Self::Overflow];

    /// Whether a consumer has failed on the message, rather than the message having waited too
    /// long.
    pub fn is_consumer_failure(self) -> bool {
        matches!(self, Self::Rejected | Self::DeliveryLimit)
    }

    pub fn name(self) -> &'static str {
        ["rejected", "delivery-limit", "expired", "overflow"][self as usize]
    }
}

/// The default dead-letter topic: `TOPIC-SUBSCRIPTION-DLQ`, in the topic's namespace. A slash
/// becomes an underscore. An overlong name is truncated and gets a hash of the full name, to stay
/// distinct.
pub fn default_topic(topic: &TopicName, subscription: &str) -> TopicName {
    let mut local = format!("{}-{subscription}", topic.whole().local()).replace('/', "_");
    let room_bytes = MAX_NAME_BYTES - DEFAULT_TOPIC_SUFFIX.len();
    if local.len() > room_bytes {
        let hash = format!("-{}", mark(&local));
        local.truncate(local.floor_char_boundary(room_bytes - hash.len()));
        local += &hash;
    }
    TopicName::bound(topic.namespace(), true, &(local + DEFAULT_TOPIC_SUFFIX))
}

fn mark(name: &str) -> String {
    format!("{:08x}", key_hash(name.as_bytes()))
}

/// Hashes a topic's name. A topic and all its partitions have the same hash.
fn topic_mark(name: &str) -> String {
    name.parse().map_or_else(|_| mark(name), |topic: TopicName| mark(&topic.whole().to_string()))
}

/// Where and why a message is being dead-lettered.
pub struct DeadLetterOrigin<'a> {
    /// The name of the partition.
    pub topic: &'a str,
    pub subscription: &'a str,
    /// The name of the dead-letter topic.
    pub to: &'a str,
    pub reason: Reason,
    pub deliveries: u32,
}

impl DeadLetterOrigin<'_> {
    /// Returns the dead letter's properties, or `None` if the message is in a dead-letter loop.
    /// `writer` is the producer that stored the message in the partition.
    ///
    /// The path lists the partitions that the message has been dead-lettered from since a client
    /// last sent it or failed on it. If the path listed subscriptions instead, a loop through
    /// topics with several subscriptions would copy the message once for every ordering of those
    /// subscriptions.
    pub fn labels(
        &self,
        message: &MessageView<'_>,
        offset: Offset,
        writer: Option<ProducerId>,
    ) -> Option<Vec<(&'static str, String)>> {
        let count: u32 = message.property(COUNT).and_then(|count| count.parse().ok()).unwrap_or(0);
        let mut labels = vec![
            (REASON, self.reason.name().into()),
            (TOPIC, self.topic.into()),
            (SUBSCRIPTION, self.subscription.into()),
            (OFFSET, offset.to_string()),
            (DELIVERIES, self.deliveries.to_string()),
            (COUNT, count.saturating_add(1).to_string()),
        ];
        if !self.reason.is_consumer_failure() {
            let (path, here) = (self.path_so_far(message, writer), mark(self.topic));
            let mut steps = path.as_bytes().chunks(PATH_STEP_BYTES);
            if steps.len() >= MAX_PATH_STEPS || steps.any(|step| step == here.as_bytes()) {
                return None;
            }
            labels.extend([(PATH, format!("{path}{here}")), (PATH_END, topic_mark(self.to))]);
        }
        Some(labels)
    }

    /// Returns the message's path, which counts only on a dead letter that a broker wrote to this
    /// topic. On a message that a client sent, the path is stale.
    fn path_so_far<'m>(&self, message: &MessageView<'m>, writer: Option<ProducerId>) -> &'m str {
        let is_letter = writer.is_some_and(|writer| match writer.is_replica() {
            // Geo-replication sends dead letters and ordinary messages under one producer id.
            true => message.property(PATH_END).is_some_and(|end| end == topic_mark(self.topic)),
            false => writer.is_lasting(),
        });
        message.property(PATH).filter(|_| is_letter).unwrap_or_default()
    }
}

/// Whether a geo-replicated entry may hold a dead letter. The producer id cannot tell, since it is
/// the same for dead letters and ordinary messages. A dead letter's properties are never
/// compressed, so a text search finds them, but it also matches a message that merely contains the
/// text.
pub fn may_be_in(body: &[u8]) -> bool {
    memchr::memmem::find(body, REASON.as_bytes()).is_some()
}

pub fn schema_label(version: &[u8]) -> (&'static str, String) {
    (SCHEMA, BASE64_STANDARD.encode(version))
}

pub fn schema_of(letter: &MessageView<'_>) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(letter.property(SCHEMA)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::batch::put_property;
    use crate::types::PartitionId;

    const WAIT: &str = "persistent://a/b/wait-partition-1";
    const WORK: &str = "persistent://a/b/work";

    /// The properties of the letter that a message with `properties` becomes, unless it is dropped
    /// as a loop.
    fn letter(
        properties: &[u8],
        (topic, to): (&str, &str),
        reason: Reason,
        writer: Option<ProducerId>,
    ) -> Option<Vec<u8>> {
        let origin = DeadLetterOrigin { topic, subscription: "s", to, reason, deliveries: 0 };
        let labels = origin.labels(&MessageView { properties, ..Default::default() }, 0, writer)?;
        let mut encoded = Vec::new();
        labels.iter().for_each(|(name, value)| put_property(&mut encoded, name, value));
        Some(encoded)
    }

    #[test]
    fn only_a_path_that_a_broker_wrote_to_the_topic_stops_a_message() {
        let broker = ProducerId::lasting("letters");
        let replica = ProducerId::replica("other", PartitionId(1));
        let at_work = letter(&[], (WAIT, WORK), Reason::Expired, None).unwrap();
        let to_wait = (WORK, "persistent://a/b/wait");
        let back = letter(&at_work, to_wait, Reason::Overflow, Some(broker)).unwrap();
        for (properties, writer, is_loop) in [
            (&back, Some(broker), true),
            (&back, Some(replica), true),
            (&back, Some(ProducerId(1)), false),
            (&back, None, false),
            // A client of the other cluster has sent it to the wait topic again.
            (&at_work, Some(replica), false),
        ] {
            let next = letter(properties, (WAIT, WORK), Reason::Expired, writer);
            assert_eq!(next.is_none(), is_loop, "{writer:?}");
        }
    }

    #[test]
    fn a_cycle_with_a_consumer_failure_repeats_without_limit() {
        let broker = Some(ProducerId::lasting("letters"));
        for failure in [Reason::Rejected, Reason::DeliveryLimit] {
            let mut properties = Vec::new();
            for _ in 0..500 {
                properties = letter(&properties, (WORK, WAIT), failure, broker).unwrap();
                properties = letter(&properties, (WAIT, WORK), Reason::Expired, broker).unwrap();
            }
            let last = MessageView { properties: &properties, ..Default::default() };
            assert_eq!(last.property(COUNT), Some("1000"));
        }
    }

    #[test]
    fn every_topic_and_subscription_has_a_valid_default_topic() {
        let name = |topic: &str, subscription: &str| {
            let found = default_topic(&topic.parse().unwrap(), subscription);
            assert_eq!(found.to_string().parse(), Ok(found.clone()));
            found.to_string()
        };
        assert_eq!(name("a/b/jobs-partition-3", "eu/1"), "persistent://a/b/jobs-eu_1-DLQ");
        let long = "é".repeat(MAX_NAME_BYTES / 2);
        assert_ne!(name(&long, &format!("{long}a")), name(&long, &format!("{long}b")));
    }
}
