//! The requests that wait to be given to a shard's broker: for room in the log, or for their tenant's turn.
//!
//! Records commit in order, so a tenant waits for all that is in the log ahead of it. While tenants compete,
//! little is let in at a time, and what waits here goes by weight. The credits of what waits bound it.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::message::Input;
use crate::broker::SessionId;
use crate::model::RecordNumber;
use crate::model::fair::{FairQueue, Share};

/// A tenant with no more than this uncommitted does not wait for the others' entries to commit.
const LIGHT_BYTES: usize = 32 << 10;
/// What any request counts for, so that small ones take turns too.
const REQUEST_COST: usize = 256;

#[derive(Default)]
pub struct Intake {
    waiting: FairQueue<(SessionId, Input)>,
    /// How many of a session's wait, and in whose queue. Its next go behind them, which keeps its order.
    sessions: HashMap<SessionId, (Share, usize)>,
    window: Window,
}

#[derive(Default)]
struct Window {
    /// Present while tenants compete.
    max_bytes: Option<usize>,
    /// Each entry that was let in meanwhile, until the records below its number are committed.
    entries: VecDeque<(RecordNumber, u32, usize)>,
    size_bytes: usize,
    by_tenant: HashMap<u32, usize>,
}

impl Window {
    fn admits(&self, share: Share, input: &Input) -> bool {
        let (Some(max_bytes), Some(size_bytes)) = (self.max_bytes, input.stored_bytes()) else {
            return true;
        };
        self.size_bytes < max_bytes
            || self.by_tenant.get(&share.tenant).unwrap_or(&0) + size_bytes <= LIGHT_BYTES
    }
}

impl Intake {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether a request need not be looked at here.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_empty() && self.window.max_bytes.is_none()
    }

    pub fn set_window(&mut self, max_bytes: Option<usize>) {
        self.window.max_bytes = max_bytes;
    }

    pub fn has_waiting(&self, session: SessionId) -> bool {
        self.sessions.contains_key(&session)
    }

    pub fn push(&mut self, share: Share, session: SessionId, input: Input) {
        let (share, count) = self.sessions.entry(session).or_insert((share, 0));
        *count += 1;
        self.waiting.push_back(*share, (session, input));
    }

    /// Follow it with [`Intake::put_back`] or [`Intake::given`].
    pub fn pop(&mut self) -> Option<(Share, SessionId, Input)> {
        let (share, (session, input)) =
            self.waiting.pop_if(|share, (_, input)| self.window.admits(share, input))?;
        Some((share, session, input))
    }

    pub fn put_back(&mut self, share: Share, session: SessionId, input: Input) {
        self.waiting.push_front(share, (session, input));
    }

    /// `stored` is its size if it appended entries, and the number of the next record.
    pub fn given(
        &mut self,
        share: Share,
        session: SessionId,
        stored: Option<(usize, RecordNumber)>,
    ) {
        let (_, count) = self.sessions.get_mut(&session).expect("it was pushed");
        *count -= 1;
        if *count == 0 {
            self.sessions.remove(&session);
        }
        self.waiting.charge(share, REQUEST_COST + stored.map_or(0, |(size_bytes, _)| size_bytes));
        if let Some((size_bytes, until)) = stored.filter(|_| self.window.max_bytes.is_some()) {
            self.window.entries.push_back((until, share.tenant, size_bytes));
            self.window.size_bytes += size_bytes;
            *self.window.by_tenant.entry(share.tenant).or_default() += size_bytes;
        }
    }

    pub fn handle_committed(&mut self, committed: RecordNumber) {
        let Window { entries, size_bytes, by_tenant, .. } = &mut self.window;
        while let Some((_, tenant, entry_bytes)) =
            entries.pop_front_if(|(until, ..)| *until <= committed)
        {
            *size_bytes -= entry_bytes;
            let own_bytes = by_tenant.get_mut(&tenant).expect("every entry is counted");
            *own_bytes -= entry_bytes;
            if *own_bytes == 0 {
                by_tenant.remove(&tenant);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::rig::{batch, session};
    use crate::broker::{Op, Request};

    fn push(intake: &mut Intake, share: Share, size_bytes: usize) {
        let op = Op::Send(batch(0, [&b"k"[..]], &vec![0; size_bytes]));
        intake.push(
            share,
            session(share.tenant),
            Input::Request(Request { id: 0, handle: 1, op }, None),
        );
    }

    /// Lets in what may go, and returns whose it was.
    fn admit(intake: &mut Intake, appended: &mut RecordNumber) -> Vec<u32> {
        let next = || {
            let (share, session, input) = intake.pop()?;
            *appended += 1;
            intake.given(share, session, input.stored_bytes().zip(Some(*appended)));
            Some(share.tenant)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn the_log_goes_by_weight_and_a_light_tenant_waits_for_nobody() {
        let [one, three, light] =
            [(1, 1), (2, 3), (3, 1)].map(|(tenant, weight)| Share { tenant, weight });
        let (mut intake, mut appended, mut admitted) = (Intake::default(), 0, Vec::new());
        intake.set_window(Some(200_000));
        (0..100).for_each(|_| {
            [one, three].into_iter().for_each(|share| push(&mut intake, share, 100_000))
        });
        for _ in 0..40 {
            admitted.extend(admit(&mut intake, &mut appended));
            push(&mut intake, light, 1000);
            assert_eq!(admit(&mut intake, &mut appended), [light.tenant]);
            intake.handle_committed(appended);
        }
        assert_eq!(
            (admitted.len(), admitted.iter().filter(|tenant| **tenant == three.tenant).count()),
            (80, 60)
        );
    }
}
