//! Finds a subscription's dead letters in its dead-letter topic, to count them or to redrive them.

use std::collections::{BTreeMap, btree_map};
use std::ops::Range;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::{Scan, Start};
use crate::admin::api::queues;
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::shards::copies;
use crate::admin::{Admin, Api, ApiError};
use crate::catalog::{Placement, Resolved, Right, SchemaUse, Use};
use crate::engine::Op;
use crate::engine::internal::{InternalPublish, PublishOutcome};
use crate::format::forwarded::{ForwardedEntry, Packer, SplitEntry};
use crate::format::{Entry, EntryHeader, dead_letter};
use crate::runtime::clock;
use crate::types::{Offset, ProducerId, Refusal};

/// A count stops after this long, so that a page which waits for it stays live.
const COUNT_TIME: std::time::Duration = std::time::Duration::from_millis(200);

/// Records which dead letters have been redriven: those below an offset, unless they were stored
/// after a given time. The time is needed because a restore or a repair can reuse an offset.
///
/// Dead letters are sent back with their offsets as sequence numbers. A partition's deduplication
/// state is therefore also the record of what was redriven, and no dead letter is sent back twice.
#[derive(Clone, Copy)]
struct Redriven {
    below: Offset,
    until_ms: u64,
}

struct Redrive<'a> {
    admin: &'a Admin,
    subscription: &'a str,
    /// The subscription's partitions, by name.
    origins: BTreeMap<String, Placement>,
    /// Which dead letters have been redriven, for each pair of a dead-letter partition and an
    /// origin partition.
    redriven: BTreeMap<(u32, u32), Redriven>,
    left: u64,
    sent: u64,
}

/// A dead letter that has not been redriven.
struct DeadLetter {
    offsets: Range<Offset>,
    origin: Placement,
    /// The schema's version in the origin topic, from the dead letter's label.
    schema: Option<Vec<u8>>,
    reason: &'static str,
}

impl<'a> Redrive<'a> {
    fn new(admin: &'a Admin, topic: &Resolved, subscription: &'a str, count: Option<u64>) -> Self {
        let catalog = admin.catalog.snapshot();
        let named = |one: &Placement| Some((catalog.partition(one.id)?.name.to_string(), *one));
        let origins = topic.partitions.iter().filter_map(named).collect();
        let left = count.unwrap_or(u64::MAX);
        Self { admin, subscription, origins, redriven: BTreeMap::new(), left, sent: 0 }
    }

    async fn publish(
        &mut self,
        from: Placement,
        to: Placement,
        copies: Vec<ForwardedEntry>,
    ) -> Result<Redriven, Refusal> {
        let producer = ProducerId::lasting(&format!("{} {}", from.id, self.subscription));
        let publish = InternalPublish {
            only_for: Some(self.subscription.into()),
            ..InternalPublish::new(to.id, producer, copies)
        };
        let (catalog, (count, size_bytes), since_ms) =
            (self.admin.catalog.snapshot(), publish.size(), clock::now().steady_ms);
        // A publish without messages only asks what has been redriven, and need not wait.
        let charged = catalog.partition(to.id).filter(|_| count > 0);
        for rate_limiter in charged.map(|found| catalog.publish_meters(found)).unwrap_or_default() {
            let wait_ms = rate_limiter
                .pay(0, count, size_bytes as u64, since_ms)
                .saturating_sub(clock::now().steady_ms);
            if wait_ms > 0 {
                tokio::time::sleep(std::time::Duration::from_millis(wait_ms)).await;
            }
        }
        let published = PublishOutcome::from(
            self.admin.call(to, || Op::InternalPublish(publish.clone())).await?,
        );
        self.sent += published.fresh;
        let redriven =
            Redriven { below: published.next_sequence, until_ms: published.source_time_ms };
        self.redriven.insert((from.index, to.index), redriven);
        published.refusal.map_or(Ok(redriven), Err)
    }

    /// Translates a schema version of the dead-letter topic into the version that `to` uses.
    async fn schema_version(
        &self,
        from: Placement,
        version: &[u8],
        to: Placement,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let catalog = self.admin.catalog.snapshot();
        let letters = catalog.partition(from.id).map(|found| &found.topic);
        let schema = letters.and_then(|topic| catalog.schemas.of_message(topic, version));
        copies::schema_version_for(self.admin, to.id, schema, SchemaUse::Copy).await
    }

