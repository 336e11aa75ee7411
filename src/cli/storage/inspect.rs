//! Reads every byte of a data directory that no broker is using, and says what is wrong with it.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures_lite::future::block_on;
use serde_json::{Value, json};

use crate::catalog::{FileStore, Snapshot};
use crate::cli::Failure;
use crate::cli::output::{bytes_bar, counted};
use crate::cluster::replicated;
use crate::engine::{Loss, Salvage, Salvaged};
use crate::log::{self, Survey};
use crate::remote::{Tier, TieredDisk};
use crate::runtime::{LocalDisk, files};
use crate::server::data_dir;
use crate::types::{Offset, ShardId};

pub struct Shard {
    pub id: ShardId,
    disk: TieredDisk,
    survey: Survey,
    losses: Vec<Loss>,
    lost_changes: u64,
    /// The salvaged state that a repair would continue from.
    state: Salvaged,
}

impl Shard {
    /// What is wrong, each with its file.
    fn problems(&self) -> Vec<String> {
        let mut problems: Vec<_> = self.survey.problems.iter().map(ToString::to_string).collect();
        problems.extend(self.disk.lost_objects());
        if problems.is_empty() && (!self.losses.is_empty() || self.lost_changes > 0) {
            problems.push(format!(
                "the files of shard {} are whole, and do not agree with each other",
                self.id
            ));
        }
        problems
    }

    pub fn is_sound(&self) -> bool {
        self.problems().is_empty()
    }

    pub fn repair(&self) -> Result<(), Failure> {
        block_on(log::repair(&self.disk, &self.survey, &self.state.0, &self.state.1))
            .map_err(Failure::failed)
    }
}

pub struct Inspection {
    catalog: Snapshot,
    pub shards: Vec<Shard>,
}

pub const REBUILD: &str =
    "empty the data directory and start the broker, and the cluster rebuilds it";

/// Whether the directory is a replicated cluster's, and has not been recovered.
pub fn holds_replicas(path: &Path) -> bool {
    replicated::is_member_directory(path) && !path.join(FileStore::NAME).exists()
}

/// Checks the data directory at `path`. The caller must hold a lock that keeps brokers out.
pub fn inspect(path: &Path) -> Result<Inspection, Failure> {
    let is_replica = holds_replicas(path);
    let catalog = if is_replica {
        let read = replicated::files::read_catalog(path)
            .and_then(|items| Snapshot::of(items).map_err(|error| error.to_string()));
        read.map_err(|problem| Failure::failed(format!("{problem}; {REBUILD}")))?
    } else {
        data_dir::check_catalog_exists(path).map_err(Failure::failed)?;
        let read = FileStore::inspect(path).and_then(|(items, _)| Snapshot::of(items));
        read.map_err(|error| {
            Failure::failed(format!("{error}; a catalog cannot be repaired, so restore a backup"))
        })?
    };
    let mut total_bytes = 0;
    files::each_size(path, &mut |_, size_bytes| total_bytes += size_bytes)
        .map_err(Failure::failed)?;
    let (bar, mut shards) = (bytes_bar(total_bytes), Vec::new());
    let tier = Arc::new(Tier::for_survey(path));
    for (pool, id) in data_dir::find_pools(path, &catalog)
        .flat_map(|(name, pool)| pool.all().map(move |id| (name, id)))
    {
        let directory = data_dir::shard_directory(path, pool, id);
        // A broker need not hold every shard of its cluster.
        if is_replica && !directory.exists() {
            continue;
        }
        let unreadable = |error| {
            Failure::failed(format!(
                "cannot read {}: {error}; if it is lost, create it empty and run `geminga repair`",
                directory.display()
            ))
        };
        let disk = LocalDisk::blocking(directory.clone())
            .and_then(|local| TieredDisk::new(local, Some(tier.clone())))
            .map_err(unreadable)?;
        let names = disk.names().map_err(unreadable)?;
        if is_replica && names.is_empty() {
            continue;
        }
        let mut salvage = Salvage::new(|partition| catalog.keeps_on(id, partition));
        let survey =
            block_on(log::survey(&disk, &names, &mut salvage, &|size_bytes| bar.inc(size_bytes)))
                .map_err(Failure::failed)?;
        // A replica of a shard may be ahead of the same broker's replica of the catalog.
        if !is_replica {
            data_dir::check_known(&directory, id, &catalog, salvage.stamp(), salvage.partitions())
                .map_err(Failure::failed)?;
        }
        // A startup was interrupted while creating this shard, and the next startup will finish it.
        if !catalog.has_shard(id) && salvage.stamp().is_none() {
            continue;
        }
        let losses = salvage.give_up();
        let state = salvage.state().map_err(|what| {
            Failure::failed(format!("{} is beyond repair: {what}", directory.display()))
        })?;
        shards.push(Shard { id, disk, survey, losses, lost_changes: salvage.lost_changes, state });
    }
    bar.finish_and_clear();
    Ok(Inspection { catalog, shards })
}

