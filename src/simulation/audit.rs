//! Checks everything that is stored against the model.

use std::collections::BTreeSet;
use std::sync::mpsc;

use tokio::sync::oneshot;

use super::clients::Client;
use super::world::World;
use crate::engine::{AdminOp, CompactionStatus, EventKind, Op, PartitionStats};
use crate::log::backup::Contents;
use crate::log::memory_disk::MemoryDisk;
use crate::types::policy::{Retention, Rules};
use crate::types::{Offset, PartitionId, Refusal, SubscriptionType};

impl World {
    pub fn ids(&self) -> Vec<PartitionId> {
        self.topics.keys().copied().collect()
    }

    /// Starts an admin call. The caller may wait for the answer or drop the receiver.
    pub fn call(
        &mut self,
        id: PartitionId,
        op: AdminOp,
    ) -> oneshot::Receiver<Result<EventKind, Refusal>> {
        let ((reply, answer), client, shard) =
            (oneshot::channel(), self.next_serial(), self.shard_of(id).expect("it exists"));
        self.clients.insert(client, Client::caller(id, shard, reply));
        self.request(shard, client, 1, Op::Admin(id, op));
        answer
    }

    /// Returns a partition's stats at once. No request may be waiting for room, and no move may be
    /// in progress.
    pub fn describe(&mut self, id: PartitionId) -> PartitionStats {
        let mut answer = self.call(id, AdminOp::Describe);
        let shard = self.shard_of(id).expect("it exists");
        while let Some((session, event)) = self.shards[shard].poll_event() {
            self.receive(shard, session.serial as u32, event);
        }
        match answer.try_recv() {
            Ok(Ok(EventKind::Described(stats))) => *stats,
            other => panic!("{other:?} describes nothing"),
        }
    }

    /// Checks the recovered state against the model. Call right after a start, before any client
    /// has resent anything.
    pub fn check_recovery(&mut self) {
        for id in self.ids() {
            let stats = self.describe(id);
            let topic = self.topics.get_mut(&id).expect("it is listed");
            topic.check_start(stats.start_offset, self.now.unix_ms);
            topic.check_end(stats.end_offset);
            for (name, known) in
                topic.subscriptions.iter().filter(|(_, known)| known.from.is_some())
            {
                let stored = stats.subscriptions.iter().find(|one| one.name == *name);
                let floor =
                    stored.unwrap_or_else(|| panic!("the subscription {name} is lost")).floor;
                assert!(
                    floor <= topic.first_owed(known),
                    "{name} has passed a message that nobody acked"
                );
            }
        }
    }

    /// Reads a topic with a new consumer, checking each message. Returns the offsets received, or
    /// the refusal of a read.
    pub fn drain(
        &mut self,
        id: PartitionId,
        name: Option<&str>,
        reads_compacted: bool,
    ) -> Result<Vec<Offset>, Refusal> {
        let client = self.subscribe(id, name, SubscriptionType::Exclusive, reads_compacted);
        self.grant(client, u32::MAX);
        self.run_until("the end of a topic", |world| {
            world.consumer(client).is_none_or(|one| one.generation.is_some())
                && !world.disks.iter().any(|disk| disk.is_busy())
        });
        let got = self.consumer(client).map(|one| one.got.clone());
        let outcome =
            got.ok_or_else(|| self.clients[&client].closed.clone().expect("it is open or closed"));
        self.disconnect(client);
        outcome
    }

    /// Checks every topic through a reader, a compacted reader and each subscription. No send may
    /// be in flight.
    pub fn check_contents(&mut self) {
        for id in self.ids() {
            let (read, stats) = (self.drain(id, None, false).unwrap(), self.describe(id));
            let topic = self.topics.get_mut(&id).expect("it is listed");
            topic.check_start(stats.start_offset, self.now.unix_ms);
            let end = topic.end();
            let names = topic.subscriptions.keys().cloned().collect::<Vec<_>>();
            assert!(
                read.ends_with(&Vec::from_iter(stats.start_offset..end)),
                "a reader got {read:?} of {end}"
            );

            if topic.rules.compaction_threshold_bytes.is_some() {
                let read = self.drain(id, None, true).unwrap();
                let topic = &self.topics[&id];
                assert_eq!(
                    topic.table(read.iter().copied()),
                    topic.table(0..end),
                    "compaction has lost or revived a key"
                );
            }
            for name in names {
                let got: BTreeSet<_> =
                    self.drain(id, Some(&name), false).unwrap().into_iter().collect();
                let topic = self.topics.get_mut(&id).expect("it is listed");
                topic.note_what_may_go(self.now.unix_ms);
                let known = &topic.subscriptions[&name];
                let mut owed = (topic.first_owed(known).max(stats.start_offset)..end)
                    .filter(|offset| !known.acked.contains(offset));
                assert_eq!(
                    owed.find(|offset| !got.contains(offset)),
                    None,
                    "{name} never got a message"
                );
            }
        }
    }

