//! Scans a topic's messages without a subscription, to show them, or to count and redrive dead letters.
//!
//! Each call does a bounded amount of work. The response has a continuation token, `rest`, which
//! the client passes to the next call until the token is null.

mod browse;
mod dead_letters;
mod decoding;
mod peek;
mod unpacked;

use std::ops::Range;

use super::topics::TOPIC;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::Consume;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api};
use crate::catalog::{Placement, Resolved};
use crate::engine::{AdminOp, EventKind};
use crate::format::Entry;
use crate::types::{Clock, Offset, Refusal};

/// The bytes that one call reads. The limit may be exceeded by about one entry.
const CALL_BYTES: usize = 16 << 20;
/// The cost of asking a shard for entries, as an equivalent number of bytes read.
const READ_COST: usize = 4096;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let subscription = |end: &str| format!("{TOPIC}/subscription/{{subscription}}/{end}");
    routes.at(format!("{TOPIC}/peek")).get(Consume, peek::peek);
    routes.at(format!("{TOPIC}/browse")).get(Consume, browse::browse);
    routes.at(subscription("deadLetters")).get(Consume, dead_letters::count);
    routes.at(subscription("redrive")).post(Consume, dead_letters::redrive);
}

/// The topic that the path names, unless it is a router.
fn stored_topic(admin: &Admin, target: &Target) -> Api<Resolved> {
    let (catalog, name) = (admin.catalog.snapshot(), target.topic()?);
    if catalog.is_router(&name) {
        return Err(Refusal::not_allowed(format!(
            "{name} is a router, and keeps no messages; peek at a topic that is bound to it"
        ))
        .into());
    }
    Ok(catalog.resolve(&name)?)
}

/// Some entries, starting with the entry that holds `offset` or the next retained entry, and the
/// partition's visible end.
async fn entries_from(
    admin: &Admin,
    partition: Placement,
    offset: Offset,
) -> Result<(Vec<Entry>, Offset), Refusal> {
    match admin.run_on(partition, AdminOp::Entries { offset }).await? {
        EventKind::Exported { entries, end } => Ok((entries, end)),
        other => unreachable!("a shard answered Entries with {other:?}"),
    }
}

/// Reads partitions one after another, each up to the end offset that it had when the scan reached
/// it.
struct Scan<'a> {
    admin: &'a Admin,
    partitions: &'a [Placement],
    /// Where the scan starts in each partition.
    from: Start,
    index: usize,
    /// The offsets left in the current partition, once reading it has begun.
    left: Option<Range<Offset>>,
    work_bytes: usize,
}

#[derive(Clone, Copy)]
enum Start {
    Offset(Offset),
    Time(u64),
}

impl<'a> Scan<'a> {
    fn new(
        admin: &'a Admin,
        topic: &'a Resolved,
        from: Start,
        rest: Option<&str>,
    ) -> Result<Self, Refusal> {
        let numbers = rest.into_iter().flat_map(|rest| rest.split('-')).map(str::parse);
        let (index, left) = match numbers.collect::<Result<Vec<u64>, _>>().as_deref() {
            Ok([]) => (0, None),
            Ok([index]) => (*index as usize, None),
            Ok([index, start, end]) => (*index as usize, Some(*start..*end)),
            _ => return Err(Refusal::malformed("rest must be what the last call answered with")),
        };
        Ok(Self { admin, partitions: &topic.partitions, from, index, left, work_bytes: 0 })
    }

    fn rest(&self) -> Option<String> {
        let left = self.left.as_ref().map(|left| format!("-{}-{}", left.start, left.end));
        (self.index < self.partitions.len())
            .then(|| format!("{}{}", self.index, left.unwrap_or_default()))
    }

    /// Returns the next entries and their partition, or `None` if the scan is finished or this call
    /// has used its budget. Follow it with [`Scan::take`].
    async fn next(&mut self) -> Result<Option<(Placement, Vec<Entry>)>, Refusal> {
        while let Some(&partition) =
            self.partitions.get(self.index).filter(|_| self.work_bytes < CALL_BYTES)
        {
            let offset = match (&self.left, self.from) {
                (Some(left), _) => left.start,
                (None, Start::Offset(offset)) => offset,
                (None, Start::Time(time_ms)) => {
                    self.admin.locate(&[partition], Clock::Append, time_ms).await?[0]
                }
            };
            let (mut entries, end) = entries_from(self.admin, partition, offset).await?;
            let left = self.left.get_or_insert(offset..end);
            entries.retain(|entry| entry.header.first_offset < left.end && left.start < left.end);
            self.work_bytes +=
                entries.iter().map(|entry| 256 + entry.body.len()).sum::<usize>() + READ_COST;
            if !entries.is_empty() {
                return Ok(Some((partition, entries)));
            }
            self.index += 1;
            self.left = None;
        }
        Ok(None)
    }

    /// Advances past `offsets`, and returns whether the scan had yet to reach them.
    fn take(&mut self, offsets: Range<Offset>) -> bool {
        self.left
            .as_mut()
            .filter(|left| left.contains(&(offsets.end - 1)))
            .map(|left| left.start = offsets.end)
            .is_some()
    }
}
