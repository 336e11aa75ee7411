//! The requests that the broker has, and where their lengths are. `kafka-protocol` allocates whatever a list claims,
//! so each request is walked before it is decoded.

use std::ops::RangeInclusive;

use Field::{Blob, Fixed, List, Since, Text, Until};
use bytes::Buf;
use kafka_protocol::messages::ApiKey;

use crate::model::{ErrorCode, Refusal};

/// In all the lists of a request.
const MAX_ITEMS: usize = 100_000;
/// About what each takes once it is decoded and answered.
pub const ITEM_BYTES: usize = 256;

pub enum Field {
    Fixed(usize),
    Text,
    Blob,
    List(&'static [Field]),
    Since(i16, &'static Field),
    Until(i16, &'static Field),
}

pub struct Api {
    pub api: ApiKey,
    pub versions: RangeInclusive<i16>,
    pub fields: &'static [Field],
}

const fn api(api: ApiKey, versions: RangeInclusive<i16>, fields: &'static [Field]) -> Api {
    Api { api, versions, fields }
}

const NAMES: Field = List(&[Text]);
const NUMBERS: Field = List(&[Fixed(4)]);

/// The low ends stay, since librdkafka tells what a broker can do by exact old versions. No version here has a
/// tagged field that is decoded, and in the compact ones every structure has two fields or more.
#[rustfmt::skip]
pub const APIS: &[Api] = &[
    api(ApiKey::Produce, 3..=8, &[Text, Fixed(6), List(&[Text, List(&[Fixed(4), Blob])])]),
    api(ApiKey::Fetch, 4..=11, &[
        Fixed(17), Since(7, &Fixed(8)),
        List(&[Text, List(&[Fixed(16), Since(5, &Fixed(8)), Since(9, &Fixed(4))])]),
        Since(7, &List(&[Text, NUMBERS])), Since(11, &Text),
    ]),
    api(ApiKey::ListOffsets, 1..=5, &[Fixed(4), Since(2, &Fixed(1)), List(&[Text, List(&[Fixed(12), Since(4, &Fixed(4))])])]),
    api(ApiKey::Metadata, 0..=8, &[NAMES, Since(4, &Fixed(1)), Since(8, &Fixed(2))]),
    api(ApiKey::OffsetCommit, 2..=7, &[
        Text, Fixed(4), Text, Since(7, &Text), Until(4, &Fixed(8)),
        List(&[Text, List(&[Fixed(12), Since(6, &Fixed(4)), Text])]),
    ]),
    api(ApiKey::OffsetFetch, 1..=5, &[Text, List(&[Text, NUMBERS])]),
    api(ApiKey::FindCoordinator, 0..=2, &[Text, Since(1, &Fixed(1))]),
    api(ApiKey::JoinGroup, 0..=5, &[Text, Fixed(4), Since(1, &Fixed(4)), Text, Since(5, &Text), Text, List(&[Text, Blob])]),
    api(ApiKey::Heartbeat, 0..=3, &[Text, Fixed(4), Text, Since(3, &Text)]),
    api(ApiKey::LeaveGroup, 0..=3, &[Text, Until(2, &Text), Since(3, &List(&[Text, Text]))]),
    api(ApiKey::SyncGroup, 0..=3, &[Text, Fixed(4), Text, Since(3, &Text), List(&[Text, Blob])]),
    api(ApiKey::DescribeGroups, 0..=6, &[NAMES, Since(3, &Fixed(1))]),
    api(ApiKey::ListGroups, 0..=5, &[Since(4, &NAMES), Since(5, &NAMES)]),
    api(ApiKey::SaslHandshake, 0..=1, &[Text]),
    api(ApiKey::ApiVersions, 0..=3, &[Since(3, &Text), Since(3, &Text)]),
    api(ApiKey::CreateTopics, 2..=5, &[List(&[Text, Fixed(6), List(&[Fixed(4), NUMBERS]), List(&[Text, Text])]), Fixed(5)]),
    api(ApiKey::DeleteTopics, 1..=3, &[NAMES, Fixed(4)]),
    api(ApiKey::DeleteRecords, 0..=1, &[List(&[Text, List(&[Fixed(12)])]), Fixed(4)]),
    api(ApiKey::InitProducerId, 0..=1, &[Text, Fixed(4)]),
    api(ApiKey::DescribeConfigs, 1..=3, &[List(&[Fixed(1), Text, NAMES]), Fixed(1), Since(3, &Fixed(1))]),
    api(ApiKey::AlterConfigs, 0..=1, &[List(&[Fixed(1), Text, List(&[Text, Text])]), Fixed(1)]),
    api(ApiKey::SaslAuthenticate, 0..=1, &[Blob]),
    api(ApiKey::CreatePartitions, 0..=1, &[List(&[Text, Fixed(4), List(&[NUMBERS])]), Fixed(5)]),
    api(ApiKey::DeleteGroups, 0..=1, &[NAMES]),
    api(ApiKey::IncrementalAlterConfigs, 0..=0, &[List(&[Fixed(1), Text, List(&[Text, Fixed(1), Text])]), Fixed(1)]),
    api(ApiKey::OffsetDelete, 0..=0, &[Text, List(&[Text, NUMBERS])]),
];

struct Walk<'a> {
    rest: &'a [u8],
    version: i16,
    is_compact: bool,
    items: usize,
}

impl Walk<'_> {
    fn varint(&mut self) -> Option<usize> {
        let size_bytes = self.rest.iter().take(4).position(|byte| *byte < 0x80)? + 1;
        Some(
            self.rest
                .split_off(..size_bytes)?
                .iter()
                .rev()
                .fold(0, |high, byte| high << 7 | usize::from(byte & 0x7f)),
        )
    }

    /// Null counts as empty.
    fn length(&mut self, size_bytes: usize) -> Option<usize> {
        if self.is_compact {
            return Some(self.varint()?.saturating_sub(1));
        }
        let length = if size_bytes == 2 {
            self.rest.try_get_i16().ok()?.into()
        } else {
            self.rest.try_get_i32().ok()?
        };
        Some(length.max(0) as usize)
    }

    fn count(&mut self, count: usize) -> Option<usize> {
        self.items += count;
        (self.items <= MAX_ITEMS).then_some(count)
    }

    fn field(&mut self, field: &Field) -> Option<()> {
        let size_bytes = match *field {
            Fixed(size_bytes) => size_bytes,
            Text => self.length(2)?,
            Blob => self.length(4)?,
            List(fields) => {
                let count = self.length(4)?;
                return (0..self.count(count)?).try_for_each(|_| {
                    fields.iter().try_for_each(|field| self.field(field))?;
                    if fields.len() > 1 { self.tags() } else { Some(()) }
                });
            }
            Since(first, field) if self.version >= first => return self.field(field),
            Until(last, field) if self.version <= last => return self.field(field),
            Since(..) | Until(..) => 0,
        };
        self.rest.split_off(..size_bytes).map(drop)
    }

    fn tags(&mut self) -> Option<()> {
        let count = if self.is_compact { self.varint()? } else { 0 };
        (0..self.count(count)?).try_for_each(|_| {
            let (_, size_bytes) = (self.varint()?, self.varint()?);
            self.rest.split_off(..size_bytes).map(drop)
        })
    }
}

impl Api {
    fn is_compact(&self, version: i16) -> bool {
        self.api.request_header_version(version) >= 2
    }

