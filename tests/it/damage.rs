//! Damaged files on a real disk. `src/log/tests.rs` goes through the cases byte by byte.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use crate::harness::*;

/// A stopped broker whose topic fills several segments.
pub fn with_history() -> Broker {
    let mut broker = Broker::start(1);
    broker.pipe("produce t", &lines(0..1200, 10_000));
    wait_until("four sealed segments", || broker.files(".idx").len() >= 4);
    // Checkpoints wait behind seals, and a stop drops one that is still waiting.
    wait_until("a checkpoint past the first segment", || replay_start(&broker) > 0);
    broker.pipe("produce t", b"the last message\n");
    broker.stop(Signal::TERM);
    broker
}

/// The segment that the newer checkpoint names, in the first field behind its envelope.
fn replay_start(broker: &Broker) -> u64 {
    let segment_of = |name| {
        let bytes = fs::read(&broker.files(name)[0]).unwrap();
        u64::from_le_bytes(bytes[20..28].try_into().unwrap())
    };
    segment_of("checkpoint-a").max(segment_of("checkpoint-b"))
}

pub fn flip(path: &Path, at: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let at = at(&bytes);
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

pub fn find(bytes: &[u8], text: &str) -> Option<usize> {
    memchr::memmem::find(bytes, text.as_bytes())
}

#[test]
fn damage_to_an_acknowledged_tail_stops_the_start_and_names_the_file() {
    let broker = with_history();
    let segment = broker
        .files(".seg")
        .into_iter()
        .find(|path| find(&fs::read(path).unwrap(), "the last").is_some())
        .unwrap();
    flip(&segment, |bytes| find(bytes, "the last").unwrap());
    assert!(broker.refusal().contains(segment.to_str().unwrap()));
}

#[test]
fn a_bad_old_entry_fails_its_read_and_can_be_stepped_over() {
    let mut broker = with_history();
    flip(&broker.files(".seg")[0], |bytes| find(bytes, " 50\x11").unwrap());
    broker.launch();
    let output = broker.run("consume t --from earliest", b"");
    let (error, printed) =
        (String::from_utf8(output.stderr).unwrap(), output.stdout.len() as u64 / 10_001);
    assert!(printed <= 50 && output.stdout == lines(0..printed, 10_000));
    assert!(
        output.status.code() == Some(1) && error.contains(&format!("offsets {printed} to")),
        "{error}"
    );
    assert!(broker.pipe("consume t --from 100 --count 1100", b"") == lines(100..1200, 10_000));
}

#[test]
fn bad_indexes_and_one_bad_checkpoint_are_rebuilt() {
    let mut broker = with_history();
    let indexes = broker.files(".idx");
    fs::remove_file(&indexes[0]).unwrap();
    flip(&indexes[1], |bytes| bytes.len() - 1);
    flip(&broker.files("checkpoint-a")[0], |_| 25);
    broker.launch();
    assert!(broker.pipe("consume t --from earliest --count 1200", b"") == lines(0..1200, 10_000));
    assert_eq!(
        broker.log().matches("WARN").count(),
        3 + broker.log().matches("tmpfs").count()
            + broker.log().matches("portable runtime").count(),
        "{}",
        broker.log()
    );
}

#[test]
fn a_lost_or_foreign_catalog_deletes_no_data() {
    let (mut broker, mut other) = (with_history(), Broker::start(1));
    other.pipe("produce t", b"x\n");
    other.stop(Signal::TERM);
    let (catalog, segments) = (broker.data_dir().join("catalog"), broker.files(".seg"));
    let own = fs::read(&catalog).unwrap();
    fs::remove_file(&catalog).unwrap();
    assert!(broker.refusal().contains("catalog is missing"));
    fs::copy(other.data_dir().join("catalog"), &catalog).unwrap();
    assert!(broker.refusal().contains("never heard of"));

    fs::write(&catalog, own).unwrap();
    broker.launch();
    assert!(broker.files(".seg").starts_with(&segments));
    assert_eq!(broker.json("topics describe t")["msgInCounter"], 1201);
}
