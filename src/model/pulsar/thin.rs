//! Taking messages out of a Pulsar batch. Each leaves an empty place, so that the others keep their ids.

use std::borrow::Cow;

use super::{Body, Labels, fields, take_message, take_sized};
use crate::model::compression::Compression;

/// A length, and metadata that says that the payload is empty and has been compacted out.
const EMPTY_PLACE: &[u8] = &[0, 0, 0, 4, 3 << 3, 0, 4 << 3, 1];
const UNCOMPRESSED_SIZE_FIELD: u32 = 9;

/// A batch whose messages can be read.
pub struct OpenBatch<'a> {
    entry: &'a [u8],
    body: Body<'a>,
    payload: Cow<'a, [u8]>,
}

impl<'a> OpenBatch<'a> {
    /// `None` if it is encrypted, is not what it claims, or would take over `max_bytes`.
    pub fn new(entry: &'a [u8], max_bytes: usize) -> Option<Self> {
        let body = Body::parse(entry).filter(|body| !body.is_encrypted)?;
        let payload = match body.compression {
            Compression::None => body.payload.into(),
            _ if body.uncompressed_bytes > max_bytes => return None,
            codec => codec.decompress(body.payload, body.uncompressed_bytes)?.into(),
        };
        let batch = Self { entry, body, payload };
        (batch.places().count() == body.batch_size? as usize).then_some(batch)
    }

    /// Its messages end to end, if they had to be decompressed.
    pub fn into_decompressed(self) -> Option<Vec<u8>> {
        if let Cow::Owned(bytes) = self.payload { Some(bytes) } else { None }
    }

    pub fn size_bytes(&self) -> usize {
        self.payload.len()
    }

    /// Each message's labels and payload, and its bytes in the batch.
    pub fn places(&self) -> impl Iterator<Item = (Labels<'_>, &[u8], &[u8])> {
        let mut rest = &self.payload[..];
        std::iter::from_fn(move || {
            let before = rest;
            let (labels, payload) = take_message(&mut rest)?;
            Some((labels, payload, &before[..before.len() - rest.len()]))
        })
    }

    /// The entry with only the messages whose indexes `keeps` picks. `None` if that would be no smaller.
    pub fn thinned(&self, keeps: impl Fn(usize) -> bool) -> Option<Vec<u8>> {
        let mut payload = Vec::new();
        for (index, (.., bytes)) in self.places().enumerate() {
            payload.extend_from_slice(if keeps(index) { bytes } else { EMPTY_PLACE });
        }
        // Of two values of a field, every reader takes the last.
        let mut metadata = take_sized(&mut &*self.entry)?.to_vec();
        fields::put_number(&mut metadata, UNCOMPRESSED_SIZE_FIELD, payload.len() as u64);
        let payload = self.body.compression.compress(&payload, self.body.payload)?;
        let thinned = [&(metadata.len() as u32).to_be_bytes()[..], &metadata, &payload].concat();
        (thinned.len() < self.entry.len()).then_some(thinned)
    }
}
