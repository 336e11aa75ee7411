//! Pages through a topic in either direction, with its partitions merged in the order of their append
//! times. A position is an offset for each partition, and a page has only the start of each message.

use std::collections::VecDeque;
use std::ops::Range;

use axum::Json;
use axum::extract::State;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::unpacked::Unpacked;
use super::{CALL_BYTES, READ_COST, entries_from, stored_topic};
use crate::admin::http::extract::Target;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::{Placement, Resolved};
use crate::engine::transactions::Isolation;
use crate::engine::{AdminOp, EventKind};
use crate::filter::Filter;
use crate::format::batch::MessageView;
use crate::types::{Clock, Offset, Refusal};

/// Every page reads from every partition, and a position has to fit in a URL.
const MAX_PARTITIONS: usize = 256;
const DEFAULT_COUNT: u64 = 25;
const MAX_COUNT: u64 = 100;
/// How much of a key, of the properties and of a payload a page has.
const PREVIEW_BYTES: usize = 512;

/// A message that may be on the page.
struct Candidate {
    offset: Offset,
    append_time_ms: u64,
    preview: Value,
}

/// What has been read of one partition.
struct Stretch {
    /// The matching messages, the nearest to the starting position first.
    found: VecDeque<Candidate>,
    /// Reading has got as far as this offset.
    reached: Offset,
}

/// Reads one partition, within its share of a call's work.
struct PartitionReader<'a> {
    admin: &'a Admin,
    partition: Placement,
    filter: Option<&'a Filter>,
    count: usize,
    work_bytes: usize,
    max_work_bytes: usize,
}

/// The start of `bytes`. Text is not cut inside a character, so it stays text.
fn start_of(bytes: &[u8]) -> &[u8] {
    let start = &bytes[..bytes.len().min(PREVIEW_BYTES)];
    match str::from_utf8(start) {
        Err(cut) if cut.error_len().is_none() && start.len() < bytes.len() => {
            &start[..cut.valid_up_to()]
        }
        _ => start,
    }
}

fn preview(
    unpacked: &Unpacked<'_>,
    partition: Placement,
    offset: Offset,
    message: &MessageView<'_>,
) -> Value {
    let shortened = MessageView {
        key: message.key.map(start_of),
        properties: &message.properties[..message.properties.len().min(PREVIEW_BYTES)],
        payload: message.payload.map(start_of),
        ..*message
    };
    let mut object = unpacked.to_json(partition, offset, &shortened);
    object["payload_bytes"] = message.payload.map(<[u8]>::len).into();
    object["is_shortened"] = (shortened.size_bytes() < message.size_bytes()).into();
    object
}

impl PartitionReader<'_> {
    /// Reads on from `offsets.start` once, and advances it. `take` gets each matching message's offset
    /// and append time, and a function for its preview. It returns whether it wants more.
    async fn read(
        &mut self,
        offsets: &mut Range<Offset>,
        mut take: impl FnMut(Offset, u64, &dyn Fn() -> Value) -> bool,
    ) -> Result<(), Refusal> {
        let (entries, _) = entries_from(self.admin, self.partition, offsets.start).await?;
        self.work_bytes += READ_COST;
        if entries.is_empty() {
            offsets.start = offsets.end;
        }
        for entry in &entries {
            if entry.header.first_offset >= offsets.end {
                offsets.start = offsets.end;
                break;
            }
            let unpacked = Unpacked::new(self.admin, entry);
            self.work_bytes += 256 + unpacked.body().len();
            let wanted = offsets.clone();
            for (offset, message) in unpacked.messages().filter(|(at, _)| wanted.contains(at)) {
                offsets.start = offset + 1;
                self.work_bytes += self.filter.map_or(0, |filter| filter.cost(&message));
                let shown = || preview(&unpacked, self.partition, offset, &message);
                if (unpacked.passes(self.filter, &message)
                    && !take(offset, entry.header.append_time_ms, &shown))
                    || self.is_spent()
                {
                    return Ok(());
                }
            }
            offsets.start = offsets.start.max(entry.header.offsets().end).min(offsets.end);
        }
        Ok(())
    }

    fn is_spent(&self) -> bool {
        self.work_bytes >= self.max_work_bytes
    }

    async fn forwards(mut self, mut offsets: Range<Offset>) -> Result<Stretch, Refusal> {
        let (mut found, count) = (VecDeque::new(), self.count);
        while !offsets.is_empty() && found.len() < count && !self.is_spent() {
            let take = |offset, append_time_ms, preview: &dyn Fn() -> Value| {
                found.push_back(Candidate { offset, append_time_ms, preview: preview() });
                found.len() < count
            };
            self.read(&mut offsets, take).await?;
        }
        Ok(Stretch { found, reached: offsets.start })
    }

    /// The log can only be read forwards, so this reads ever larger windows before the end of
    /// `offsets`. A window that the work limit cuts short is discarded.
    async fn backwards(mut self, offsets: Range<Offset>) -> Result<Stretch, Refusal> {
        let mut stretch = Stretch { found: VecDeque::new(), reached: offsets.end };
        let (mut span, share_bytes) = (self.count as u64, self.max_work_bytes);
        // The first window is always finished, so that every call makes progress.
        self.max_work_bytes = usize::MAX;
        while stretch.reached > offsets.start && stretch.found.len() < self.count {
            let start = stretch.reached.saturating_sub(span).max(offsets.start);
            let (mut window, mut latest) = (start..stretch.reached, VecDeque::new());
            let wanted = self.count - stretch.found.len();
            while !window.is_empty() {
                if self.is_spent() {
                    return Ok(stretch);
                }
                let take = |offset, append_time_ms, preview: &dyn Fn() -> Value| {
                    latest.push_front(Candidate { offset, append_time_ms, preview: preview() });
                    latest.truncate(wanted);
                    true
                };
                self.read(&mut window, take).await?;
            }
            stretch.reached = latest.get(wanted - 1).map_or(start, |last| last.offset);
            stretch.found.append(&mut latest);
            (span, self.max_work_bytes) = (span.saturating_mul(2), share_bytes);
        }
        Ok(stretch)
    }
}

