//! The request that carries entries and their schemas to another cluster, for geo-replication.

use bytes::{Buf, Bytes, BytesMut};

use super::{Address, Encoder, MIN_BODY_LIMIT_BYTES, frame, wire};
use crate::catalog::Schemas;
use crate::format::Entry;
use crate::format::replica::Replica;
use crate::schema::Schema;
use crate::types::{Offset, PartitionId, Refusal, TopicName};

/// The maximum size of a schema in a shipment, where the definition is in base64.
pub const SCHEMA_BYTES: usize = 768 << 10;
/// The most entries in a shipment, and the most positions. This many of either fit in a frame's header.
const MAX_ENTRIES: usize = 1024;
pub const MAX_POSITIONS: usize = 128;

/// See `Replicate` in the native schema.
#[derive(Clone, Debug, Default)]
pub struct Shipment {
    pub topic: String,
    pub partitions: u32,
    pub index: u32,
    pub origin: String,
    pub destination: String,
    pub source: PartitionId,
    pub entries: Vec<Replica>,
    /// The schemas that the entries use.
    pub schemas: Vec<ShippedSchema>,
    pub wants_progress: bool,
    pub follows: Offset,
    pub positions: Vec<Position>,
    pub target: PartitionId,
    pub is_restore: bool,
}

/// See `Position` in the native schema.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub name: String,
    pub is_group: bool,
    pub offset: Offset,
    pub time_ms: u64,
}

/// See `Replicated` in the native schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub partition: PartitionId,
    pub end_offset: Offset,
    pub replicated_below: Offset,
    pub time_ms: u64,
}

impl Progress {
    /// The form in which a worker hands it to the connection's core.
    pub fn to_bytes(self) -> Bytes {
        let numbers = [self.partition.0, self.end_offset, self.replicated_below, self.time_ms];
        numbers.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Self {
        let [partition, end_offset, replicated_below, time_ms] =
            [(); 4].map(|()| bytes.get_u64_le());
        Self { partition: PartitionId(partition), end_offset, replicated_below, time_ms }
    }
}

impl Shipment {
    /// The offset after the last entry, or 0 if there is none.
    pub fn end(&self) -> Offset {
        self.entries.last().map_or(0, |last| last.first_offset.saturating_add(last.count.into()))
    }

    /// Adds as many entries as fit in one frame, with their schemas. `copy` returns `None` for an entry that is to be
    /// skipped. Returns the offset after the last entry that was added or skipped.
    pub fn pack(
        &mut self,
        entries: &[Entry],
        (schemas, topic): (&Schemas, &TopicName),
        copy: impl Fn(&Entry) -> Option<Replica>,
    ) -> Option<Offset> {
        let (mut size_bytes, mut end) = (0, None);
        for entry in entries {
            if let Some(replica) = copy(entry) {
                let version = replica
                    .schema()
                    .and_then(|version| version.try_into().ok())
                    .map(u64::from_be_bytes);
                let schema = version
                    .filter(|version| self.schemas.iter().all(|one| one.version != *version))
                    .and_then(|version| {
                        Some(ShippedSchema::new(version, schemas.get(topic, version)?.2))
                    });
                size_bytes += replica.body.len() + schema.as_ref().map_or(0, |one| one.body.len());
                let count = self.entries.len();
                if count > 0 && (size_bytes > MIN_BODY_LIMIT_BYTES || count == MAX_ENTRIES) {
                    break;
                }
                self.entries.push(replica);
                self.schemas.extend(schema);
            }
            end = Some(entry.header.offsets().end);
        }
        end
    }
}

#[derive(Clone, Debug)]
pub struct ShippedSchema {
    /// The schema's version in the source topic.
    pub version: u64,
    /// The schema as the catalog stores it, in MessagePack.
    pub body: Bytes,
}

impl ShippedSchema {
    pub fn new(version: u64, schema: &Schema) -> Self {
        Self { version, body: rmp_serde::to_vec_named(schema).expect("it is plain data").into() }
    }

    /// Decodes the schema, with the same checks as a client's schema.
    pub fn check(&self) -> Result<Schema, Refusal> {
        let sent: Option<Schema> = Some(&self.body)
            .filter(|body| body.len() <= SCHEMA_BYTES)
            .and_then(|body| rmp_serde::from_slice(body).ok());
        let sent =
            sent.ok_or_else(|| Refusal::malformed("the schema of a copied entry cannot be read"))?;
        Schema::new(sent.kind(), sent.data().into(), sent.properties().clone())
    }
}

impl Encoder {
    /// Writes the header of a `Replicate` frame, and returns the body that must follow it.
    pub(super) fn replicate(
        &mut self,
        out: &mut BytesMut,
        to: Address,
        shipment: Shipment,
    ) -> Bytes {
        let Shipment {
            topic,
            partitions,
            index,
            origin,
            destination,
            source,
            entries,
            schemas,
            positions,
            ..
        } = &shipment;
        let positions = Vec::from_iter(positions.iter().map(|one| {
            let name = Some(self.builder.create_string(&one.name));
            let arguments = wire::PositionArgs {
                name,
                is_group: one.is_group,
                offset: one.offset,
                time_ms: one.time_ms,
            };
            wire::Position::create(&mut self.builder, &arguments)
        }));
        let rows = entries.iter().map(|one| {
            wire::Replica::new(
                one.first_offset,
                one.deliver_at_ms.unwrap_or(0),
                one.count,
                one.body.len() as u32,
                one.checksum,
                one.layout,
            )
        });
        let times = entries.iter().map(|one| one.append_time_ms);
        let schema_rows =
            schemas.iter().map(|one| wire::ReplicaSchema::new(one.version, one.body.len() as u32));
        let arguments = wire::ReplicateArgs {
            append_times_ms: Some(self.builder.create_vector_from_iter(times)),
            schemas: Some(self.builder.create_vector_from_iter(schema_rows)),
            entries: Some(self.builder.create_vector_from_iter(rows)),
            topic: Some(self.builder.create_string(topic)),
            origin: Some(self.builder.create_string(origin)),
            destination: Some(self.builder.create_string(destination)),
            positions: Some(self.builder.create_vector(&positions)),
            partitions: *partitions,
            index: *index,
            wants_progress: shipment.wants_progress,
            follows: shipment.follows,
            target: shipment.target.0,
            is_restore: shipment.is_restore,
            source: source.0,
        };
        let bodies = entries.iter().map(|one| &one.body[..]);
        let body = Vec::from_iter(bodies.chain(schemas.iter().map(|one| &one.body[..]))).concat();
        frame!(self, out, to, body.len(), Replicate, arguments);
        body.into()
    }

    pub(super) fn replicated(&mut self, out: &mut BytesMut, request: u64, progress: Progress) {
        let Progress { partition, end_offset, replicated_below, time_ms } = progress;
        let arguments =
            wire::ReplicatedArgs { partition: partition.0, end_offset, replicated_below, time_ms };
        frame!(self, out, Address { request, handle: 0 }, 0, Replicated, arguments);
    }
}
