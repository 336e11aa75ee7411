//! The log on a disk in memory: power cuts, damage and shortage. `kill -9` cannot test these, since
//! it loses nothing that was written.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;

use bytes::Bytes;

use super::memory_disk::MemoryDisk;
use super::*;
use crate::format::{EntryHeader, Footprint};
use crate::types::{Clock, PartitionId, crc32c};

const OPTIONS: LogOptions = LogOptions {
    segment_bytes: 96 << 10,
    commit_bytes: 12 << 10,
    commit_depth: 4,
    index_cache_bytes: 1024,
    settle_ms: 500,
};

/// Each partition's next offset. Every entry here has one message.
#[derive(Clone, Debug, Default, PartialEq)]
struct Ends {
    next: BTreeMap<u64, Offset>,
    deleted: BTreeSet<u64>,
}

impl Replay for Ends {
    fn restore(&mut self, checkpoint: &[u8]) -> Result<(), String> {
        self.next = if checkpoint.is_empty() {
            BTreeMap::new()
        } else {
            serde_json::from_slice(checkpoint).unwrap()
        };
        Ok(())
    }

    fn apply(&mut self, record: RecordView<'_>) -> Result<(), String> {
        if let RecordView::Entry { header, .. } = record {
            let next = self.next.entry(header.partition.0).or_default();
            assert_eq!(
                std::mem::replace(next, header.first_offset + 1),
                header.first_offset,
                "a gap or a repeat"
            );
        }
        Ok(())
    }

    fn tracks(&mut self) -> Result<Vec<(TrackId, Offset)>, String> {
        Ok(self
            .next
            .keys()
            .filter(|id| !self.deleted.contains(id))
            .map(|id| (TrackId(*id), 0))
            .collect())
    }
}

struct Rig {
    disk: MemoryDisk,
    log: Log,
    ends: Ends,
    /// Entries appended since the log was last opened and not yet committed, by record number.
    unacked: VecDeque<(RecordNumber, u64, Bytes)>,
    /// What each partition is known to hold: acknowledged, or read after a recovery.
    known: BTreeMap<u64, Vec<Bytes>>,
    random: fastrand::Rng,
    now_ms: u64,
}

fn open(disk: &MemoryDisk, ends: &mut Ends) -> Result<Log, LogError> {
    disk.run(Log::open(Rc::new(disk.clone()), OPTIONS, ends))
}

fn ask(disk: &MemoryDisk, log: &mut Log, query: Query) -> Answer {
    log.ask(query);
    loop {
        if let Some(answer) = log.poll_answer(&mut Context::from_waker(Waker::noop())) {
            return answer;
        }
        disk.step(&mut fastrand::Rng::with_seed(0));
    }
}

fn read_all(disk: &MemoryDisk, log: &mut Log, partition: u64) -> Result<Vec<Bytes>, LogError> {
    let mut bodies = Vec::new();
    loop {
        let query = Query::Entries {
            track: TrackId(partition),
            ticket: 0,
            offset: bodies.len() as u64,
            until: Offset::MAX,
        };
        let Answer::Entries { entries, .. } = ask(disk, log, query) else {
            panic!("another kind of answer")
        };
        let entries = entries?;
        if entries.is_empty() {
            return Ok(bodies);
        }
        for entry in entries {
            assert_eq!(entry.header.first_offset, bodies.len() as u64);
            bodies.push(entry.body);
        }
    }
}

impl Rig {
    fn new(seed: u64) -> Self {
        let (disk, mut ends) = (MemoryDisk::default(), Ends::default());
        disk.run(Log::create(&disk, OPTIONS)).unwrap();
        let log = open(&disk, &mut ends).unwrap();
        let random = fastrand::Rng::with_seed(seed);
        Self {
            disk,
            log,
            ends,
            unacked: VecDeque::new(),
            known: BTreeMap::new(),
            random,
            now_ms: 0,
        }
    }

    /// Several segments, with three partitions in each, shut down cleanly.
    fn with_history() -> Self {
        let mut rig = Self::new(1);
        for index in 0..90 {
            rig.append(index % 3, 3000);
            if index % 4 == 0 {
                rig.settle();
            }
        }
        rig.settle();
        rig
    }