async fn bounds_of(admin: &Admin, partition: Placement) -> Result<Range<Offset>, Refusal> {
    match admin.run_on(partition, AdminOp::Bounds(Isolation::ReadCommitted)).await? {
        EventKind::Bounds(offsets) => Ok(offsets),
        other => unreachable!("a shard answered Bounds with {other:?}"),
    }
}

/// Where the page starts in each partition. A partition that is newer than `at` starts at zero.
async fn position(
    admin: &Admin,
    target: &Target,
    topic: &Resolved,
    is_backwards: bool,
) -> Result<Vec<Offset>, Refusal> {
    let count = topic.partitions.len();
    if let Some(text) = target.query("at") {
        let offsets = text.split('.').map(str::parse).collect::<Result<Vec<Offset>, _>>();
        let mut offsets = offsets.ok().filter(|all| all.len() <= count).ok_or_else(|| {
            Refusal::malformed("at must be the before or the after of a page of this topic")
        })?;
        offsets.resize(count, 0);
        return Ok(offsets);
    }
    if let Some(time_ms) = target.count("fromTime")? {
        return admin.locate(&topic.partitions, Clock::Append, time_ms).await;
    }
    Ok(vec![target.count("from")?.unwrap_or(if is_backwards { Offset::MAX } else { 0 }); count])
}

/// Takes up to `count` messages off the fronts of the stretches, and returns them oldest first.
fn merge(stretches: &mut [Stretch], count: usize, is_backwards: bool) -> Vec<Value> {
    let mut page = Vec::new();
    while page.len() < count {
        let fronts = stretches.iter().enumerate();
        let fronts = fronts.filter_map(|(at, one)| Some((one.found.front()?.append_time_ms, at)));
        let Some((_, at)) = (if is_backwards { fronts.max() } else { fronts.min() }) else { break };
        page.extend(stretches[at].found.pop_front().map(|candidate| candidate.preview));
    }
    if is_backwards {
        page.reverse();
    }
    page
}

pub async fn browse(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (topic, filter) =
        (stored_topic(&admin, &target)?, Filter::from_admin_fields(target.queries())?);
    if topic.partitions.len() > MAX_PARTITIONS {
        return Err(ApiError::refused(format!(
            "{} has more than {MAX_PARTITIONS} partitions; choose one partition",
            topic.name
        )));
    }
    let count = target.count("count")?.unwrap_or(DEFAULT_COUNT).clamp(1, MAX_COUNT) as usize;
    let is_backwards = target.flag("backwards");
    let mut start = position(&admin, &target, &topic, is_backwards).await?;
    let asked = topic.partitions.iter().map(|one| bounds_of(&admin, *one));
    let bounds = try_join_all(Vec::from_iter(asked)).await?;
    let _turn = admin.reads.acquire().await.expect("it is never closed");
    let mut stretches = Vec::new();
    for ((partition, at), bounds) in topic.partitions.iter().zip(&mut start).zip(&bounds) {
        *at = (*at).max(bounds.start).min(bounds.end);
        let reader = PartitionReader {
            admin: &admin,
            partition: *partition,
            filter: filter.as_ref(),
            count,
            work_bytes: 0,
            max_work_bytes: 2 * CALL_BYTES / topic.partitions.len(),
        };
        stretches.push(match is_backwards {
            true => reader.backwards(bounds.start..*at).await?,
            false => reader.forwards(*at..bounds.end).await?,
        });
    }
    let messages = merge(&mut stretches, count, is_backwards);
    let end = Vec::from_iter(stretches.iter().map(|one| {
        one.found.front().map_or(one.reached, |next| next.offset + u64::from(is_backwards))
    }));
    let (before, after) = if is_backwards { (end, start) } else { (start, end) };
    let text = |all: &[Offset]| Vec::from_iter(all.iter().map(Offset::to_string)).join(".");
    Ok(Json(json!({
        "messages": messages,
        "before": text(&before),
        "after": text(&after),
        "hasEarlier": before.iter().zip(&bounds).any(|(at, bounds)| *at > bounds.start),
        "hasLater": after.iter().zip(&bounds).any(|(at, bounds)| *at < bounds.end),
    })))
}
