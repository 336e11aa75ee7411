use std::collections::BTreeMap;

use fastrand::Rng;
use futures_util::FutureExt;

use super::memory::MemoryStore;
use super::*;
use crate::log::memory_disk::MemoryDisk;

const NAMES: [&str; 3] = ["a", "b", "c"];

type Files = BTreeMap<&'static str, Vec<u8>>;

fn read_all(clock: &MemoryDisk, disk: &ObjectDisk) -> Files {
    let read = |name| match clock.run(disk.read(name, u64::MAX)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        bytes => Some((name, bytes.unwrap())),
    };
    NAMES.into_iter().filter_map(read).collect()
}

fn write(disk: &ObjectDisk, name: &str, position: usize, bytes: &[u8]) -> IoFuture<()> {
    disk.open_for_writing(name).now_or_never().unwrap().unwrap().write(
        position as u64,
        bytes.len(),
        &mut |buffer| buffer.copy_from_slice(bytes),
    )
}

/// Makes one change, and the same to `files`.
fn change(disk: &ObjectDisk, files: &mut Files, random: &mut Rng) {
    let [name, other] = [(); 2].map(|()| NAMES[random.usize(..3)]);
    let bytes =
        vec![random.u8(1..); [random.usize(..300), SMALL_BYTES][usize::from(random.u8(..20) == 0)]];
    drop(match (random.u8(..12), files.get_mut(name)) {
        (0, _) | (_, None) => {
            files.entry(name).or_default().resize(bytes.len(), 0);
            disk.allocate(name, bytes.len() as u64)
        }
        (1, _) => {
            files.insert(name, bytes.clone());
            disk.write(name, bytes.into())
        }
        (2, _) => {
            files.remove(name);
            disk.remove(name)
        }
        (3, _) if name != other => {
            files.remove(name).map(|moved| files.insert(other, moved));
            disk.rename(name, other)
        }
        (kind, Some(file)) => {
            let position = if kind == 4 { random.usize(..=file.len()) } else { file.len() };
            file.resize(file.len().max(position + bytes.len()), 0);
            file[position..][..bytes.len()].copy_from_slice(&bytes);
            write(disk, name, position, &bytes)
        }
    });
}

/// The old owner keeps running, and its requests finish in any order among the new owner's.
#[test]
fn a_new_owner_finds_all_that_was_confirmed_and_the_old_one_confirms_no_more() {
    for seed in 0..300 {
        let (random, clock, store) =
            (&mut Rng::with_seed(seed), MemoryDisk::default(), Rc::new(MemoryStore::default()));
        let (mut disk, mut files) = (clock.run(store.take(&clock)).unwrap(), Files::new());
        for _ in 0..4 {
            // Every state since the last that was confirmed.
            let mut possible = vec![files.clone()];
            for _ in 0..random.usize(..150) {
                change(&disk, &mut files, random);
                possible.push(files.clone());
                let mut steps = random.usize(..6);
                if clock
                    .run_while(
                        || {
                            steps = steps.saturating_sub(1);
                            steps > 0 && clock.step(random)
                        },
                        disk.sync_directory(),
                    )
                    .transpose()
                    .unwrap()
                    .is_some()
                {
                    possible = vec![files.clone()];
                }
            }
            let taking = store.take(&clock);
            drop(disk.write("a", vec![0].into()));
            let mut late = disk.sync_directory();
            let mut outcome = None;
            let mut go_on = || {
                if outcome.is_none() {
                    outcome = (&mut late).now_or_never();
                }
                clock.step(random)
            };
            disk = clock.run_while(&mut go_on, taking).unwrap().unwrap();
            while go_on() {}
            assert!(matches!(outcome, Some(Err(_))), "seed {seed}");
            files = read_all(&clock, &disk);
            assert!(possible.contains(&files), "seed {seed}");
        }
    }
}

#[test]
fn objects_follow_the_data_and_not_the_writes() {
    let (clock, store) = (MemoryDisk::default(), Rc::new(MemoryStore::default()));
    let disk = clock.run(store.take(&clock)).unwrap();
    let settled = || {
        while clock.step(&mut Rng::with_seed(0)) {}
        store.objects.borrow().len()
    };
    clock.run(disk.allocate("a", 0)).unwrap();
    (0..6400).for_each(|number| {
        clock.run(write(&disk, "a", 100 * number, &[number as u8; 100])).unwrap()
    });
    assert!(settled() < 100 + 2 * RUN_WRITES);
    let disk = clock.run(store.take(&clock)).unwrap();
    assert!(
        read_all(&clock, &disk)["a"]
            .chunks(100)
            .zip(0..)
            .all(|(bytes, number): (_, usize)| bytes == [number as u8; 100])
    );
    drop(disk.remove("a"));
    clock.run(disk.sync_directory()).unwrap();
    assert_eq!(settled(), 1);
}