    fn append(&mut self, partition: u64, size_bytes: usize) {
        let mut body = vec![0; size_bytes];
        self.random.fill(&mut body);
        let (body, next) = (Bytes::from(body), self.ends.next.entry(partition).or_default());
        let header = EntryHeader {
            layout: Default::default(),
            publish_mark_ms: *next * 10 + 1010,
            has_log_append_time: false,
            transaction: None,
            clock_offset_ms: 0,
            partition: PartitionId(partition),
            track: TrackId(partition),
            first_offset: std::mem::replace(next, *next + 1),
            count: 1,
            append_time_ms: *next * 10,
            producer: None,
            deliver_at_ms: None,
            checksum: crc32c(&body),
        };
        self.unacked.push_back((self.log.positions().appended, partition, body.clone()));
        self.log.append(
            Record::Entry(Entry { header, body, footprint: Footprint::default() }),
            self.now_ms,
        );
    }

    fn poll(&mut self) -> Result<(), LogError> {
        self.now_ms += self.random.u64(..60);
        if self.log.wants_checkpoint() {
            self.log.begin_checkpoint();
            self.log.add_to_checkpoint(&serde_json::to_vec(&self.ends.next).unwrap(), true);
        }
        self.log.poll(&mut Context::from_waker(Waker::noop()), self.now_ms)?;
        while let Some((_, partition, body)) =
            self.unacked.pop_front_if(|(number, ..)| *number < self.log.positions().committed)
        {
            self.known.entry(partition).or_default().push(body);
        }
        Ok(())
    }

    fn settle(&mut self) {
        for _ in 0..100_000 {
            self.poll().unwrap();
            if !self.disk.step(&mut self.random)
                && self.log.is_settled()
                && !self.log.wants_checkpoint()
            {
                return;
            }
        }
        panic!("the log never settles");
    }

    fn delete(&mut self, partition: u64) {
        self.settle();
        self.log.forget(TrackId(partition));
        self.ends.deleted.insert(partition);
        self.known.remove(&partition);
    }

    /// Cuts the power, also during recovery, and checks that acknowledged entries survive and that
    /// no dropped entry reappears.
    fn crash(&mut self) {
        self.disk.cut_power(&mut self.random);
        while self.random.bool() {
            let mut ends = self.ends.clone();
            let opening = Log::open(Rc::new(self.disk.clone()), OPTIONS, &mut ends);
            let mut steps = 0..self.random.usize(..50);
            let proceed = || steps.next().is_some() && self.disk.step(&mut self.random);
            self.disk.run_while(proceed, opening).transpose().unwrap();
            self.disk.cut_power(&mut self.random);
        }
        self.log = open(&self.disk, &mut self.ends).unwrap();
        for (&partition, &next) in
            self.ends.next.iter().filter(|(id, _)| !self.ends.deleted.contains(id))
        {
            let stored = read_all(&self.disk, &mut self.log, partition).unwrap();
            let known = self.known.entry(partition).or_default();
            let in_doubt = self
                .unacked
                .iter()
                .filter(|(_, id, _)| *id == partition)
                .map(|(.., body)| body.clone());
            let most: Vec<_> = known.iter().cloned().chain(in_doubt).collect();
            assert!(stored.starts_with(known), "partition {partition} lost what was acknowledged");
            assert!(
                most.starts_with(&stored),
                "partition {partition} holds what was not sent in this life"
            );
            assert_eq!(stored.len() as u64, next);
            *known = stored;
        }
        assert!(
            self.known
                .iter()
                .all(|(id, known)| known.is_empty() || self.ends.next.contains_key(id))
        );
        self.unacked.clear();
    }

    fn files(&self, ending: &str) -> Vec<String> {
        self.disk
            .names()
            .into_iter()
            .filter(|name| name.ends_with(ending) && name != RESERVE)
            .collect()
    }

    /// Applies `damage` to a copy of the disk, then opens the copy and reads every known entry.
    fn reopen_damaged(
        &self,
        damage: impl FnOnce(&mut BTreeMap<String, Vec<u8>>),
    ) -> Result<(), LogError> {
        let mut files = self.disk.files();
        damage(&mut files);
        let disk = MemoryDisk::with_files(files);
        let before = disk.names();
        let outcome = open(&disk, &mut Ends::default()).and_then(|mut log| {
            self.known.iter().try_for_each(|(partition, known)| {
                assert!(
                    read_all(&disk, &mut log, *partition)? == *known,
                    "wrong data, and no error"
                );
                Ok(())
            })
        });
        assert!(before.iter().all(|name| disk.names().contains(name)), "a file was deleted");
        outcome
    }
}