fn listed(ranges: &[Range<Offset>]) -> String {
    let one = |range: &Range<Offset>| match range.end - range.start {
        1 => range.start.to_string(),
        _ => format!("{} to {}", range.start, range.end - 1),
    };
    ranges.iter().map(one).collect::<Vec<_>>().join(", ")
}

impl Inspection {
    pub fn problems(&self) -> Vec<String> {
        self.shards.iter().flat_map(Shard::problems).collect()
    }

    pub fn summary(&self) -> String {
        let sum =
            |field: fn(&Survey) -> u64| self.shards.iter().map(|shard| field(&shard.survey)).sum();
        format!(
            "{} on {}, with {} in {}",
            counted(self.catalog.partition_count() as u64, "partition"),
            counted(self.shards.len() as u64, "shard"),
            format_args!("{} stored batches", sum(|survey| survey.entries)),
            counted(sum(|survey| survey.files), "log file"),
        )
    }

    fn losses(&self) -> impl Iterator<Item = (&str, &Loss)> {
        let losses = self.shards.iter().flat_map(|shard| &shard.losses);
        losses.map(|loss| {
            (self.catalog.partition(loss.partition).map_or("", |found| &*found.name), loss)
        })
    }

    /// The losses of a repair that cannot be given as offsets.
    fn doubts(&self) -> Vec<String> {
        let mut doubts = Vec::new();
        for Shard { id, survey, lost_changes, .. } in &self.shards {
            if survey.has_no_checkpoint {
                doubts.push(format!("shard {id}: its subscriptions, compactions and producer sequences, but for those that the log still has"));
            }
            if survey.has_no_checkpoint && (survey.has_no_manifest || survey.has_unknown_loss) {
                doubts.push(format!("shard {id}: the messages of any log file that is lost, of which nothing is left to tell; their offsets may be given out again"));
            }
            if survey.has_unknown_loss && !survey.has_no_checkpoint {
                doubts.push(format!(
                    "shard {id}: records that cannot be identified, which may be acks, subscriptions, compactions or a partition's last messages; the offsets of those would be given out again"
                ));
            }
            if *lost_changes > 0 {
                doubts.push(format!(
                    "shard {id}: {} of state, such as acks, whose messages would come again",
                    counted(*lost_changes, "change")
                ));
            }
        }
        doubts
    }

    /// Everything that a repair gives up, a line each.
    pub fn costs(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (name, Loss { offsets, compacted: (count, within), .. }) in self.losses() {
            if !offsets.is_empty() {
                let count =
                    counted(offsets.iter().map(|range| range.end - range.start).sum(), "message");
                lines.push(format!("{name}: offsets {} ({count})", listed(offsets)));
            }
            if *count > 0 {
                let place = if within.is_empty() {
                    String::new()
                } else {
                    format!(", in the batches at offsets {}", listed(within))
                };
                lines.push(format!(
                    "{name}: {} that compaction had kept{place}",
                    counted(*count, "message")
                ));
            }
        }
        [lines, self.doubts()].concat()
    }

    pub fn to_json(&self) -> Value {
        let pairs = |ranges: &[Range<Offset>]| {
            ranges.iter().map(|range| [range.start, range.end - 1]).collect::<Vec<_>>()
        };
        let losses = self.losses().map(|(name, loss)| {
            json!({ "topic": name, "offsets": pairs(&loss.offsets), "compactedMessages": loss.compacted.0, "compactedBatches": pairs(&loss.compacted.1) })
        });
        let problems = self.problems();
        json!({ "isSound": problems.is_empty(), "problems": problems, "losses": losses.collect::<Vec<_>>(), "doubts": self.doubts() })
    }
}
