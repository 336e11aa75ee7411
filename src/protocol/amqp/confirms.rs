//! A channel's publisher confirms. A message is confirmed once every one of its copies is committed.

use std::collections::VecDeque;

use bytes::{BufMut, BytesMut};

use super::frames::put_method;
use super::methods::{BASIC_ACK, BASIC_NACK};

#[derive(Clone, Copy)]
struct Pending {
    /// The copies whose outcome is not known.
    copies: u32,
    has_failed: bool,
    /// Whether the client has been told, out of turn.
    is_told: bool,
}

#[derive(Default)]
pub struct Confirms {
    /// The tag before the first of `pending`.
    settled: u64,
    pending: VecDeque<Pending>,
}

fn put_confirm(out: &mut BytesMut, channel: u16, tag: u64, is_multiple: bool, has_failed: bool) {
    put_method(out, channel, if has_failed { BASIC_NACK } else { BASIC_ACK }, |out| {
        out.put_u64(tag);
        out.put_u8(is_multiple.into());
    });
}

impl Confirms {
    /// Returns the tag of a new message with this many copies. A message with none is confirmed at once and alone,
    /// since some clients pair a return with the next confirm.
    #[inline]
    pub fn add(&mut self, copies: usize, channel: u16, out: &mut BytesMut) -> u64 {
        let tag = self.settled + self.pending.len() as u64 + 1;
        if copies == 0 {
            put_confirm(out, channel, tag, false, false);
        }
        if copies == 0 && self.pending.is_empty() {
            self.settled = tag;
        } else {
            self.pending.push_back(Pending {
                copies: copies as u32,
                has_failed: false,
                is_told: copies == 0,
            });
        }
        tag
    }

    #[inline]
    pub fn settle_copy(&mut self, tag: u64, has_failed: bool) {
        let pending = &mut self.pending[(tag - self.settled - 1) as usize];
        pending.copies -= 1;
        pending.has_failed |= has_failed;
    }

    pub fn size_bytes(&self) -> usize {
        self.pending.len() * size_of::<Pending>()
    }

    /// Confirms the messages that are settled and have none before them that is not.
    pub fn put_due(&mut self, channel: u16, out: &mut BytesMut) {
        // The last tag of the current run of equal outcomes, and whether the run has more.
        let mut run: Option<(u64, bool, bool)> = None;
        while let Some(Pending { has_failed, is_told, .. }) =
            self.pending.pop_front_if(|one| one.copies == 0)
        {
            self.settled += 1;
            if is_told {
                continue;
            }
            if let Some((tag, is_multiple, failed)) =
                run.take_if(|(.., failed)| *failed != has_failed)
            {
                put_confirm(out, channel, tag, is_multiple, failed);
            }
            run = Some((self.settled, run.is_some(), has_failed));
        }
        run.inspect(|&(tag, is_multiple, failed)| {
            put_confirm(out, channel, tag, is_multiple, failed)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::amqp::table::Reader;
    use crate::protocol::amqp::frames::Frame;

    #[test]
    fn a_confirm_waits_for_every_copy_and_never_names_a_tag_twice() {
        let (mut confirms, mut out) = (Confirms::default(), BytesMut::new());
        assert_eq!(
            [2, 1, 0, 1, 1].map(|copies| confirms.add(copies, 1, &mut out)),
            [1, 2, 3, 4, 5]
        );
        for (tag, has_failed) in [(1, false), (2, false), (4, true), (1, false), (5, false)] {
            confirms.settle_copy(tag, has_failed);
            confirms.put_due(1, &mut out);
        }
        let mut rest = &out[..];
        let told = std::iter::from_fn(|| {
            let mut reader = Reader(Frame::take(&mut rest)?.payload);
            Some((reader.u32()?, reader.u64()?, reader.u8()?))
        });
        assert_eq!(
            Vec::from_iter(told),
            [(BASIC_ACK, 3, 0), (BASIC_ACK, 2, 1), (BASIC_NACK, 4, 0), (BASIC_ACK, 5, 0)]
        );
    }
}