    /// Takes what follows the client's id. Returns the request itself, and how many items it has.
    pub fn check<'a>(&self, version: i16, rest: &'a [u8]) -> Result<(&'a [u8], usize), Refusal> {
        let mut walk = Walk { rest, version, is_compact: self.is_compact(version), items: 0 };
        let body = walk.tags().map(|()| walk.rest);
        let is_whole =
            self.fields.iter().try_for_each(|field| walk.field(field)).and_then(|()| walk.tags());
        match is_whole.and(body) {
            Some(body) => Ok((&body[..body.len() - walk.rest.len()], walk.items)),
            None if walk.items > MAX_ITEMS => {
                let message = format!(
                    "the lists of a {:?} request claim over {MAX_ITEMS} items; ask for fewer at once",
                    self.api
                );
                Err(Refusal::new(ErrorCode::TooLarge, message))
            }
            None => Err(Refusal::malformed(format!(
                "a {:?} request claims more bytes than it has",
                self.api
            ))),
        }
    }
}

#[cfg(test)]
pub mod examples {
    use bytes::BufMut;
    use kafka_protocol::messages::*;
    use kafka_protocol::protocol::Decodable;

    use super::*;
    use crate::protocol::kafka::Frame;

    /// Every list has two items, and every text is `t`.
    fn put(out: &mut Vec<u8>, field: &Field, version: i16, is_compact: bool) {
        let mut length = |length: u64, size_bytes| {
            if is_compact { out.push(length as u8 + 1) } else { out.put_uint(length, size_bytes) }
        };
        match *field {
            Fixed(size_bytes) => out.put_bytes(0, size_bytes),
            Text | Blob => {
                length(1, if matches!(field, Text) { 2 } else { 4 });
                out.push(b't');
            }
            List(fields) => {
                length(2, 4);
                for _ in 0..2 {
                    fields.iter().for_each(|field| put(out, field, version, is_compact));
                    out.put_bytes(0, usize::from(is_compact && fields.len() > 1));
                }
            }
            Since(first, field) if version >= first => put(out, field, version, is_compact),
            Until(last, field) if version <= last => put(out, field, version, is_compact),
            Since(..) | Until(..) => {}
        }
    }

    pub fn frame(api: &Api, version: i16) -> Vec<u8> {
        let (mut out, is_compact) = (vec![0; 4], api.is_compact(version));
        [api.api as i16, version, 0, 7, -1].into_iter().for_each(|half| out.put_i16(half));
        out.put_bytes(0, is_compact.into());
        api.fields.iter().for_each(|field| put(&mut out, field, version, is_compact));
        out.put_bytes(0, is_compact.into());
        out
    }

    /// How many bytes the decoder leaves.
    pub fn decode(frame: &Frame) -> Option<usize> {
        let mut body = frame.body.clone();
        macro_rules! requests {
            ($($request:ident)*) => {$(
                if stringify!($request) == format!("{:?}Request", frame.head.api) {
                    return $request::decode(&mut body, frame.head.version).ok().map(|_| body.len());
                }
            )*};
        }
        requests! {
            ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
            FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest SyncGroupRequest
            DescribeGroupsRequest ListGroupsRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
            DeleteTopicsRequest DeleteRecordsRequest InitProducerIdRequest DescribeConfigsRequest AlterConfigsRequest
            SaslAuthenticateRequest CreatePartitionsRequest DeleteGroupsRequest IncrementalAlterConfigsRequest
            OffsetDeleteRequest
        }
        panic!("{:?} has no decoder here", frame.head.api)
    }
}