    /// Stops injecting faults, and checks that everything that was sent is then stored and
    /// readable.
    pub fn calm_down(&mut self) {
        self.planned_crash = None;
        self.disks.iter().for_each(|disk| disk.capacity_bytes.set(None));
        // The last fault may still end the process, once the background task that hit it has
        // cleaned up.
        self.flush();
        self.run_until("the end of a move", |world| !world.is_moving());
        for id in self.ids() {
            self.send(id, 1, 100);
            self.run_until("every receipt", |world| {
                world.producer(id);
                world.topics[&id].durable == world.topics[&id].end()
            });
        }
        self.clients
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|client| self.disconnect(client));
        self.check_contents();
    }

    /// Compacts on demand, and checks that a reader then gets exactly the latest message of each
    /// key.
    pub fn check_compaction(&mut self, id: PartitionId) {
        self.call(id, AdminOp::Compact).close();
        self.run_until("the end of a compaction", |world| {
            world.describe(id).compaction == CompactionStatus::Done
        });
        let topic = &self.topics[&id];
        let latest: BTreeSet<_> = topic.table(0..topic.end()).into_values().collect();
        assert_eq!(self.drain(id, None, true).unwrap(), Vec::from_iter(latest));
    }

    /// Removes all subscriptions and retention, and checks that all but a few segments of space are
    /// freed.
    pub fn check_space_returns(&mut self) {
        for id in self.ids() {
            for subscription in self.describe(id).subscriptions {
                self.call(id, AdminOp::DeleteSubscription { name: subscription.name, force: true })
                    .close();
            }
            let topic = self.topics.get_mut(&id).expect("it is listed");
            topic.subscriptions.clear();
            topic.rules = Rules {
                retention: Retention { time_ms: Some(0), size_bytes: Some(0) },
                ..topic.rules
            };
            self.introduce(id);
        }
        self.run_for(8000);
        for (disk, shard) in self.disks.iter().zip(&self.shards) {
            let files = disk
                .names()
                .iter()
                .filter(|name| name.ends_with(".seg") || name.ends_with(".pack"))
                .count() as u64;
            let live_bytes = shard.log.live_bytes();
            assert!(
                files <= 4 + live_bytes.min(8) + 2 * live_bytes / self.log_options.segment_bytes,
                "{:?} hold {live_bytes} bytes",
                disk.names()
            );
        }
        for id in self.ids() {
            let stats = self.describe(id);
            assert!(stats.tracks.1.is_some() || stats.stored_bytes == 0, "{stats:?}");
        }
    }

    /// Takes a backup while `meanwhile` runs, and checks a broker that is restored from the backup.
    pub fn check_backup(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        self.run_until("the end of a move", |world| !world.is_moving());
        let (mut topics, (reply, listed), now) = (self.topics.clone(), mpsc::channel(), self.now);
        for (index, shard) in self.shards.iter_mut().enumerate() {
            let reply = reply.clone();
            shard.begin_backup(Box::new(move |files| reply.send((index, files)).unwrap()), now);
        }
        let mut lists = Vec::new();
        self.run_until("the files of a backup", |_| {
            lists.extend(listed.try_iter());
            lists.len() == 2
        });
        lists.sort_by_key(|(index, _)| *index);
        meanwhile(self);
        let disks = [0, 1].map(|index| {
            let stored = self.disks[index].files();
            let files = lists[index].1.0.iter().map(|(name, contents)| match contents {
                Contents::Bytes(bytes) => (name.clone(), bytes.clone()),
                Contents::Stored(size) => (
                    name.clone(),
                    stored[name][..size.map_or(stored[name].len(), |size| size as usize)].to_vec(),
                ),
            });

            MemoryDisk::with_files(files.collect())
        });
        drop(lists);
        topics.values_mut().for_each(|topic| topic.note_what_may_go(self.now.unix_ms));
        let mut restored = Self::stopped(
            self.random.fork(),
            self.now,
            (self.log_options, self.options),
            disks,
            topics,
        );
        restored.check_sound();
        restored.start(None).unwrap();
        restored.check_recovery();
        restored.calm_down();
    }
}
