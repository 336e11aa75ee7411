//! The properties that say why a message is a dead letter and where it is from, and what stops a loop of them.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::batch::MessageView;
use super::{Offset, key_hash};

pub const PREFIX: &str = "geminga.dead.";
const REASON: &str = "geminga.dead.reason";
pub const TOPIC: &str = "geminga.dead.topic";
pub const SUBSCRIPTION: &str = "geminga.dead.subscription";
const OFFSET: &str = "geminga.dead.offset";
const DELIVERIES: &str = "geminga.dead.deliveries";
const COUNT: &str = "geminga.dead.count";
const PATH: &str = "geminga.dead.path";
/// The version of its schema, which means something only in the topic that it is from.
const SCHEMA: &str = "geminga.dead.schema";
/// How often one message can become a dead letter.
const MAX_COUNT: u32 = 32;
const PATH_STEP_BYTES: usize = 8;

/// The numbers are in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected = 0,
    DeliveryLimit = 1,
    Expired = 2,
    Overflow = 3,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Rejected, Self::DeliveryLimit, Self::Expired, Self::Overflow];

    fn name(self) -> &'static str {
        ["rejected", "delivery-limit", "expired", "overflow"][self as usize]
    }
}

pub struct Death<'a> {
    /// The name of the partition.
    pub topic: &'a str,
    pub subscription: &'a str,
    pub reason: Reason,
    pub deliveries: u32,
}

impl Death<'_> {
    /// The properties for the letter, or `None` if the message is going round in a loop.
    ///
    /// Its path lists the partitions that it has left since a consumer last had a part in that. By subscription,
    /// a loop through topics that have several would multiply it by every order of them.
    pub fn labels(
        &self,
        message: &MessageView<'_>,
        offset: Offset,
    ) -> Option<Vec<(&'static str, String)>> {
        let count: u32 = message.property(COUNT).and_then(|count| count.parse().ok()).unwrap_or(0);
        let here = format!("{:08x}", key_hash(self.topic.as_bytes()));
        let before = message
            .property(PATH)
            .filter(|path| path.len() <= PATH_STEP_BYTES * MAX_COUNT as usize);
        let path = match (self.reason, before.unwrap_or_default()) {
            _ if count >= MAX_COUNT => return None,
            (Reason::Rejected | Reason::DeliveryLimit, _) => None,
            (_, path)
                if path.as_bytes().chunks(PATH_STEP_BYTES).any(|step| step == here.as_bytes()) =>
            {
                return None;
            }
            (_, path) => Some((PATH, format!("{path}{here}"))),
        };
        let labels = [
            (REASON, self.reason.name().into()),
            (TOPIC, self.topic.into()),
            (SUBSCRIPTION, self.subscription.into()),
            (OFFSET, offset.to_string()),
            (DELIVERIES, self.deliveries.to_string()),
            (COUNT, (count + 1).to_string()),
        ];
        Some(labels.into_iter().chain(path).collect())
    }
}

pub fn schema_label(version: &[u8]) -> (&'static str, String) {
    (SCHEMA, BASE64_STANDARD.encode(version))
}

pub fn schema_of(letter: &MessageView<'_>) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(letter.property(SCHEMA)?).ok()
}
