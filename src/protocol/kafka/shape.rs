//! The requests that the broker serves, and where their length fields are. `kafka-protocol`
//! allocates whatever size a list claims, so each request is walked and checked before it is
//! decoded.

use std::ops::RangeInclusive;

use Field::{
    Blob, Fixed, List, Nullable, Since, Struct, Tagged, Text, TopicId, Unread, Until, Values,
};
use bytes::Buf;
use kafka_protocol::messages::ApiKey;

use crate::types::{ErrorCode, Refusal};

/// The limit on the items in all the lists of one request.
pub const MAX_ITEMS: usize = 100_000;
/// The approximate memory of one item once it is decoded and answered.
pub const ITEM_BYTES: usize = 256;
pub const ID_BYTES: usize = 16;

pub enum Field {
    Fixed(usize),
    Text,
    Blob,
    /// The id that later versions have in place of a topic's name.
    TopicId,
    /// Bytes that the decoder does not know, and that the broker does not need.
    Unread(usize),
    Struct(&'static [Field]),
    /// A structure after a byte that says whether it is there.
    Nullable(&'static [Field]),
    /// A list of structures. In a compact version, each ends with its tagged fields.
    List(&'static [Field]),
    /// A list of plain values.
    Values(&'static Field),
    /// A tagged field that the decoder reads without looking at its stated size, so that size must
    /// be true.
    Tagged(usize, &'static Field),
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

const NAMES: Field = Values(&Text);
const ACL: &[Field] = &[Fixed(1), Text, Fixed(1), Text, Text, Fixed(2)];
const ACKNOWLEDGED: Field =
    List(&[Fixed(ID_BYTES), List(&[Fixed(4), List(&[Fixed(16), Values(&Fixed(1))])])]);
const NUMBERS: Field = Values(&Fixed(4));

/// The versions are those of Kafka 4.2, without those that only brokers send.
#[rustfmt::skip]
pub const APIS: &[Api] = &[
    api(ApiKey::Produce, 3..=13, &[
        Text, Fixed(6), List(&[Until(12, &Text), Since(13, &TopicId), List(&[Fixed(4), Blob])]),
    ]),
    api(ApiKey::Fetch, 4..=18, &[
        Until(14, &Fixed(4)), Fixed(13), Since(7, &Fixed(8)),
        List(&[Until(12, &Text), Since(13, &TopicId), List(&[
            Fixed(16), Since(5, &Fixed(8)), Since(9, &Fixed(4)), Since(12, &Fixed(4)),
            Tagged(0, &Fixed(ID_BYTES)), Tagged(1, &Fixed(8)),
        ])]),
        Since(7, &List(&[Until(12, &Text), Since(13, &TopicId), NUMBERS])), Since(11, &Text),
        Tagged(0, &Text), Tagged(1, &Struct(&[Fixed(12)])),
    ]),
    api(ApiKey::ListOffsets, 1..=11, &[
        Fixed(4), Since(2, &Fixed(1)), List(&[Text, List(&[Fixed(12), Since(4, &Fixed(4))])]), Since(10, &Fixed(4)),
    ]),
    api(ApiKey::Metadata, 0..=13, &[
        List(&[Since(10, &TopicId), Text]), Since(4, &Fixed(1)), Since(8, &Until(10, &Fixed(1))), Since(8, &Fixed(1)),
    ]),
    api(ApiKey::OffsetCommit, 2..=10, &[
        Text, Fixed(4), Text, Since(7, &Text), Until(4, &Fixed(8)),
        List(&[Until(9, &Text), Since(10, &TopicId), List(&[Fixed(12), Since(6, &Fixed(4)), Text])]),
    ]),
    api(ApiKey::OffsetFetch, 1..=10, &[
        Until(7, &Text), Until(7, &List(&[Text, NUMBERS])),
        Since(8, &List(&[
            Text, Since(9, &Text), Since(9, &Fixed(4)), List(&[Until(9, &Text), Since(10, &TopicId), NUMBERS]),
        ])),
        Since(7, &Fixed(1)),
    ]),
    api(ApiKey::FindCoordinator, 0..=6, &[Until(3, &Text), Since(1, &Fixed(1)), Since(4, &NAMES)]),
    api(ApiKey::JoinGroup, 0..=9, &[
        Text, Fixed(4), Since(1, &Fixed(4)), Text, Since(5, &Text), Text, List(&[Text, Blob]), Since(8, &Text),
    ]),
    api(ApiKey::Heartbeat, 0..=4, &[Text, Fixed(4), Text, Since(3, &Text)]),
    api(ApiKey::LeaveGroup, 0..=5, &[Text, Until(2, &Text), Since(3, &List(&[Text, Text, Since(5, &Text)]))]),
    api(ApiKey::SyncGroup, 0..=5, &[
        Text, Fixed(4), Text, Since(3, &Text), Since(5, &Text), Since(5, &Text), List(&[Text, Blob]),
    ]),
    api(ApiKey::DescribeGroups, 0..=6, &[NAMES, Since(3, &Fixed(1))]),
    api(ApiKey::ListGroups, 0..=5, &[Since(4, &NAMES), Since(5, &NAMES)]),
    api(ApiKey::SaslHandshake, 0..=1, &[Text]),
    api(ApiKey::ApiVersions, 0..=4, &[Since(3, &Text), Since(3, &Text)]),
    api(ApiKey::CreateTopics, 2..=7, &[List(&[Text, Fixed(6), List(&[Fixed(4), NUMBERS]), List(&[Text, Text])]), Fixed(5)]),
    api(ApiKey::DeleteTopics, 1..=6, &[Until(5, &NAMES), Since(6, &List(&[Text, TopicId])), Fixed(4)]),
    api(ApiKey::DeleteRecords, 0..=2, &[List(&[Text, List(&[Fixed(12)])]), Fixed(4)]),
    api(ApiKey::InitProducerId, 0..=5, &[Text, Fixed(4), Since(3, &Fixed(10))]),
    api(ApiKey::AddPartitionsToTxn, 0..=3, &[Text, Fixed(10), List(&[Text, NUMBERS])]),
    api(ApiKey::AddOffsetsToTxn, 0..=4, &[Text, Fixed(10), Text]),
    api(ApiKey::EndTxn, 0..=5, &[Text, Fixed(11)]),
    api(ApiKey::TxnOffsetCommit, 0..=5, &[
        Text, Text, Fixed(10), Since(3, &Fixed(4)), Since(3, &Text), Since(3, &Text),
        List(&[Text, List(&[Fixed(12), Since(2, &Fixed(4)), Text])]),
    ]),
    api(ApiKey::DescribeConfigs, 1..=4, &[List(&[Fixed(1), Text, NAMES]), Fixed(1), Since(3, &Fixed(1))]),
    api(ApiKey::AlterConfigs, 0..=2, &[List(&[Fixed(1), Text, List(&[Text, Text])]), Fixed(1)]),
    api(ApiKey::SaslAuthenticate, 0..=2, &[Blob]),
    api(ApiKey::CreatePartitions, 0..=3, &[List(&[Text, Fixed(4), List(&[NUMBERS])]), Fixed(5)]),
    api(ApiKey::DeleteGroups, 0..=2, &[NAMES]),
    api(ApiKey::IncrementalAlterConfigs, 0..=1, &[List(&[Fixed(1), Text, List(&[Text, Fixed(1), Text])]), Fixed(1)]),
    api(ApiKey::OffsetDelete, 0..=0, &[Text, List(&[Text, NUMBERS])]),
    api(ApiKey::DescribeUserScramCredentials, 0..=0, &[List(&[Text])]),
    api(ApiKey::AlterUserScramCredentials, 0..=0, &[List(&[Text, Fixed(1)]), List(&[Text, Fixed(5), Blob, Blob])]),
    api(ApiKey::DescribeCluster, 0..=2, &[Fixed(1), Since(1, &Fixed(1)), Since(2, &Fixed(1))]),
    api(ApiKey::DescribeProducers, 0..=0, &[List(&[Text, NUMBERS])]),
    api(ApiKey::DescribeTransactions, 0..=0, &[NAMES]),
    api(ApiKey::ListTransactions, 0..=2, &[NAMES, Values(&Fixed(8)), Since(1, &Fixed(8)), Since(2, &Text)]),
    api(ApiKey::ConsumerGroupHeartbeat, 0..=1, &[
        Text, Text, Fixed(4), Text, Text, Fixed(4), NAMES, Since(1, &Text), Text, List(&[TopicId, NUMBERS]),
    ]),
    api(ApiKey::ConsumerGroupDescribe, 0..=1, &[NAMES, Fixed(1)]),
    api(ApiKey::ShareGroupHeartbeat, 1..=1, &[Text, Text, Fixed(4), Text, NAMES]),
    api(ApiKey::ShareGroupDescribe, 1..=1, &[NAMES, Fixed(1)]),
    api(ApiKey::ShareFetch, 1..=2, &[
        Text, Text, Fixed(24), Since(2, &Unread(2)), ACKNOWLEDGED, List(&[Fixed(ID_BYTES), NUMBERS]),
    ]),
    api(ApiKey::ShareAcknowledge, 1..=2, &[Text, Text, Fixed(4), Since(2, &Unread(1)), ACKNOWLEDGED]),
    api(ApiKey::DescribeShareGroupOffsets, 0..=1, &[List(&[Text, List(&[Text, NUMBERS])])]),
    api(ApiKey::AlterShareGroupOffsets, 0..=0, &[Text, List(&[Text, List(&[Fixed(12)])])]),
    api(ApiKey::DeleteShareGroupOffsets, 0..=0, &[Text, List(&[Text])]),
    api(ApiKey::DescribeAcls, 1..=3, ACL),
    api(ApiKey::CreateAcls, 1..=3, &[List(ACL)]),
    api(ApiKey::DeleteAcls, 1..=3, &[List(ACL)]),
    api(ApiKey::DescribeClientQuotas, 0..=1, &[List(&[Text, Fixed(1), Text]), Fixed(1)]),
    api(ApiKey::AlterClientQuotas, 0..=1, &[List(&[List(&[Text, Text]), List(&[Text, Fixed(9)])]), Fixed(1)]),
    api(ApiKey::DescribeLogDirs, 1..=4, &[List(&[Text, NUMBERS])]),
    api(ApiKey::ListPartitionReassignments, 0..=0, &[Fixed(4), List(&[Text, NUMBERS])]),
    api(ApiKey::DescribeTopicPartitions, 0..=0, &[List(&[Text]), Fixed(4), Nullable(&[Text, Fixed(4)])]),
    api(ApiKey::ListConfigResources, 0..=1, &[Since(1, &Values(&Fixed(1)))]),
];

/// A cursor over a request. Each method returns `None` if the bytes end too soon or the lists are
/// too long.
pub(super) struct Walk<'a> {
    pub rest: &'a [u8],
    pub items: usize,
    version: i16,
    is_compact: bool,
    /// The number of bytes remaining at each topic id and each unread field, and its size, if the caller asked to record
    /// them.
    ids: Option<Vec<(usize, usize)>>,
}

impl<'a> Walk<'a> {
    pub fn new(api: ApiKey, version: i16, rest: &'a [u8]) -> Self {
        let is_compact = api.request_header_version(version) >= 2;
        Self { rest, items: 0, version, is_compact, ids: None }
    }

    pub fn take(&mut self, size_bytes: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..size_bytes)
    }

    fn varint(&mut self) -> Option<usize> {
        let size_bytes = self.rest.iter().take(5).position(|byte| *byte < 0x80)? + 1;
        let digits = self.take(size_bytes)?.iter().rev();
        let number = digits.fold(0, |high, byte| high << 7 | usize::from(byte & 0x7f));
        (number <= u32::MAX as usize).then_some(number)
    }

    /// Reads a length, which takes `size_bytes` in versions that are not compact. Null counts as
    /// empty.
    pub fn length(&mut self, size_bytes: usize) -> Option<usize> {
        if self.is_compact {
            return Some(self.varint()?.saturating_sub(1));
        }
        Some(self.rest.try_get_int(size_bytes).ok()?.try_into().unwrap_or_default())
    }

    pub fn count(&mut self, count: usize) -> Option<usize> {
        self.items += count;
        (self.items <= MAX_ITEMS).then_some(count)
    }

    pub fn list_length(&mut self) -> Option<usize> {
        self.length(4).and_then(|count| self.count(count))
    }

    fn note(&mut self, size_bytes: usize) -> usize {
        self.ids.iter_mut().for_each(|ids| ids.push((self.rest.len(), size_bytes)));
        size_bytes
    }

    fn field(&mut self, field: &Field) -> Option<()> {
        let size_bytes = match *field {
            Fixed(size_bytes) => size_bytes,
            Text => self.length(2)?,
            Blob => self.length(4)?,
            TopicId => self.note(ID_BYTES),
            Unread(size_bytes) => self.note(size_bytes),
            Struct(fields) => return self.structure(fields),
            Nullable(fields) if self.take(1)? == [1] => return self.structure(fields),
            Nullable(_) => 0,
            List(fields) => {
                return (0..self.list_length()?).try_for_each(|_| self.structure(fields));
            }
            Values(value) => return (0..self.list_length()?).try_for_each(|_| self.field(value)),
            Since(first, field) if self.version >= first => return self.field(field),
            Until(last, field) if self.version <= last => return self.field(field),
            Since(..) | Until(..) | Tagged(..) => 0,
        };
        self.take(size_bytes).map(drop)
    }

    fn structure(&mut self, fields: &[Field]) -> Option<()> {
        fields.iter().try_for_each(|field| self.field(field))?;
        self.tags(fields)
    }

    /// The tagged fields that end a structure of these `fields`.
    pub fn tags(&mut self, fields: &[Field]) -> Option<()> {
        let count = if self.is_compact { self.varint()? } else { 0 };
        for _ in 0..self.count(count)? {
            let (tag, size_bytes) = (self.varint()?, self.varint()?);
            let left_bytes = self.rest.len().checked_sub(size_bytes)?;
            match fields.iter().find(|field| matches!(field, Tagged(known, _) if *known == tag)) {
                Some(Tagged(_, value)) => self.field(value)?,
                _ => _ = self.take(size_bytes)?,
            }
            if self.rest.len() != left_bytes {
                return None;
            }
        }
        Some(())
    }
}

/// A request whose lengths are all within its bytes.
pub struct Walked<'a> {
    pub body: &'a [u8],
    pub items: usize,
}

pub(super) fn too_many_items(api: ApiKey) -> Refusal {
    let message = format!(
        "the lists of a {api:?} request claim over {MAX_ITEMS} items; ask for fewer at once"
    );
    Refusal::new(ErrorCode::TooLarge, message)
}

pub(super) fn cut_short(api: ApiKey) -> Refusal {
    Refusal::malformed(format!("a {api:?} request claims more bytes than it has"))
}

impl Api {
    pub fn of(key: i16) -> Option<&'static Self> {
        APIS.iter().find(|known| known.api as i16 == key)
    }

    /// Checks the lengths in a request. `rest` is everything after the client id.
    pub fn check<'a>(&self, version: i16, rest: &'a [u8]) -> Result<Walked<'a>, Refusal> {
        let mut walk = Walk::new(self.api, version, rest);
        let body = walk.tags(&[]).map(|()| walk.rest);
        match walk.structure(self.fields).and(body) {
            Some(body) => {
                Ok(Walked { body: &body[..body.len() - walk.rest.len()], items: walk.items })
            }
            None if walk.items > MAX_ITEMS => Err(too_many_items(self.api)),
            None => Err(cut_short(self.api)),
        }
    }

