//! The topic settings that Kafka 4.2 has: their names, their defaults and the values that each
//! takes.

pub const CLEANUP_POLICY: &str = "cleanup.policy";
pub const COMPRESSION_TYPE: &str = "compression.type";
pub const DELETE_RETENTION_MS: &str = "delete.retention.ms";
pub const MAX_COMPACTION_LAG_MS: &str = "max.compaction.lag.ms";
pub const MAX_MESSAGE_BYTES: &str = "max.message.bytes";
pub const MIN_COMPACTION_LAG_MS: &str = "min.compaction.lag.ms";
pub const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";
pub const UNCLEAN_ELECTIONS: &str = "unclean.leader.election.enable";
pub const REMOTE_STORAGE_ENABLE: &str = "remote.storage.enable";
pub const RETENTION_BYTES: &str = "retention.bytes";
pub const RETENTION_MS: &str = "retention.ms";
pub const TIMESTAMP_AFTER_MAX_MS: &str = "message.timestamp.after.max.ms";
pub const TIMESTAMP_BEFORE_MAX_MS: &str = "message.timestamp.before.max.ms";
pub const TIMESTAMP_TYPE: &str = "message.timestamp.type";
/// Kafka describes this setting only on a topic that has been given it.
pub const INTERNAL_SEGMENT_BYTES: &str = "internal.segment.bytes";

const LONG_MAX: &str = "9223372036854775807";
/// The longest value of any setting. Only the lists of replicas can come near it.
const MAX_VALUE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Boolean,
    /// A 32-bit integer, with its minimum and maximum.
    Int(i32, i32),
    /// A 64-bit integer, with its minimum.
    Long(i64),
    /// A number from 0 to 1.
    Ratio,
    /// A level from 1 to 9, or -1 for the default.
    GzipLevel,
    OneOf(&'static [&'static str]),
    ListOf(&'static [&'static str]),
    /// A list of `PARTITION:BROKER`, or `*`.
    Replicas,
}

#[derive(Debug)]
pub struct Definition {
    pub name: &'static str,
    pub kind: Kind,
    /// Retention, the cleanup policy and the size limit take their defaults from the broker
    /// instead.
    pub default: &'static str,
}

const fn define(name: &'static str, kind: Kind, default: &'static str) -> Definition {
    Definition { name, kind, default }
}

const fn at_least(least: i32) -> Kind {
    Kind::Int(least, i32::MAX)
}

const CODECS: &[&str] = &["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"];

pub static DEFINITIONS: [Definition; 34] = [
    define(CLEANUP_POLICY, Kind::ListOf(&["compact", "delete"]), "delete"),
    define("compression.gzip.level", Kind::GzipLevel, "-1"),
    define("compression.lz4.level", Kind::Int(1, 17), "9"),
    define(COMPRESSION_TYPE, Kind::OneOf(CODECS), "producer"),
    define("compression.zstd.level", Kind::Int(-131_072, 22), "3"),
    define(DELETE_RETENTION_MS, Kind::Long(0), "86400000"),
    define("file.delete.delay.ms", Kind::Long(0), "60000"),
    define("flush.messages", Kind::Long(1), LONG_MAX),
    define("flush.ms", Kind::Long(0), LONG_MAX),
    define("follower.replication.throttled.replicas", Kind::Replicas, ""),
    define("index.interval.bytes", at_least(0), "4096"),
    define(INTERNAL_SEGMENT_BYTES, at_least(i32::MIN), ""),
    define("leader.replication.throttled.replicas", Kind::Replicas, ""),
    define("local.retention.bytes", Kind::Long(-2), "-2"),
    define("local.retention.ms", Kind::Long(-2), "-2"),
    define(MAX_COMPACTION_LAG_MS, Kind::Long(1), LONG_MAX),
    define(MAX_MESSAGE_BYTES, at_least(0), ""),
    define(TIMESTAMP_AFTER_MAX_MS, Kind::Long(0), "3600000"),
    define(TIMESTAMP_BEFORE_MAX_MS, Kind::Long(0), LONG_MAX),
    define(TIMESTAMP_TYPE, Kind::OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime"),
    define("min.cleanable.dirty.ratio", Kind::Ratio, "0.5"),
    define(MIN_COMPACTION_LAG_MS, Kind::Long(0), "0"),
    define(MIN_INSYNC_REPLICAS, at_least(1), "1"),
    define("preallocate", Kind::Boolean, "false"),
    define("remote.log.copy.disable", Kind::Boolean, "false"),
    define("remote.log.delete.on.disable", Kind::Boolean, "false"),
    define(REMOTE_STORAGE_ENABLE, Kind::Boolean, "false"),
    define(RETENTION_BYTES, Kind::Long(i64::MIN), ""),
    define(RETENTION_MS, Kind::Long(-1), ""),
    define("segment.bytes", at_least(1 << 20), "1073741824"),
    define("segment.index.bytes", at_least(4), "10485760"),
    define("segment.jitter.ms", Kind::Long(0), "0"),
    define("segment.ms", Kind::Long(1), "604800000"),
    define(UNCLEAN_ELECTIONS, Kind::Boolean, "false"),
];

/// The items of a list, without the spaces around them.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn is_replica(item: &str) -> bool {
    item.split_once(':').is_some_and(|(partition, broker)| {
        partition.parse::<u32>().is_ok() && broker.parse::<u32>().is_ok()
    })
}

