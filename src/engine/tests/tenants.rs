//! How a shard's memory and turns are divided between tenants.

use bytes::Bytes;

use crate::engine::context::cache::Cache;
use crate::engine::context::event_queue::EventQueue;
use crate::engine::context::scheduler::Task;
use crate::engine::rig::session;
use crate::format::{Entry, EntryHeader, Footprint, Layout};
use crate::quota::fair::Share;
use crate::types::{PartitionId, TrackId};

const QUIET: Share = Share { tenant: 1, weight: 1 };
const NOISY: Share = Share { tenant: 2, weight: 3 };

fn entry(share: Share, offset: u64) -> Entry {
    let (body, id) = (Bytes::from(vec![0; 10_000]), PartitionId(share.tenant.into()));
    let header = EntryHeader {
        partition: id,
        track: id.into(),
        first_offset: offset,
        count: 1,
        append_time_ms: 0,
        publish_mark_ms: 0,
        has_log_append_time: false,
        transaction: None,
        clock_offset_ms: 0,
        layout: Layout::Native,
        producer: None,
        deliver_at_ms: None,
        checksum: 0,
    };
    Entry { header, footprint: Footprint::of(&body), body }
}

#[test]
fn a_flood_takes_only_its_weights_part_of_the_cache() {
    let mut cache = Cache::new(1 << 20, 0);
    for (share, offset) in
        (0..50).map(|offset| (QUIET, offset)).chain((0..1000).map(|offset| (NOISY, offset)))
    {
        cache.insert(share, entry(share, offset));
        cache.shrink();
    }
    let kept = |share: Share| {
        (0..1000)
            .filter(|offset| cache.get(TrackId(share.tenant.into()), *offset).is_some())
            .count()
    };
    assert!(
        (24..=27).contains(&kept(QUIET)) && (74..=78).contains(&kept(NOISY)),
        "{} {}",
        kept(QUIET),
        kept(NOISY)
    );
    [QUIET, NOISY]
        .into_iter()
        .for_each(|share| cache.discard_below(TrackId(share.tenant.into()), u64::MAX));
    assert_eq!(cache.size_bytes(), 0);
}

#[test]
fn stalled_sockets_starve_and_are_blamed_for_only_their_own_tenant() {
    let (mut event_queue, task) = (EventQueue::new(64 << 20), Task::Fetch(1));
    for stalled in (1..=500).map(session) {
        while event_queue.has_room(stalled, NOISY, task) {
            event_queue.charge_copy(stalled, 128 << 10);
        }
    }
    assert!(event_queue.has_room(session(0), QUIET, task));
    event_queue.charge_copy(session(0), 1000);
    let hoarders = event_queue.hoarders();
    assert!(!hoarders.is_empty() && !hoarders.contains(&session(0)));
    hoarders.into_iter().for_each(|stalled| _ = event_queue.remove_session(stalled));
    assert!(!event_queue.take_unblocked().is_empty() && event_queue.hoarders().is_empty());
}