    /// Returns a checked body without its unread fields and with an empty name in place of each topic id, and those ids in
    /// their order.
    pub fn downgrade(&self, version: i16, body: &[u8]) -> (Vec<u8>, Vec<u128>) {
        const EMPTY_NAME: u8 = 1;
        let mut walk = Walk { ids: Some(Vec::new()), ..Walk::new(self.api, version, body) };
        walk.structure(self.fields);
        let (mut rest, mut named, mut ids) = (body, Vec::with_capacity(body.len()), Vec::new());
        for (left_bytes, size_bytes) in walk.ids.into_iter().flatten() {
            let (before, from_id) = rest.split_at(rest.len() - left_bytes);
            named.extend_from_slice(before);
            let mut field;
            (field, rest) = from_id.split_at(size_bytes);
            if let Ok(id) = field.try_get_u128() {
                named.push(EMPTY_NAME);
                ids.push(id);
            }
        }
        named.extend_from_slice(rest);
        (named, ids)
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub mod examples {
    use bytes::BufMut;
    use kafka_protocol::messages::*;
    use kafka_protocol::protocol::Decodable;

    use super::*;
    use crate::protocol::kafka::{Frame, codec_version};

    /// Writes a request in which every list has two items, and every text is `t`.
    struct Example {
        out: Vec<u8>,
        version: i16,
        is_compact: bool,
    }

    impl Example {
        fn length(&mut self, length: usize, size_bytes: usize) {
            if self.is_compact {
                prost::encoding::encode_varint(length as u64 + 1, &mut self.out);
            } else {
                self.out.put_uint(length as u64, size_bytes);
            }
        }

        fn structure(&mut self, fields: &[Field]) {
            fields.iter().for_each(|field| self.field(field));
            self.out.put_bytes(0, self.is_compact.into());
        }

        fn field(&mut self, field: &Field) {
            match *field {
                Fixed(size_bytes) | Unread(size_bytes) => self.out.put_bytes(0, size_bytes),
                TopicId => self.out.put_bytes(7, ID_BYTES),
                Text | Blob => {
                    self.length(1, if matches!(field, Text) { 2 } else { 4 });
                    self.out.push(b't');
                }
                Struct(fields) => self.structure(fields),
                Nullable(fields) => {
                    self.out.push(1);
                    self.structure(fields)
                }
                List(fields) => {
                    self.length(2, 4);
                    (0..2).for_each(|_| self.structure(fields));
                }
                Values(value) => {
                    self.length(2, 4);
                    (0..2).for_each(|_| self.field(value));
                }
                Since(first, field) if self.version >= first => self.field(field),
                Until(last, field) if self.version <= last => self.field(field),
                Since(..) | Until(..) | Tagged(..) => {}
            }
        }
    }

    pub fn frame(api: &Api, version: i16) -> Vec<u8> {
        let is_compact = Walk::new(api.api, version, &[]).is_compact;
        let mut example = Example { out: vec![0; 4], version, is_compact };
        [api.api as i16, version, 0, 7, -1].into_iter().for_each(|half| example.out.put_i16(half));
        example.structure(&[]);
        example.structure(api.fields);
        example.out
    }

    /// A Produce request with three topics. The first has batches of 3 bytes, 0 bytes and 4 MiB,
    /// and the others have none.
    #[cfg(test)]
    pub fn large_produce(version: i16) -> Vec<u8> {
        let is_compact = Walk::new(ApiKey::Produce, version, &[]).is_compact;
        let mut example = Example { out: vec![0; 4], version, is_compact };
        [0, version, 0, 7, -1].into_iter().for_each(|half| example.out.put_i16(half));
        example.structure(&[]);
        example.field(&Text);
        example.out.put_bytes(0xff, 2 + 4);
        example.length(3, 4);
        for sizes in [&[3, 0, 4 << 20][..], &[], &[]] {
            example.field(&Until(12, &Text));
            example.out.put_bytes(0xff, if version < 13 { 0 } else { ID_BYTES });
            example.length(sizes.len(), 4);
            for (index, size_bytes) in (0..).zip(sizes) {
                example.out.put_i32(index);
                example.length(*size_bytes, 4);
                example.out.put_bytes(0, *size_bytes);
                example.structure(&[]);
            }
            example.structure(&[]);
        }
        example.structure(&[]);
        let size_bytes = example.out.len() as u32 - 4;
        example.out[..4].copy_from_slice(&size_bytes.to_be_bytes());
        example.out
    }

    /// How many bytes the decoder leaves.
    pub fn decode(frame: &Frame) -> Option<usize> {
        let (mut body, version) = (frame.body.clone(), codec_version(frame.head));
        macro_rules! requests {
            ($($request:ident)*) => {$(
                if stringify!($request) == format!("{:?}Request", frame.head.api) {
                    return $request::decode(&mut body, version).ok().map(|_| body.len());
                }
            )*};
        }
        requests! {
            ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
            FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest SyncGroupRequest
            DescribeGroupsRequest ListGroupsRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
            DeleteTopicsRequest DeleteRecordsRequest InitProducerIdRequest DescribeConfigsRequest AlterConfigsRequest
            SaslAuthenticateRequest CreatePartitionsRequest DeleteGroupsRequest IncrementalAlterConfigsRequest
            DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest
            OffsetDeleteRequest DescribeClusterRequest
            AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest TxnOffsetCommitRequest
            DescribeProducersRequest DescribeTransactionsRequest ListTransactionsRequest
            ConsumerGroupHeartbeatRequest ConsumerGroupDescribeRequest ShareGroupHeartbeatRequest ShareGroupDescribeRequest
            ShareFetchRequest ShareAcknowledgeRequest DescribeShareGroupOffsetsRequest AlterShareGroupOffsetsRequest
            DeleteShareGroupOffsetsRequest DescribeAclsRequest CreateAclsRequest DeleteAclsRequest DescribeClientQuotasRequest
            AlterClientQuotasRequest DescribeLogDirsRequest ListPartitionReassignmentsRequest ListConfigResourcesRequest
            DescribeTopicPartitionsRequest
        }
        panic!("{:?} has no decoder here", frame.head.api)
    }
}