    /// Splits an entry, unless it can hold none of this cluster's dead letters.
    fn open(&self, scan: &mut Scan<'_>, entry: &Entry) -> Option<SplitEntry> {
        let header = &entry.header;
        // A dead letter replicated from another cluster belongs to that cluster's subscription of
        // the same name. The message may not have failed in this cluster.
        if header.producer.is_some_and(|mark| mark.id.is_replica()) {
            scan.take(header.offsets());
            return None;
        }
        let config = &self.admin.site.config;
        let opened = SplitEntry::within(
            config.max_converted_bytes(),
            header.layout,
            header.count,
            (&entry.body, entry.footprint),
            config.max_message_bytes,
        );
        scan.work_bytes += opened.work_bytes();
        Some(opened)
    }

    /// Advances the scan past a unit of an entry. Returns the unit if it is a dead letter of the
    /// subscription that has not been redriven.
    async fn find(
        &mut self,
        scan: &mut Scan<'_>,
        from: Placement,
        (header, opened): (&EntryHeader, &SplitEntry),
        unit: usize,
    ) -> Result<Option<DeadLetter>, Refusal> {
        let start = header.first_offset + unit as u64;
        let offsets = start..start + opened.unit_messages();
        if self.left == 0 || !scan.take(offsets.clone()) {
            return Ok(None);
        }
        let letter = opened.with_labels(unit, |letter| {
            letter.property(dead_letter::SUBSCRIPTION).filter(|name| *name == self.subscription)?;
            let reason = letter.property(dead_letter::REASON);
            Some(DeadLetter {
                offsets,
                origin: *self.origins.get(letter.property(dead_letter::TOPIC)?)?,
                schema: dead_letter::schema_of(letter),
                reason: dead_letter::Reason::ALL
                    .map(dead_letter::Reason::name)
                    .into_iter()
                    .find(|known| Some(*known) == reason)
                    .unwrap_or("other"),
            })
        });
        let Some(letter) = letter else { return Ok(None) };
        let redriven = match self.redriven.get(&(from.index, letter.origin.index)) {
            Some(redriven) => *redriven,
            None => self.publish(from, letter.origin, Vec::new()).await?,
        };
        Ok((start >= redriven.below || header.timeline_ms() > redriven.until_ms).then_some(letter))
    }

    /// Adds the entry's dead letters to `out`, grouped by destination partition.
    async fn pack(
        &mut self,
        scan: &mut Scan<'_>,
        from: Placement,
        entry: &Entry,
        out: &mut BTreeMap<u32, (Placement, Vec<ForwardedEntry>)>,
    ) -> Result<(), Refusal> {
        let (header, mut packers) = (&entry.header, BTreeMap::new());
        let Some(opened) = self.open(scan, entry) else { return Ok(()) };
        for unit in 0..opened.len() {
            let found = self.find(scan, from, (header, &opened), unit).await?;
            let Some(DeadLetter { offsets, origin: to, schema, .. }) = found else { continue };
            self.left = self.left.saturating_sub(opened.unit_messages());
            let (_, packer) = match packers.entry(to.index) {
                btree_map::Entry::Occupied(known) => known.into_mut(),
                btree_map::Entry::Vacant(place) => {
                    let schema = match opened.schema() {
                        Some(version) => self.schema_version(from, version, to).await?,
                        // A format 1 dead letter has only the label, which holds the schema's
                        // version in the origin topic.
                        None => schema,
                    };
                    place.insert((to, Packer::new(&opened, schema)))
                }
            };
            packer.push(unit, offsets, (dead_letter::PREFIX, &[]));
        }
        for (index, (to, packer)) in packers {
            let timed =
                |forwarded| ForwardedEntry { source_time_ms: header.timeline_ms(), ..forwarded };
            out.entry(index)
                .or_insert((to, Vec::new()))
                .1
                .extend(packer.finish().into_iter().map(timed));
        }
        Ok(())
    }
}