#[test]
fn power_cuts_lose_nothing_acknowledged_and_bring_nothing_back() {
    for seed in 0..150 {
        println!("seed {seed}");
        let (mut rig, mut oldest) = (Rig::new(seed), 0);
        for _ in 0..500 {
            match rig.random.u32(..200) {
                0..70 => {
                    let is_huge =
                        rig.random.u8(..100) == 0 || (seed % 4 == 0 && rig.ends.next.is_empty());
                    let size_bytes = if is_huge { 120_000 } else { rig.random.usize(1..5000) };
                    let partition = oldest + rig.random.u64(..2);
                    rig.append(partition, size_bytes);
                }
                70..80 => rig.log.append(Record::State(vec![7; 20]), rig.now_ms),
                80..86 => rig.crash(),
                86..88 => {
                    rig.delete(oldest);
                    oldest += 1;
                }
                _ => _ = rig.disk.step(&mut rig.random),
            }
            rig.poll().unwrap();
        }
        rig.crash();
    }
}

#[test]
fn a_flipped_byte_gives_the_right_data_or_an_error_that_names_the_file() {
    let rig = Rig::with_history();
    assert!(rig.files(".idx").len() >= 2, "the test needs sealed segments");
    let mut errors = 0;
    for (name, size_bytes) in rig
        .disk
        .files()
        .into_iter()
        .filter(|(name, _)| name != RESERVE)
        .map(|(name, bytes)| (name, bytes.len()))
    {
        let headers = (0..size_bytes).step_by(4096).flat_map(|block| [block + 9, block + 85]);
        let step = if name.ends_with(".seg") { 2003 } else { 13 };
        for at in (0..size_bytes).step_by(step).chain(headers).filter(|at| *at < size_bytes) {
            if let Err(error) = rig.reopen_damaged(|files| files.get_mut(&name).unwrap()[at] ^= 4) {
                assert!(error.to_string().contains(&name), "{name} at {at}: {error}");
                assert!(
                    name.ends_with(".seg") || name == "manifest",
                    "{name} should have been rebuilt"
                );
                errors += 1;
            }
        }
    }
    assert!(errors > 100);
}

#[test]
fn a_missing_or_shortened_file_is_rebuilt_or_refused() {
    let rig = Rig::with_history();
    for name in rig.files("") {
        let can_be_rebuilt = name.ends_with(".idx") || name.starts_with("checkpoint");
        let removed = rig.reopen_damaged(|files| _ = files.remove(&name));
        let shortened = rig.reopen_damaged(|files| files.get_mut(&name).unwrap().truncate(30));
        assert_eq!(
            (removed.is_ok(), shortened.is_ok()),
            (can_be_rebuilt, can_be_rebuilt),
            "{name}"
        );
    }
    let error = rig
        .reopen_damaged(|files| files.retain(|name, _| !name.starts_with("checkpoint")))
        .unwrap_err();
    assert!(error.to_string().contains("neither checkpoint"), "{error}");
}

#[test]
fn after_a_clean_stop_losing_the_last_group_with_its_seal_is_not_taken_for_a_torn_write() {
    let mut rig = Rig::new(6);
    for _ in 0..2 {
        rig.append(0, 100);
        rig.settle();
    }
    rig.log.close();
    rig.settle();
    let lose_the_end = |files: &mut BTreeMap<String, Vec<u8>>| {
        files.get_mut("0000000000.seg").unwrap()[8192..].fill(0)
    };
    assert!(rig.reopen_damaged(lose_the_end).unwrap_err().to_string().contains("byte 8192"));
}

#[test]
fn segments_with_nothing_live_are_recycled_and_the_rest_removed() {
    let mut rig = Rig::new(2);
    for partition in 0..5 {
        (0..200).for_each(|_| rig.append(partition, 4000));
        rig.settle();
        assert!(rig.files(".seg").len() >= 8);
        rig.delete(partition);
        rig.settle();
        assert!(rig.files(".seg").len() <= 4, "{:?}", rig.files(".seg"));
    }
    let manifest = rig.log.store.manifest.borrow();
    assert!(manifest.next_file < manifest.next_segment, "no file was used twice");
}

