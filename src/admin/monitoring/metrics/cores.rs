//! The series of the broker itself: its cores, its shards, its disks and its certificate.

use std::fmt;
use std::fs::File;

use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};

use super::Scrape;
use super::page::Value::{self, Count, Spans};
use super::page::{Family, Labels, Page};
use crate::log::damage_found;
use crate::runtime::host;
use crate::server::{CoreStats, ShardStats, data_dir};
use crate::types::damaged_arrivals;

/// An event loop turn longer than this has held up every client of its core.
const STALL_US: u64 = 25_000;
const SYNC_STALL_US: u64 = 250_000;

const CORES: &[Family<CoreStats>] = &[
    (Counter, "core_cpu_seconds", "CPU time of the core's thread.", |core| {
        Value::seconds(core.cpu_us)
    }),
    (
        Counter,
        "core_busy_seconds",
        "The same, without the time that it spins. Its rate is the core's load.",
        |core| Value::seconds(core.busy_us),
    ),
    (
        Histogram,
        "core_turn_seconds",
        "How long the core works before it looks at its sockets again.",
        |core| Spans(&core.turns),
    ),
    (
        Counter,
        "core_stalls",
        "Turns of over 25 ms, and times that the core was kept from running for over 10 ms.",
        |core| Count(core.turns.count_above(STALL_US) + core.rescues),
    ),
    (Gauge, "connections", "Open client connections.", |core| Count(core.connections as u64)),
    (
        Counter,
        "connections_rejected",
        "Connections closed for bad input or bad credentials.",
        |core| Count(core.connections_rejected),
    ),
    (
        Counter,
        "forwarded_requests",
        "Requests that came to this core for another core's shard.",
        |core| Count(core.forwarded_requests),
    ),
    (
        Gauge,
        "receive_bytes",
        "Memory of frames that have been read and are not yet durable.",
        |core| Count(core.receive_bytes as u64),
    ),
    (
        Counter,
        "receive_waits",
        "Times that a connection was not read, for want of that memory.",
        |core| Count(core.receive_waits),
    ),
    (Counter, "throttled_batches", "Batches that a publish rate has held back.", |core| {
        Count(core.throttled_batches)
    }),
];

const SHARDS: &[Family<ShardStats>] = &[
    (Counter, "messages_in", "Messages taken.", |shard| Count(shard.messages_in)),
    (Counter, "messages_out", "Messages delivered.", |shard| Count(shard.messages_out)),
    (Counter, "written_bytes", "Bytes written to the log.", |shard| Count(shard.written_bytes)),
    (Counter, "delivered_bytes", "Bytes delivered.", |shard| Count(shard.delivered_bytes)),
    (Counter, "cold_read_bytes", "Bytes read back from disk.", |shard| {
        Count(shard.copied_from_disk_bytes)
    }),
    (Counter, "duplicate_batches", "Batches that were sent again and stored once.", |shard| {
        Count(shard.duplicate_batches)
    }),
    (
        Counter,
        "transactions_committed",
        "Transactions that the shard's coordinators have committed.",
        |shard| Count(shard.transactions_committed),
    ),
    (
        Counter,
        "transactions_aborted",
        "Transactions that they have aborted, for any reason.",
        |shard| Count(shard.transactions_aborted),
    ),
    (
        Counter,
        "transactions_timed_out",
        "Transactions that they have aborted at a timeout.",
        |shard| Count(shard.transactions_timed_out),
    ),
    (Histogram, "publish_latency_seconds", "From taking a batch until it is durable.", |shard| {
        Spans(&shard.publish_latency)
    }),
    (Histogram, "sync_latency_seconds", "Of each synced write to the log.", |shard| {
        Spans(&shard.sync_latency)
    }),
    (Counter, "sync_stalls", "Synced writes that took over 250 ms.", |shard| {
        Count(shard.sync_latency.count_above(SYNC_STALL_US))
    }),
    (Gauge, "sync_waiting_seconds", "For how long the oldest write has been in flight.", |shard| {
        Value::seconds(shard.sync_waiting_us)
    }),
    (Gauge, "cache_bytes", "Memory of messages that are kept for consumers.", |shard| {
        Count(shard.cache_bytes)
    }),
    (Gauge, "send_queue_bytes", "Memory of deliveries that wait for their sockets.", |shard| {
        Count(shard.send_queue_bytes)
    }),
    (Gauge, "disk_full", "1 while the shard refuses producers for want of space.", |shard| {
        Count(shard.is_disk_full.into())
    }),
];

