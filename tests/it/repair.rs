//! `geminga verify` and `geminga repair`. The simulation goes through far more kinds of damage.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::Value;

use crate::damage::{find, flip, with_history};
use crate::harness::*;

fn contents(broker: &Broker) -> BTreeMap<PathBuf, u32> {
    broker
        .files("")
        .into_iter()
        .map(|path| (path.clone(), crc32c::crc32c(&fs::read(path).unwrap())))
        .collect()
}

/// The one run of offsets that a repair would give up.
fn loss(broker: &Broker) -> std::ops::Range<u64> {
    let output =
        broker.run(&format!("verify --json --data-dir {}", broker.data_dir().display()), b"");
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    let [[first, last]]: [[u64; 2]; 1] =
        serde_json::from_value(found["losses"][0]["offsets"].clone()).unwrap();
    assert_eq!(
        (output.status.code(), &found["losses"][0]["topic"]),
        (Some(1), &"persistent://public/default/t".into())
    );
    first..last + 1
}

fn all_but(lost: &std::ops::Range<u64>) -> Vec<u8> {
    [lines(0..lost.start, 10_000), lines(lost.end..1200, 10_000), b"the last message\n".to_vec()]
        .concat()
}

#[test]
fn a_repair_names_its_offsets_asks_first_and_keeps_all_the_others() {
    let mut broker = with_history();
    broker.launch();
    broker.ok("subscriptions create t s --from earliest");
    assert!(broker.offline("verify", b"").1.contains("locked by another broker"));
    broker.kill();
    let (code, said) = broker.offline("verify", b"");
    assert!(code == Some(0) && said.contains("all is sound"), "{said}");

    let segment = broker.files(".seg").remove(0);
    flip(&segment, |bytes| find(bytes, " 50\x11").unwrap());
    let (damaged, lost) = (contents(&broker), loss(&broker));
    assert!(lost.contains(&50) && lost.end - lost.start < 20);
    for answer in ["", "no\n"] {
        let (code, said) = broker.offline("repair", answer.as_bytes());
        assert!(
            said.contains(segment.to_str().unwrap())
                && said.contains(&format!("offsets {} to {}", lost.start, lost.end - 1)),
            "{said}"
        );
        assert_eq!((code, contents(&broker)), (Some(1), damaged.clone()));
    }
    assert_eq!(broker.offline("repair", b"yes\n").0, Some(0));
    assert_eq!((broker.offline("verify", b"").0, broker.files(".damaged").len()), (Some(0), 1));

    broker.launch();
    let count = 1201 - (lost.end - lost.start);
    assert!(broker.pipe(&format!("consume t -s s --count {count}"), b"") == all_but(&lost));
    assert_eq!((broker.backlog("t"), broker.stat("t", "endOffset")), (0, 1201));
}

#[test]
fn a_lost_segment_costs_its_offsets_and_a_lost_manifest_nothing() {
    let mut broker = with_history();
    fs::remove_file(&broker.files("manifest")[0]).unwrap();
    assert!(broker.refusal().contains("geminga repair"));
    assert!(broker.offline("repair --yes", b"").1.contains("gives up nothing"));
    broker.launch();
    assert!(broker.read_all("t") == all_but(&(0..0)));
    broker.stop(Signal::TERM);

    fs::remove_file(&broker.files(".pack")[1]).unwrap();
    let lost = loss(&broker);
    assert_eq!(broker.offline("repair --yes", b"").0, Some(0));
    broker.launch();
    let count = 1201 - (lost.end - lost.start);
    assert!(
        broker.pipe(&format!("consume t --from earliest --count {count}"), b"") == all_but(&lost)
    );
}

#[test]
fn without_checkpoints_every_message_is_kept_and_the_cost_is_said() {
    let mut broker = with_history();
    ["checkpoint-a", "checkpoint-b"].iter().for_each(|name| flip(&broker.files(name)[0], |_| 25));
    let (code, said) = broker.offline("repair --yes", b"");
    assert!(
        code == Some(0) && said.contains("its subscriptions") && !said.contains("offsets"),
        "{said}"
    );
    broker.launch();
    assert!(broker.read_all("t") == all_but(&(0..0)));
}

#[test]
fn what_is_no_data_directory_is_left_alone() {
    let broker = Broker::stopped(1, &[]);
    for command in ["verify", "repair --yes"] {
        let (code, said) = broker.offline(command, b"");
        assert!(
            code == Some(1) && said.contains("not a data directory") && !broker.data_dir().exists(),
            "{said}"
        );
    }
}

#[test]
fn for_a_shard_that_is_wholly_lost_it_says_that_messages_are() {
    let broker = with_history();
    broker.files("").iter().for_each(|file| std::fs::remove_file(file).unwrap());
    let (code, said) = broker.offline("repair --yes", b"");
    assert!(code == Some(0) && said.contains("offsets may be given out again"), "{said}");
}
