//! Recovers a replicated cluster from one of its brokers, and says what may be missing.

use std::path::Path;

use serde_json::json;

use crate::cli::Failure;
use crate::cli::input::is_agreed;
use crate::cli::output::{Report, note};
use crate::cluster::replicated::recovery::survivor::{ShardFinding, ShardState, Survivor};
use crate::server::data_dir;
use crate::types::units::format_time;

pub const OFFSETS_WARNING: &str = "Offsets in the recovered shards jump by a billion, messages that were never acknowledged may appear, and idempotent Kafka producers may need a restart.";

/// Says what a replica may lack, given the time that it reaches.
pub fn describe_replica(last_record_ms: u64) -> String {
    match last_record_ms {
        0 => "everything, since the replica has no record".into(),
        _ => format!(
            "messages, acks, commits and subscriptions from {} on, and all of any partition that was moved here since then",
            format_time(last_record_ms)
        ),
    }
}

pub fn confirm(report: &str, others: &str) -> Result<(), Failure> {
    note(report);
    match is_agreed(&format!("{others} can never rejoin with their data. Go on? Type yes or no."))?
    {
        true => Ok(()),
        false => Err(Failure::failed("nothing was changed; answer yes, or add --yes")),
    }
}

fn describe(survivor: &Survivor) -> Report {
    let (mut lines, mut shards) = (Vec::new(), Vec::new());
    let mut by_shard = survivor.catalog.partition_names_by_shard();
    for ShardFinding { id, state, .. } in &survivor.shards {
        let names = by_shard.remove(id).unwrap_or_default();
        let (line, fields) = match state {
            ShardState::Held(time_ms) => {
                (describe_replica(*time_ms), json!({ "state": "held", "lastRecordMs": time_ms }))
            }
            ShardState::Missing => (
                format!(
                    "everything, since this broker has no replica; these partitions start empty: [{}]",
                    names.join(", ")
                ),
                json!({ "state": "missing", "partitions": names }),
            ),
            ShardState::Damaged(problem) => (
                format!(
                    "{problem}; run `geminga repair` after this command, to see what that costs"
                ),
                json!({ "state": "damaged", "problem": problem }),
            ),
        };
        lines.push(format!("\n  shard {id}: {line}"));
        shards.push(json!({ "shard": id, "found": fields }));
    }
    let text = format!(
        "What the other brokers acknowledged without this one may be missing:{}\n  \
         the catalog: topics and settings that were changed after this broker last heard from the others\n\
         {OFFSETS_WARNING}",
        lines.concat()
    );
    Report { text, json: json!({ "shards": shards }) }
}

pub fn recover(path: &Path, is_dry_run: bool, is_confirmed: bool) -> Result<Report, Failure> {
    data_dir::take_to_read(path).map_err(Failure::failed)?;
    let _lock = data_dir::take(path).map_err(Failure::failed)?;
    let survivor = Survivor::inspect(path).map_err(Failure::failed)?;
    let Report { text, mut json } = describe(&survivor);
    json["isRecovered"] = (!is_dry_run).into();
    if is_dry_run {
        return Ok(Report { text, json });
    }
    if !is_confirmed {
        confirm(&text, "The other brokers")?;
    }
    survivor.recover().map_err(Failure::failed)?;
    let done = format!(
        "{} is now the only member of a new cluster. Start it with --peers, and then the other brokers with empty data directories.",
        path.display()
    );
    Ok(Report { text: if is_confirmed { format!("{text}\n{done}") } else { done }, json })
}
