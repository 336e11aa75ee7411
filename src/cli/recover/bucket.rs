//! Recovers a stateless cluster from its bucket, and reports what was found there.

use std::io;

use serde_json::{Value, json};

use crate::cli::config::Location;
use crate::cli::output::{Report, counted, note, table, waiting};
use crate::cli::{Exit, Failure};
use crate::remote::{self, Bucket, Cause, Recovery, ShardSurvey, Survey};

pub fn recover(location: Location, is_dry_run: bool) -> Result<Report, Failure> {
    location.etcd.check().map_err(Failure::usage)?;
    let bucket = Bucket::open(&location.object_store).map_err(Failure::usage)?;
    let spinner = waiting(if is_dry_run { "reading the bucket" } else { "recovering" });
    let outcome = remote::threads().block_on(async {
        let recovery =
            Recovery::prepare(location.etcd.clone(), bucket, &location.cluster_name).await?;
        if is_dry_run { recovery.survey().await } else { recovery.run().await }
    });
    drop(spinner);
    let survey = outcome.map_err(|error| {
        let is_unreachable =
            error.kind() == io::ErrorKind::NetworkDown && Cause::of(&error) == Cause::Other;
        let exit = if is_unreachable { Exit::Unreachable } else { Exit::Failed };
        Failure { exit, message: error.to_string() }
    })?;
    for ShardSurvey { shard, found, .. } in &survey.shards {
        if let Some(first) = found.missing_objects.first() {
            note(format_args!(
                "warning: the bucket lacks {} of shard {shard}, starting with {first}; the data in them cannot be read until they are restored",
                counted(found.missing_objects.len() as u64, "object")
            ));
        }
    }
    Ok(report(&location, &survey, is_dry_run))
}

fn last_object(survey: &ShardSurvey) -> Option<String> {
    survey.found.head.map(|head| head.last_object().to_string())
}

fn shard_json(survey: &ShardSurvey) -> Value {
    json!({
        "shard": survey.shard.0,
        "objects": survey.object_count,
        "lastObject": last_object(survey),
        "skippedObjects": survey.found.skipped_objects,
        "missingObjects": Vec::from_iter(survey.found.missing_objects.iter().map(ToString::to_string)),
    })
}

fn shard_row(survey: &ShardSurvey) -> Vec<String> {
    vec![
        survey.shard.to_string(),
        survey.object_count.to_string(),
        last_object(survey).unwrap_or_else(|| "none".into()),
        survey.found.skipped_objects.to_string(),
        survey.found.missing_objects.len().to_string(),
    ]
}

fn report(location: &Location, survey: &Survey, is_dry_run: bool) -> Report {
    let Location { cluster_name, object_store, .. } = location;
    let catalog = &survey.catalog;
    let namespaces = || catalog.tenants().flat_map(|tenant| catalog.namespaces(tenant));
    let tenant_count = catalog.tenants().count() as u64;
    let namespace_count = namespaces().count() as u64;
    let topic_count = namespaces().flat_map(|namespace| catalog.topics(namespace)).count() as u64;
    let heading = ["SHARD", "OBJECTS", "LAST OBJECT", "SKIPPED", "MISSING"].map(String::from);
    let rows = [heading.to_vec()].into_iter().chain(survey.shards.iter().map(shard_row));
    let (verb, next_step) = if is_dry_run {
        ("would recover", "nothing was written")
    } else {
        ("recovered", "start the brokers on this etcd")
    };
    Report {
        text: format!(
            "{verb} cluster {cluster_name} from {object_store}\nthe catalog is at revision {}, with {}, {} and {}\n{}\n{next_step}",
            survey.catalog_revision,
            counted(tenant_count, "tenant"),
            counted(namespace_count, "namespace"),
            counted(topic_count, "topic"),
            table(&Vec::from_iter(rows)),
        ),
        json: json!({
            "name": cluster_name,
            "objectStore": object_store,
            "recovered": !is_dry_run,
            "catalog": {
                "revision": survey.catalog_revision,
                "tenants": tenant_count,
                "namespaces": namespace_count,
                "topics": topic_count,
            },
            "shards": Vec::from_iter(survey.shards.iter().map(shard_json)),
        }),
    }
}
