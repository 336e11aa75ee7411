//! The series of the object store, tiered storage and etcd.

use std::fmt;

use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::Scrape;
use super::page::Value::Count;
use super::page::{Family, Labels, Page};
use crate::remote::{STATS, Stats};

const FAMILIES: &[Family<Stats>] = &[
    (
        Gauge,
        "object_store_unavailable",
        "Object stores whose last read or write has failed, or whose bucket is missing.",
        |stats| Count(stats.unavailable_stores.get()),
    ),
    (
        Gauge,
        "object_store_pending_deletes",
        "Batches of dead objects that are not deleted yet.",
        |stats| Count(stats.pending_deletes.get()),
    ),
    (Gauge, "tier_bytes", "What this broker has in the object store.", |stats| {
        Count(stats.tier_bytes.get())
    }),
    (Counter, "tier_uploaded_bytes", "Bytes that have moved there.", |stats| {
        Count(stats.tier_uploaded_bytes.get())
    }),
    (
        Counter,
        "tier_upload_failures",
        "Times that an old file could not be moved there.",
        |stats| Count(stats.tier_upload_failures.get()),
    ),
    (
        Gauge,
        "tier_unadopted",
        "1 if the data directory has been copied or moved, and so uploads and deletes no object.",
        |stats| Count(stats.tier_unadopted.get()),
    ),
];

pub fn add(page: &mut Page<'_>, scrape: &Scrape) -> fmt::Result {
    page.add_all("", FAMILIES, &[(Labels::new(), &STATS)])?;
    let failures = [
        ("get", &STATS.failed_gets),
        ("put", &STATS.failed_puts),
        ("delete", &STATS.failed_deletes),
        ("list", &STATS.failed_lists),
    ];
    page.add(
        (Counter, "object_store_failures", "Requests that have failed at their last try."),
        failures.map(|(operation, count)| ([("operation", operation)], Count(count.get()))),
    )?;
    let has_alarm = scrape
        .catalog
        .owner_table()
        .filter(|_| scrape.catalog.is_stateless())
        .map(|owner_table| owner_table.etcd_alarm.is_some());
    page.add(
        (Gauge, "etcd_alarm", "1 while a cluster's etcd has an alarm, and refuses writes."),
        has_alarm.map(|has_alarm| (Labels::new(), Count(has_alarm.into()))),
    )
}
