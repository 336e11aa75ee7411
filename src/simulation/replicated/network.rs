//! The network between the brokers, which drops, delays, duplicates and cuts.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BytesMut};
use fastrand::Rng;

use crate::log::format::BLOCK_BYTES;
use crate::raft::{Lane, Message};
use crate::types::crc32c;

#[expect(clippy::large_enum_variant, reason = "nearly every packet is a message")]
pub enum Packet {
    Message(Message),
    /// The connection to the sender has closed.
    Reset,
}

#[derive(Default)]
pub struct Network {
    /// By the time of arrival and a serial number, each with its sender and its receiver.
    in_flight: BTreeMap<(u64, u64), (u32, u32, Packet)>,
    sent: u64,
    /// When the last packet on each connection arrives. Packets overtake it only by a fault.
    last_ms: BTreeMap<(u32, u32, Lane), u64>,
    /// The directions in which nothing passes.
    pub cuts: BTreeSet<(u32, u32)>,
    /// How many packets in a thousand meet a fault.
    pub faults_per_mille: u32,
    /// The checksum of each block of a segment that has been copied, by the file's identity and the position.
    copied: BTreeMap<(u64, u64), u32>,
}

impl Network {
    pub fn push(&mut self, at_ms: u64, from: u32, to: u32, packet: Packet) {
        self.sent += 1;
        self.in_flight.insert((at_ms, self.sent), (from, to, packet));
    }

    /// An interrupted copy resumes with any file of the same identity, so all of those must be alike.
    fn check_copy(&mut self, message: &Message) {
        let blocks = message.blocks().filter(|(file, ..)| file.name.ends_with(".seg"));
        let Some((file, start, bytes)) = blocks else { return };
        for (position, block) in (start..).step_by(BLOCK_BYTES).zip(bytes.chunks(BLOCK_BYTES)) {
            let checksum = crc32c(block);
            let first = *self.copied.entry((file.identity, position)).or_insert(checksum);
            assert_eq!(first, checksum, "two files named {} have one identity", file.name);
        }
    }

    pub fn send(&mut self, from: u32, message: Message, now_ms: u64, random: &mut Rng) {
        self.check_copy(&message);
        // The note returns on the response, which then shows what its sender has promised.
        let (to, lane, note) =
            (message.to().broker(), message.lane, message.binding_term().unwrap_or(0));
        let mut frame = BytesMut::new();
        message.encode(&mut frame).into_iter().for_each(|part| frame.extend_from_slice(&part));
        assert_eq!(frame.get_u32_le() as usize, frame.len());
        let message = Message::decode(frame.freeze(), note).expect("it was just encoded");

        let last_ms = self.last_ms.entry((from, to, lane)).or_default();
        *last_ms = (now_ms + random.u64(..3)).max(*last_ms);
        let (at_ms, late_ms) = (*last_ms, now_ms + random.u64(..700));
        match (random.u32(..1000) < self.faults_per_mille).then(|| random.u8(..8)) {
            None => self.push(at_ms, from, to, Packet::Message(message)),
            Some(0) => {}
            Some(1..=3) if message.is_request() => self.push(at_ms, to, from, Packet::Reset),
            Some(1..=3) => self.push(at_ms, from, to, Packet::Reset),
            Some(4 | 5) => self.push(late_ms, from, to, Packet::Message(message)),
            Some(_) => [at_ms, late_ms]
                .into_iter()
                .for_each(|at_ms| self.push(at_ms, from, to, Packet::Message(message.clone()))),
        }
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.in_flight.first_key_value().map(|((at_ms, _), _)| *at_ms)
    }

    /// The next packet that has arrived, with its sender and its receiver.
    pub fn receive(&mut self, now_ms: u64) -> Option<(u32, u32, Packet)> {
        let mut arrived = std::iter::from_fn(|| {
            Some(self.in_flight.first_entry().filter(|first| first.key().0 <= now_ms)?.remove())
        });
        arrived.find(|(from, to, _)| !self.cuts.contains(&(*from, *to)))
    }
}