#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RedriveRequest {
    count: Option<u64>,
    rest: Option<String>,
    /// The dead-letter topic to read, if the subscription no longer uses that topic.
    from: Option<String>,
}

pub async fn redrive(
    State(admin): State<Admin>,
    target: Target,
    Body(body): Body,
) -> Api<Json<Value>> {
    let RedriveRequest { count, rest, from } = parse(&body, "the body")?;
    let catalog = admin.catalog.snapshot();
    let (topic, subscription, who) =
        (catalog.resolve(&target.topic()?)?, target.part("subscription"), &target.caller.principal);
    let settings = queues::settings(&admin, &topic, subscription).await?;
    let own = settings.dead_letters.as_ref().map(|dead| dead.to.topic.clone());
    let from = from.map(|name| topic.name.neighbour(&name)).transpose()?;
    let is_named = from.is_some() || own.is_some();
    let from =
        from.or(own).unwrap_or_else(|| dead_letter::default_topic(&topic.name, subscription));
    catalog.check_destination(who, &from, &topic.name)?;
    // The default dead-letter topic is only created with its first dead letter.
    if !is_named && catalog.resolve(&from).is_err() {
        if settings.keeps(dead_letter::Reason::DeliveryLimit) {
            return Ok(Json(json!({ "redriven": 0, "rest": null })));
        }
        return Err(ApiError::refused(
            "the subscription has no dead-letter topic; name the one that it had with --from-topic",
        ));
    }

    let mut job = Redrive::new(&admin, &topic, subscription, count);
    let (letters, began) = (catalog.resolve(&from)?, std::time::Instant::now());
    let mut scan = Scan::new(&admin, &letters, Start::Offset(0), rest.as_deref())?;
    // The loop also has a time limit: under a rate limit, the byte budget could take longer than
    // the client waits.
    while job.left > 0
        && began.elapsed().as_secs() < 1
        && let Some((from, entries)) = scan.next().await?
    {
        let mut out = BTreeMap::new();
        for entry in &entries {
            job.pack(&mut scan, from, entry, &mut out).await?;
        }
        for (to, copies) in out.into_values() {
            job.publish(from, to, copies).await.map_err(|refusal| {
                ApiError::refused(format!(
                    "{refusal}; a later redrive goes on where this one has stopped"
                ))
            })?;
        }
    }
    target.caller.note(json!({ "redriven": job.sent }));
    Ok(Json(json!({ "redriven": job.sent, "rest": scan.rest().filter(|_| job.left > 0) })))
}

/// Counts the dead letters that a redrive would send back, by the reason for each. The counts of a
/// series of calls add up.
pub async fn count(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let catalog = admin.catalog.snapshot();
    let (topic, subscription) = (catalog.resolve(&target.topic()?)?, target.part("subscription"));
    let named = queues::settings(&admin, &topic, subscription).await?.dead_letters;
    let name = named
        .map_or_else(|| dead_letter::default_topic(&topic.name, subscription), |own| own.to.topic);
    catalog.authorize(&target.caller.principal, Right::Topic(&name, Use::Consume))?;
    let Ok(letters) = catalog.resolve(&name) else {
        return Ok(Json(json!({ "topic": null, "reasons": {}, "rest": null })));
    };
    let mut job = Redrive::new(&admin, &topic, subscription, None);
    let mut scan = Scan::new(&admin, &letters, Start::Offset(0), target.query("rest"))?;
    let (mut reasons, began) = (BTreeMap::<_, u64>::new(), std::time::Instant::now());
    let _turn = admin.reads.acquire().await.expect("it is never closed");
    while let Some((from, entries)) = scan.next().await? {
        for entry in &entries {
            let Some(opened) = job.open(&mut scan, entry) else { continue };
            for unit in 0..opened.len() {
                let found = job.find(&mut scan, from, (&entry.header, &opened), unit).await?;
                if let Some(letter) = found {
                    *reasons.entry(letter.reason).or_default() += opened.unit_messages();
                }
            }
        }
        if began.elapsed() > COUNT_TIME {
            break;
        }
    }
    Ok(Json(json!({ "topic": name, "reasons": reasons, "rest": scan.rest() })))
}
