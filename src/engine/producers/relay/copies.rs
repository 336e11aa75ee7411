//! Decides which partitions get a copy of each message of a batch, and packs the copies.

use std::ops::Range;

use foldhash::HashMap;

use super::{Incoming, Round, RouterCounts};
use crate::engine::producers::internal::Directory;
use crate::engine::producers::routes::{Labels, RouteFinder};
use crate::format::forwarded::{ForwardedEntry, SplitEntry, Stream};
use crate::types::{ErrorCode, PartitionId, Refusal, extend_runs, key_hash};

/// The work limit of one run, as an equivalent number of bytes copied, to within one message.
pub const TURN_BYTES: usize = 512 << 10;
const COPY_COST: usize = 512;

/// For each partition, since which sequence number a producer's batches have all been routed by the
/// same rules.
///
/// A partition receives only some of a producer's sequence numbers, but remembers each such stretch
/// as one range. That would be wrong if a resend could be routed to a partition that the first
/// attempt was not routed to. A change of rules therefore starts a new stream.
#[derive(Default)]
pub struct Coverage {
    /// The series and the number that would continue the last batch.
    next: Option<(u64, u64)>,
    streams: HashMap<PartitionId, Stream>,
}

impl Coverage {
    pub fn begin(&mut self, numbers: Option<(u64, u64)>, count: u32) {
        if numbers != self.next {
            self.streams.clear();
        }
        self.next = numbers.map(|(series, first)| (series, first + u64::from(count)));
    }

    fn stream(&mut self, to: PartitionId, id: u64, first_number: u64) -> Stream {
        let new = Stream { id, since: first_number };
        let known = self.streams.entry(to).or_insert(new);
        if known.id != id {
            *known = new;
        }
        *known
    }
}

/// The catalog lookups and the counts of one run.
pub struct Routes<'a> {
    router: PartitionId,
    directory: &'a dyn Directory,
    finder: RouteFinder,
    /// For each partition, the fingerprints of the ways that messages have taken to it.
    rules: HashMap<PartitionId, Vec<u64>>,
    pub counts: RouterCounts,
    pub work_bytes: usize,
}

impl<'a> Routes<'a> {
    pub fn new(router: PartitionId, directory: &'a dyn Directory) -> Self {
        let (finder, rules, counts) = Default::default();
        Self { router, directory, finder, rules, counts, work_bytes: 0 }
    }

    /// Finds the partitions that get a copy of the message. Returns whether a binding matched.
    fn find(&mut self, labels: &Labels<'_>, found: &mut Vec<PartitionId>) -> Result<bool, Refusal> {
        let outcome = self.finder.find(self.directory, self.router, labels);
        self.work_bytes += std::mem::take(&mut self.finder.work_bytes);
        self.counts.unroutable +=
            u64::from(outcome.as_ref().is_err_and(|why| why.code == ErrorCode::Unroutable));
        found.clear();
        for (partition, way) in &self.finder.found {
            let ways = self.rules.entry(*partition).or_default();
            ways.extend(Some(way).filter(|way| !ways.contains(way)));
            found.push(*partition);
        }
        outcome
    }

    /// Routes one turn's worth of the batch, starting at unit `from`, and returns the next unit. A
    /// refusal adds nothing to the round.
    pub fn copy(
        &mut self,
        Incoming { batch, numbers, .. }: &Incoming,
        opened: &SplitEntry,
        from: usize,
        salt: u32,
        (round, coverage): (&mut Round, &mut Coverage),
    ) -> Result<usize, Refusal> {
        let spread = opened
            .key_hash()
            .unwrap_or_else(|| key_hash(&(batch.sequence ^ u64::from(salt)).to_le_bytes()));
        let mut runs = HashMap::<PartitionId, Vec<Range<usize>>>::default();
        let mut found = Vec::new();
        let (mut unit, mut counts, mut size_bytes) = (from, RouterCounts::default(), 0);
        while unit < opened.len() && (unit == from || self.work_bytes + size_bytes < TURN_BYTES) {
            let is_routed = opened.with_labels(unit, |message| {
                self.find(
                    &Labels { are_readable: !opened.is_closed(), ..Labels::of(message, spread) },
                    &mut found,
                )
            })?;
            let copies_bytes = opened.size_bytes(unit) * found.len();
            // A large message is packed alone, so that its copies share its bytes.
            if unit > from && copies_bytes > TURN_BYTES {
                break;
            }
            found.iter().for_each(|to| extend_runs(runs.entry(*to).or_default(), unit..unit + 1));
            *if is_routed { &mut counts.routed } else { &mut counts.unroutable } +=
                opened.unit_messages();
            counts.copies += opened.unit_messages() * found.len() as u64;
            unit += 1;
            size_bytes += copies_bytes;
        }
        let mut last: Option<(&Vec<Range<usize>>, ForwardedEntry)> = None;
        for (to, runs) in &runs {
            last.take_if(|(same, _)| *same != runs);
            let (_, forwarded) = last.get_or_insert_with(|| {
                let numbered = |(_, first): (u64, u64)| {
                    runs.iter()
                        .map(|run| first + run.start as u64..first + run.end as u64)
                        .collect()
                };
                let sequences = numbers.map(numbered).unwrap_or_default();
                (
                    runs,
                    ForwardedEntry {
                        sequences,
                        deliver_at_ms: batch.deliver_at_ms,
                        ..opened.pack(runs)
                    },
                )
            });
            let stream = numbers.map(|(series, first)| {
                coverage.stream(
                    *to,
                    self.rules[to].iter().fold(series, |id, way| id ^ way),
                    first + from as u64,
                )
            });
            round
                .copies
                .entry(*to)
                .or_default()
                .push(ForwardedEntry { stream: stream.unwrap_or_default(), ..forwarded.clone() });
        }
        size_bytes += COPY_COST * runs.len();
        round.size_bytes += size_bytes;
        self.work_bytes += size_bytes;
        self.counts.add(counts);
        Ok(unit)
    }
}
