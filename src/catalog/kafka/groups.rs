//! A group's settings, under Kafka's names and with Kafka's defaults, and the topics of a share group.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::catalog::topic_config::{Definition, Kind};
use crate::coordinator::{GroupType, MemberTimes};
use crate::types::Refusal;
use crate::types::error::quoted;

const HOUR_MS: i32 = 3_600_000;
const HEARTBEAT: Kind = Kind::Int(500, HOUR_MS / 4);
const SESSION: Kind = Kind::Int(6000, HOUR_MS / 2);

pub static GROUP_SETTINGS: [Definition; 7] = [
    Definition { name: "consumer.heartbeat.interval.ms", kind: HEARTBEAT, default: "5000" },
    Definition { name: "consumer.session.timeout.ms", kind: SESSION, default: "45000" },
    Definition {
        name: "share.auto.offset.reset",
        kind: Kind::OneOf(&["latest", "earliest"]),
        default: "latest",
    },
    Definition { name: "share.heartbeat.interval.ms", kind: HEARTBEAT, default: "5000" },
    Definition {
        name: "share.isolation.level",
        kind: Kind::OneOf(&["read_committed"]),
        default: "read_committed",
    },
    Definition {
        name: "share.record.lock.duration.ms",
        kind: Kind::Int(1000, 24 * HOUR_MS),
        default: "30000",
    },
    Definition { name: "share.session.timeout.ms", kind: SESSION, default: "45000" },
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupRecord {
    pub settings: BTreeMap<String, String>,
    /// Whether this is a share group, which has a subscription on each of its `topics`.
    pub is_share: bool,
    pub topics: BTreeSet<String>,
}

impl GroupRecord {
    pub(super) const NONE: Self =
        Self { settings: BTreeMap::new(), is_share: false, topics: BTreeSet::new() };

    fn value(&self, name: &str) -> &str {
        let default = || {
            GROUP_SETTINGS.iter().find(|known| known.name == name).map_or("", |known| known.default)
        };
        self.settings.get(name).map_or_else(default, String::as_str)
    }

    fn millis(&self, name: &str) -> u64 {
        self.value(name).parse().unwrap_or_default()
    }

    pub fn member_times(&self, kind: GroupType) -> MemberTimes {
        let (session, heartbeat) = match kind {
            GroupType::Share => ("share.session.timeout.ms", "share.heartbeat.interval.ms"),
            _ => ("consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"),
        };
        MemberTimes {
            session_timeout_ms: self.millis(session),
            heartbeat_interval_ms: self.millis(heartbeat),
        }
    }

    pub fn lock_ms(&self) -> u32 {
        self.millis("share.record.lock.duration.ms") as u32
    }

    pub fn starts_at_earliest(&self) -> bool {
        self.value("share.auto.offset.reset") == "earliest"
    }

    pub(super) fn configure(
        &mut self,
        edits: Vec<(String, Option<String>)>,
    ) -> Result<(), Refusal> {
        for (name, value) in edits {
            let Some(value) = value else {
                self.settings.remove(&name);
                continue;
            };
            let known = GROUP_SETTINGS.iter().find(|known| known.name == name);
            let known = known.ok_or_else(|| {
                Refusal::bad_setting(format!("a group has no setting {}", quoted(&name)))
            })?;
            self.settings.insert(name, known.normalize(&value).map_err(Refusal::bad_setting)?);
        }
        let times = [GroupType::Consumer, GroupType::Share].map(|kind| self.member_times(kind));
        if times.iter().any(|times| times.session_timeout_ms <= times.heartbeat_interval_ms) {
            return Err(Refusal::bad_setting(
                "a group's session timeout must be longer than its heartbeat interval",
            ));
        }
        Ok(())
    }
}
