//! A shard's files: segments, indexes, the manifest and checkpoints, and the state records inside
//! them.
//!
//! Each piece of the input is a step, named by its first byte. Some write a log, and others then
//! change its bytes, with or without making the checksums right again. Whatever comes of that,
//! opening it gives an error or a broker that serves, and a repair gives one that opens.

use std::rc::Rc;
use std::task::{Context, Waker};

use bytes::Bytes;

use super::{SEPARATOR, pieces};
use crate::engine::rig::{OPTIONS, PARTITION, Rig, session};
use crate::engine::{
    AdminOp, Broker, LogCommand, Op, PartitionSpec, Request, Restore, Salvage, Subscribe,
};
use crate::format::{Entry, EntryHeader, Footprint, Layout};
use crate::log::format::{BLOCK_BYTES, GROUP_HEADER_BYTES};
use crate::log::memory_disk::{Files, MemoryDisk};
use crate::log::{self, Log, LogError, LogOptions, RESERVE, Record};
use crate::types::policy::{Retention, Rules};
use crate::types::{Now, SubscriptionType, TrackId, crc32c, crc32c_append};

const LOG: LogOptions = LogOptions {
    segment_bytes: 4 * BLOCK_BYTES as u64,
    commit_bytes: BLOCK_BYTES,
    commit_depth: 2,
    index_cache_bytes: 0,
    settle_ms: 0,
};
const MAX_STEPS: usize = 40;

fn settle(disk: &MemoryDisk, log: &mut Log) -> Result<(), LogError> {
    let (cx, mut random) = (&mut Context::from_waker(Waker::noop()), fastrand::Rng::with_seed(0));
    loop {
        log.hurry(log.positions().appended);
        log.poll(cx, 0)?;
        if !disk.step(&mut random) && !log.has_paused_work() {
            return Ok(());
        }
    }
}

fn open(disk: &MemoryDisk) -> Result<(Log, Broker), LogError> {
    let mut restore = Restore::new(OPTIONS, |id| id == PARTITION);
    let log = disk.run(Log::open(Rc::new(disk.clone()), LOG, &mut restore))?;
    let broker = restore.finish(log.positions().appended);
    Ok((log, broker))
}

fn write(steps: &[&[u8]]) -> Files {
    let disk = MemoryDisk::default();
    disk.run(Log::create(&disk, LOG)).unwrap();
    let (mut log, mut ends) = (open(&disk).unwrap().0, [0; 2]);
    for step in steps {
        match step {
            [b'C', state @ ..] => {
                log.begin_checkpoint();
                log.add_to_checkpoint(state, true);
            }
            [b'S', change @ ..] => log.append(Record::State(change.to_vec()), 0),
            [kind @ (b'E' | b'K'), body @ ..] => {
                let (track, end) = if *kind == b'E' {
                    (PARTITION.into(), &mut ends[0])
                } else {
                    (TrackId::compacted(1), &mut ends[1])
                };
                let body = Bytes::copy_from_slice(body);
                let header = EntryHeader {
                    partition: PARTITION,
                    track,
                    first_offset: std::mem::replace(end, *end + 2),
                    count: 2,
                    append_time_ms: *end,
                    publish_mark_ms: *end,
                    has_log_append_time: false,
                    transaction: None,
                    clock_offset_ms: 0,
                    layout: Layout::Native,
                    producer: None,
                    deliver_at_ms: None,
                    checksum: crc32c(&body),
                };
                log.append(
                    Record::Entry(Entry { header, footprint: Footprint::of(&body), body }),
                    0,
                );
            }
            _ => {}
        }
        settle(&disk, &mut log).unwrap();
    }
    disk.files().into_iter().filter(|(name, _)| name != RESERVE).collect()
}

fn number(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(
        bytes
            .get(at..at + size)?
            .iter()
            .rev()
            .fold(0, |number, byte| number << 8 | usize::from(*byte)),
    )
}

fn put(bytes: &mut [u8], at: usize, checksum: u32) {
    bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
}

/// Returns the checksum and the size of the record at the front.
fn reseal_record(bytes: &mut [u8]) -> Option<(u32, usize)> {
    let body = 16 + number(bytes, 6, 2)?;
    let end = body + number(bytes, 8, 4)?;
    let of_body = crc32c(bytes.get(body..end)?);
    put(bytes, 12, of_body);
    let checksum = crc32c(&bytes[4..body]);
    put(bytes, 0, checksum);
    Some((checksum, end))
}

fn reseal(file: &mut [u8]) -> Option<()> {
    if file.starts_with(b"GMIX") {
        for span in (28..20usize.checked_add(number(file, 8, 8)?)?).step_by(48) {
            let (rows, position) = (number(file, span + 36, 4)?, number(file, span + 40, 4)?);
            let checksum = crc32c(
                file.get(position..position + 32 * rows).filter(|_| span + 48 <= file.len())?,
            );
            put(file, span + 44, checksum);
        }
    }
    if !file.starts_with(b"GMLG") {
        let checksum =
            crc32c_append(crc32c(file.get(..16)?), file.get(20..)?.get(..number(file, 8, 8)?)?);
        put(file, 16, checksum);
        return Some(());
    }
    let mut previous = None;
    for start in (0..file.len()).step_by(BLOCK_BYTES) {
        let group = &mut file[start..];
        if group.starts_with(b"GMLG") {
            let (mut at, mut of_records, size) = (GROUP_HEADER_BYTES, 0, number(group, 56, 4)?);
            while let Some((checksum, size)) = group.get_mut(at..size).and_then(reseal_record) {
                at += size;
                of_records = crc32c_append(of_records, &checksum.to_le_bytes());
            }
            previous.into_iter().for_each(|previous| put(group, 64, previous));
            put(group, 68, of_records);
            put(group, 72, *previous.insert(crc32c(&group[..72])));
        }
    }
    Some(())
}