#[test]
fn a_read_stops_where_it_is_told_to() {
    let mut rig = Rig::with_history();
    let query = Query::Entries { track: TrackId(1), offset: 1, until: 3, ticket: 0 };
    let Answer::Entries { entries, .. } = ask(&rig.disk, &mut rig.log, query) else {
        panic!("another kind of answer")
    };
    assert!(entries.unwrap().iter().map(|entry| entry.header.first_offset).eq(1..3));
}

#[test]
fn a_search_by_time_finds_the_first_entry_at_or_after_it() {
    let mut rig = Rig::with_history();
    for (time_ms, expected) in
        [(0, Some(0)), (10, Some(0)), (11, Some(1)), (155, Some(15)), (300, Some(29)), (301, None)]
    {
        for (clock, ahead_ms) in [(Clock::Append, 0), (Clock::Publish, 1000)] {
            let query =
                Query::Time { clock, track: TrackId(1), time_ms: time_ms + ahead_ms, ticket: 0 };
            let Answer::Time { offset, .. } = ask(&rig.disk, &mut rig.log, query) else {
                panic!("another kind of answer")
            };
            assert_eq!(offset.unwrap(), expected, "at {time_ms} by {clock:?}");
        }
    }
}

#[test]
fn zeros_are_written_ahead_only_under_light_load() {
    let zeroed_bytes = |size_bytes| {
        let mut rig = Rig::new(3);
        rig.settle();
        for _ in 0..3 {
            rig.append(0, size_bytes);
            rig.now_ms = 0;
            rig.poll().unwrap();
            rig.disk.step(&mut rig.random);
        }
        rig.log.counters().zeroed_bytes
    };
    assert!(zeroed_bytes(100) > 0);
    assert_eq!(zeroed_bytes(20_000), 0);
}

#[test]
fn a_failed_write_is_final_and_commits_nothing() {
    let mut rig = Rig::new(4);
    rig.settle();
    rig.append(0, 100);
    rig.poll().unwrap();
    rig.disk.fail_one(libc::EIO, &mut rig.random);
    assert!(rig.poll().unwrap_err().to_string().contains("0000000000.seg"));
    assert_eq!(rig.log.positions().committed, 0);
}

fn filled() -> Rig {
    let mut rig = Rig::new(5);
    rig.settle();
    rig.disk.capacity_bytes.set(Some(rig.disk.used_bytes()));
    while !rig.log.is_full() {
        if rig.log.has_room(4000) {
            rig.append(0, 4000);
        }
        rig.settle();
    }
    rig
}

#[test]
fn a_disk_is_full_once_an_entry_has_no_room_and_state_is_still_written() {
    let mut rig = filled();
    let stored = rig.known[&0].len();
    let unused_bytes = OPTIONS.segment_bytes.saturating_sub(rig.log.counters().written_bytes);
    assert!(unused_bytes <= 12 << 10, "it gave up with {unused_bytes} bytes of its segment unused");
    // Many times what the reserve could hold at once.
    for _ in 0..500 {
        rig.log.append(Record::State(vec![7; 20]), rig.now_ms);
        rig.settle();
        assert!(rig.log.is_full() && rig.log.positions().committed == rig.log.positions().appended);
    }

    rig.disk.capacity_bytes.set(None);
    rig.now_ms += 1000;
    rig.settle();
    (0..50).for_each(|_| rig.append(0, 4000));
    rig.settle();
    assert!(!rig.log.is_full() && rig.known[&0].len() == stored + 50);
}

#[test]
fn state_is_still_written_when_others_take_the_room_of_the_reserve() {
    let mut rig = filled();
    rig.log.stop_asking();
    rig.disk.capacity_bytes.set(Some(rig.disk.used_bytes()));
    for _ in 0..4 {
        rig.log.append(Record::State(vec![7; 20]), rig.now_ms);
        rig.settle();
        assert_eq!(rig.log.positions().committed, rig.log.positions().appended);
    }
    assert!(!rig.disk.names().iter().any(|name| name == RESERVE));
}

#[test]
fn an_entry_that_waits_for_room_gets_it_although_the_log_is_closing() {
    let mut rig = Rig::new(5);
    rig.settle();
    rig.log.close();
    assert!(!rig.log.has_room(2 * OPTIONS.segment_bytes as usize));
    rig.settle();
    assert!(rig.log.has_new_room());
}