#[test]
fn a_damaged_or_missing_object_is_an_error_and_never_an_empty_shard() {
    let (clock, store) = (MemoryDisk::default(), Rc::new(MemoryStore::default()));
    let disk = clock.run(store.take(&clock)).unwrap();
    drop(disk.allocate("a", 1));
    clock.run(disk.sync_directory()).unwrap();
    let (id, whole) = store.objects.borrow_mut().pop_first().unwrap();
    assert!(clock.run(store.take(&clock)).is_err());
    for at in (0..whole.len()).filter(|at| *at != whole.len() - 6) {
        let mut bytes = whole.to_vec();
        bytes[at] ^= 1;
        store.objects.borrow_mut().insert(id, bytes.into());
        assert!(clock.run(store.take(&clock)).is_err(), "byte {at}");
    }
}

/// Owners are deposed at any point, also before their first commit, and keep uploading afterwards.
#[test]
fn the_objects_alone_give_all_that_was_confirmed() {
    let mut skipped_objects = 0;
    for seed in 0..300 {
        let (random, clock, store) =
            (&mut Rng::with_seed(seed), MemoryDisk::default(), Rc::new(MemoryStore::default()));
        // Every state since the last that was confirmed.
        let (mut possible, mut deposed) = (vec![Files::new()], Vec::new());
        for _ in 0..8 {
            if random.bool() {
                let found = store.recover().unwrap();
                assert_eq!(found.missing_objects, [], "seed {seed}");
                skipped_objects += found.skipped_objects;
            }
            let disk = clock.run(store.take(&clock)).unwrap();
            let mut files = read_all(&clock, &disk);
            assert!(possible.contains(&files), "seed {seed}");
            // As the log does when it opens, write something before confirming anything.
            drop(disk.allocate("manifest", 0));
            let mut has_confirmed = false;
            let (most_changes, most_steps) = ([3, 150][random.usize(..2)], random.usize(2..7));
            for _ in 0..random.usize(..most_changes) {
                change(&disk, &mut files, random);
                possible.push(files.clone());
                let mut steps = random.usize(..most_steps);
                let go_on = || {
                    steps = steps.saturating_sub(1);
                    steps > 0 && clock.step(random)
                };
                if clock.run_while(go_on, disk.sync_directory()).transpose().unwrap().is_some() {
                    possible = vec![files.clone()];
                    has_confirmed = true;
                }
            }
            // No later state may include a change that an owner makes after it was deposed, unless
            // its successors have stored nothing.
            for (disk, files) in &mut deposed {
                change(disk, files, random);
                if !has_confirmed {
                    possible.push(files.clone());
                }
                drop(disk.sync_directory().now_or_never());
            }
            deposed.push((disk, files));
        }
    }
    assert!(skipped_objects > 0);
}

/// A store in which one owner has committed ten objects, one at a time.
fn ten_commits() -> (MemoryDisk, Rc<MemoryStore>) {
    let (clock, store) = (MemoryDisk::default(), Rc::new(MemoryStore::default()));
    let disk = clock.run(store.take(&clock)).unwrap();
    drop(disk.allocate("a", 0));
    (0..10).for_each(|number| clock.run(write(&disk, "a", number, &[1])).unwrap());
    (clock, store)
}

#[test]
fn a_missing_committed_object_is_refused_and_never_taken_for_the_end() {
    for number in 0..9 {
        let ((_, store), id) = (ten_commits(), ObjectId { epoch: 1, number });
        store.objects.borrow_mut().remove(&id).unwrap();
        let error = store.recover().unwrap_err().to_string();
        assert_eq!(error, format!("object {id} is missing, and it was committed"));
    }
}

#[test]
fn missing_data_of_an_earlier_epoch_is_reported() {
    let ((clock, store), id) = (ten_commits(), ObjectId { epoch: 1, number: 4 });
    let disk = clock.run(store.take(&clock)).unwrap();
    clock.run(write(&disk, "a", 10, &[1])).unwrap();
    store.objects.borrow_mut().remove(&id).unwrap();
    assert_eq!(store.recover().unwrap().missing_objects, [id]);
}