pub fn add(page: &mut Page<'_>, scrape: &Scrape) -> fmt::Result {
    let config = &scrape.site.config;
    let of_core = |core: &CoreStats| ("core", core.core.to_string());
    let about = [
        ("version", env!("CARGO_PKG_VERSION")),
        ("cluster", &config.cluster_name),
        ("io", config.io.name()),
    ];
    page.add((Gauge, "build_info", "Always 1."), [(about, Count(1))])?;
    let unserved =
        scrape.catalog.shards().filter(|(_, shard)| scrape.catalog.owner(*shard).is_err());
    page.add(
        (
            Gauge,
            "unserved_shards",
            "A cluster's shards that no broker has open, as this one sees it.",
        ),
        [(Labels::new(), Count(unserved.count() as u64))],
    )?;
    page.add_all(
        "",
        CORES,
        &Vec::from_iter(scrape.cores.iter().map(|core| (vec![of_core(core)], core))),
    )?;
    let shards = scrape.cores.iter().flat_map(|core| {
        core.shards
            .iter()
            .map(move |shard| (vec![of_core(core), ("shard", shard.shard.to_string())], shard))
    });
    let shards: Vec<_> = shards.collect();
    page.add_all("", SHARDS, &shards)?;

    let failures = [("disk", damage_found()), ("network", damaged_arrivals())];
    let help =
        "Findings of damaged data on disk, and batches that arrived damaged and were refused.";
    page.add(
        (Counter, "checksum_failures", help),
        failures.map(|(source, count)| ([("source", source)], Count(count))),
    )?;

    let spaces = scrape.catalog.pools().filter_map(|(name, pool)| {
        let directory =
            File::open(data_dir::shard_directory(&config.data_dir, name, pool.shard(0))).ok()?;
        Some(([("pool", name.unwrap_or("(main)"))], host::space_of(&directory).ok()?))
    });
    let spaces: Vec<_> = spaces.collect();
    page.add(
        (Gauge, "disk_free_bytes", "What a pool's file system has left."),
        spaces.iter().map(|(pool, space)| (*pool, Count(space.free_bytes))),
    )?;
    page.add(
        (Gauge, "disk_size_bytes", "The size of that file system."),
        spaces.iter().map(|(pool, space)| (*pool, Count(space.total_bytes))),
    )?;

    let memory = [("budget", Some(config.memory_bytes())), ("resident", host::resident_bytes())];
    page.add(
        (
            Gauge,
            "memory_bytes",
            "The budget for buffers and caches, and what the process has in all.",
        ),
        memory.into_iter().filter_map(|(kind, bytes)| Some(([("kind", kind)], Count(bytes?)))),
    )?;
    page.add(
        (Gauge, "connections_limit", "The connections that the open-file limit leaves room for."),
        [(
            [("cluster", config.cluster_name.as_str())],
            Count(config.descriptors.connections as u64),
        )],
    )?;

    let expiries = scrape.site.security.validities().into_iter().filter_map(|(key, _, found)| {
        Some(([("file", key)], Count(found.ok()?.end.max(0) as u64)))
    });
    page.add(
        (
            Gauge,
            "certificate_expiry_timestamp_seconds",
            "When the first certificate in the file expires.",
        ),
        expiries,
    )
}