/// Reads the partition in every way, compacts it and trims it.
fn serve(disk: &MemoryDisk, mut log: Log, mut broker: Broker) -> Result<(), LogError> {
    let rules = Rules {
        retention: Retention { time_ms: Some(1), size_bytes: Some(1) },
        ..Rules::default()
    };
    broker.handle_partition(&PartitionSpec {
        budgets: Default::default(),
        id: PARTITION,
        name: &"t".into(),
        persistent: true,
        index: None,
        rules,
        inherited: &[],
    });
    let mut ops = vec![
        (0, Op::Admin(PARTITION, AdminOp::Describe)),
        (0, Op::Admin(PARTITION, AdminOp::Compact)),
    ];
    for (handle, name, reads_compacted) in
        [(1, None, false), (2, None, true), (3, Some("s".into()), false)]
    {
        let (kind, consumer) = (SubscriptionType::Exclusive, String::new());
        let subscribe = Subscribe {
            partition: PARTITION,
            subscription: name,
            kind,
            start: 0,
            consumer,
            reads_compacted,
            filter: None,
            queue_options: None,
            entry_settings: None,
        };
        ops.extend([
            (handle, Op::Subscribe(subscribe)),
            (handle, Op::Flow { messages: 100, size_bytes: u32::MAX }),
        ]);
    }
    for (handle, op) in ops {
        broker.handle_request(session(handle), Request { id: 1, handle, op }, Now::default());
    }
    for round in 0..30 {
        let now = Now { unix_ms: 1 << 40, steady_ms: 200 * round, ..Now::default() };
        broker.maintain(now, &log);
        broker.handle_room(true);
        broker.dispatch(&crate::engine::rig::Topics::default(), now);
        while let Some(command) = broker.poll_command() {
            match command {
                LogCommand::Append(record) => log.append(record, 0),
                LogCommand::Ask(query) => log.ask(query),
                LogCommand::Forget(track) => log.forget(track),
                LogCommand::Trim(track, start) => log.trim(track, start),
            }
        }
        while let Some(answer) = log.poll_answer(&mut Context::from_waker(Waker::noop())) {
            broker.handle_answer(answer);
        }
        settle(disk, &mut log)?;
        broker.handle_committed(log.positions().committed, now);
    }
    Ok(())
}

pub fn segments(data: &[u8]) {
    let steps: Vec<_> = pieces(data).take(MAX_STEPS).collect();
    let mut files = write(&steps);
    for step in steps {
        if let [kind @ (b'P' | b'X'), file, block, at, bytes @ ..] = step {
            let count = files.len();
            let file = files.values_mut().nth(usize::from(*file) % count).expect("it is in range");
            let at = (usize::from(*block) * BLOCK_BYTES + usize::from(*at)) % file.len();
            file[at..].iter_mut().zip(bytes).for_each(|(old, new)| *old = *new);
            (*kind == b'P').then(|| reseal(file));
        }
    }
    let disk = MemoryDisk::with_files(files.clone());
    if let Ok((log, broker)) = open(&disk) {
        serve(&disk, log, broker).unwrap();
    }

    let (disk, mut salvage) = (MemoryDisk::with_files(files), Salvage::new(|id| id == PARTITION));
    let Ok(survey) = disk.run(log::survey(&disk, &disk.names(), &mut salvage, &|_| {})) else {
        return;
    };
    salvage.give_up();
    let Ok((state, tracks)) = salvage.state() else { return };
    if disk.run(log::repair(&disk, &survey, &state, &tracks)).is_ok() {
        let (log, broker) = open(&disk).unwrap();
        serve(&disk, log, broker).unwrap();
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut rig, mut steps) = (Rig::new(OPTIONS, true), Vec::new());
    let generation = rig.join(1, SubscriptionType::Shared, 100);
    for round in 0..4 {
        rig.send(&[round, 9]);
        rig.ack(1, generation, 2 * u64::from(round)..2 * u64::from(round) + 1);
    }
    rig.call(2, Op::Admin(PARTITION, AdminOp::Compact));
    for record in &rig.records {
        steps.push(match record {
            Record::Entry(entry) => {
                [if entry.header.track.is_compacted() { b"K" } else { b"E" }, &entry.body[..]]
                    .concat()
            }
            Record::State(change) => [b"S", &change[..]].concat(),
        });
    }
    let whole = steps.join(SEPARATOR);
    let checkpoint = [b"C", &rig.broker.encode_state()[..]].concat();
    let patches = (0..12).flat_map(|file| {
        [vec![b'P', file, 0, 40, 1], vec![b'P', file, 1, 100, 1], vec![b'X', file, 0, 90, 1]]
    });
    let patched = patches.map(|patch| [&whole[..], &checkpoint, &patch].join(SEPARATOR));
    patched.chain([whole.clone()]).collect()
}
