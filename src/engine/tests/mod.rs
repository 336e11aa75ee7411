//! The broker's rules, with no socket, disk or clock.

mod access;
mod cleanup;
mod clock;
mod compaction;
mod deduplication;
mod delays;
mod entries;
mod expiry;
mod filters;
mod growth;
mod kafka;
mod mixed;
mod model;
mod prefetch;
mod producers;
mod queues;
mod reading;
mod retention;
mod routers;
mod seams;
mod subscriptions;
mod tenants;
mod transactions;
mod work_queues;

use super::entries::SeekTarget;
use super::internal::InternalPublish;
use super::rig::{OPTIONS, PARTITION, PRODUCER, Rig, session};
use super::*;
use crate::format::Entry;
use crate::format::pulsar::examples as pulsar;
use crate::log::Record;
use crate::protocol::pulsar::{check_send, wire};
use crate::types::Clock;
use crate::types::{Now, Offset, ProducerId};
use std::collections::VecDeque;

fn rig() -> Rig {
    Rig::new(OPTIONS, true)
}

impl Rig {
    fn stats(&self) -> PartitionStats {
        let Broker { state, compactions, .. } = &self.broker;
        stats::describe(
            &state.partitions[&PARTITION],
            &state.subscriptions,
            compactions,
            state.cx.now(),
        )
    }

    fn set_rules(&mut self, change: impl FnOnce(&mut crate::types::policy::Rules)) {
        change(&mut self.rules);
        self.admin(AdminOp::Bounds(Default::default()));
    }

    /// Moves both clocks, and then lets the reviews that this causes run their course.
    fn pass(&mut self, span_ms: u64) {
        self.now.unix_ms += span_ms;
        for steady_ms in [span_ms, 1000, 1000, 1000, 1000] {
            self.now.steady_ms += steady_ms;
            self.run();
        }
    }
}

/// A batch as a Pulsar client sends it.
fn entry(sequence: u64, metadata: &wire::EntryMetadata, payload: &[u8]) -> Batch {
    let body = pulsar::framed(metadata, payload).into();
    let footprint = crate::format::Footprint::of(&body);
    check_send(&wire::Send::default(), sequence, body, footprint, 1 << 20).unwrap()
}

/// The code of the refusal that the handle got last.
fn refusal(rig: &mut Rig, handle: u32) -> ErrorCode {
    match rig.take(handle).pop() {
        Some(EventKind::Refused(refusal) | EventKind::Closed(refusal)) => refusal.code,
        other => panic!("{other:?} is no refusal"),
    }
}