impl Definition {
    pub fn named(name: &str) -> Option<&'static Self> {
        DEFINITIONS.iter().find(|definition| definition.name == name)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.kind, Kind::ListOf(_) | Kind::Replicas)
    }

    /// Checks a value, and returns it in the form in which it is stored and described.
    pub fn normalize(&self, value: &str) -> Result<String, String> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!("{} may have up to {MAX_VALUE_BYTES} bytes", self.name));
        }
        let value = value.trim();
        let number_within = |least: i64, most: i64| {
            let number = value.parse::<i64>().ok().filter(|number| (least..=most).contains(number));
            number.map(|number| number.to_string())
        };
        let normal = match self.kind {
            Kind::Boolean => value.to_lowercase().parse::<bool>().ok().map(|on| on.to_string()),
            Kind::Int(least, most) => number_within(least.into(), most.into()),
            Kind::Long(least) => number_within(least, i64::MAX),
            Kind::GzipLevel => number_within(1, 9).or_else(|| number_within(-1, -1)),
            Kind::Ratio => {
                let ratio = value.parse::<f64>().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
                ratio.map(|ratio| format!("{ratio:?}"))
            }
            Kind::OneOf(words) => words.contains(&value).then(|| value.to_owned()),
            Kind::ListOf(words) => distinct(value, |item| words.contains(&item)),
            Kind::Replicas => distinct(value, |item| value == "*" || is_replica(item)),
        };
        normal.ok_or_else(|| format!("{} must be {}", self.name, self.expected()))
    }

    fn expected(&self) -> String {
        match self.kind {
            Kind::Boolean => "true or false".into(),
            Kind::Int(least, most) => format!("a whole number from {least} to {most}"),
            Kind::Long(i64::MIN) => "a whole number".into(),
            Kind::Long(least) => format!("a whole number of at least {least}"),
            Kind::GzipLevel => "a whole number from 1 to 9, or -1".into(),
            Kind::Ratio => "a number from 0 to 1".into(),
            Kind::OneOf(words) => format!("one of {}", words.join(", ")),
            Kind::ListOf(words) => format!("a list of {}", words.join(" and ")),
            Kind::Replicas => "a list of PARTITION:BROKER, or *".into(),
        }
    }
}

/// The list with each item once, or `None` if one of them is not valid.
fn distinct(list: &str, is_valid: impl Fn(&str) -> bool) -> Option<String> {
    let mut seen = std::collections::HashSet::new();
    let kept: Vec<_> = items(list).filter(|item| seen.insert(*item)).collect();
    kept.iter().all(|item| is_valid(item)).then(|| kept.join(","))
}
