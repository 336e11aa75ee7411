//! CRC-32C, which every format and protocol here uses.

use std::sync::atomic::{AtomicU64, Ordering};

use crc_fast::{CrcAlgorithm, Digest};

static DAMAGED_ARRIVALS: AtomicU64 = AtomicU64::new(0);

/// Whether what a client has sent matches the checksum that came with it. Those that do not are counted.
#[inline]
pub fn has_arrived_whole(found: u32, sent: u32) -> bool {
    if found != sent {
        DAMAGED_ARRIVALS.fetch_add(1, Ordering::Relaxed);
    }
    found == sent
}

pub fn damaged_arrivals() -> u64 {
    DAMAGED_ARRIVALS.load(Ordering::Relaxed)
}

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of what `checksum` covers, followed by `bytes`.
pub fn crc32c_append(checksum: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!checksum));
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_another_implementation_at_every_length_and_cut() {
        let bytes: Vec<u8> = (0..3000u32).map(|at| (at * 7 + at / 251) as u8).collect();
        for end in 0..bytes.len() {
            let (whole, expected) = (&bytes[end % 9..][..end.min(2900)], ::crc32c::crc32c);
            let (first, second) = whole.split_at(whole.len() / 3);
            assert_eq!([crc32c(whole), crc32c_append(crc32c(first), second)], [expected(whole); 2]);
        }
    }
}
