//! Returns whole messages, one partition after another.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::decoding::add_decoded;
use super::unpacked::Unpacked;
use super::{CALL_BYTES, Scan, Start, stored_topic};
use crate::admin::http::extract::Target;
use crate::admin::{Admin, Api};
use crate::filter::Filter;

/// The bytes that a peek returns. The limit may be exceeded by one message.
const ANSWER_BYTES: usize = 1 << 20;
const DEFAULT_COUNT: u64 = 100;

pub async fn peek(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (topic, filter) =
        (stored_topic(&admin, &target)?, Filter::from_admin_fields(target.queries())?);
    let from = target
        .count("fromTime")?
        .map_or(Start::Offset(target.count("from")?.unwrap_or(0)), Start::Time);
    let count = target.count("count")?.unwrap_or(DEFAULT_COUNT);
    // Decoding is costly, so a call decodes one message.
    let decodes = target.flag("decode");
    let count = if decodes { count.min(1) } else { count };
    let mut scan = Scan::new(&admin, &topic, from, target.query("rest"))?;
    let (mut messages, mut size_bytes) = (Vec::new(), 0);
    let _turn = admin.reads.acquire().await.expect("it is never closed");
    'call: while let Some((partition, entries)) = scan.next().await? {
        for entry in &entries {
            let unpacked = Unpacked::new(&admin, entry);
            scan.work_bytes += unpacked.body().len();
            for (offset, message) in unpacked.messages() {
                if messages.len() as u64 >= count
                    || size_bytes >= ANSWER_BYTES
                    || scan.work_bytes >= 4 * CALL_BYTES
                {
                    break 'call;
                }
                if !scan.take(offset..offset + 1) {
                    continue;
                }
                scan.work_bytes += filter.as_ref().map_or(0, |filter| filter.cost(&message));
                if unpacked.passes(filter.as_ref(), &message) {
                    let mut object = unpacked.to_json(partition, offset, &message);
                    if decodes {
                        add_decoded(&admin, &topic.name, (entry, &message), &mut object).await;
                    }
                    messages.push(object);
                    size_bytes += 256 + message.size_bytes();
                }
            }
        }
    }
    Ok(Json(json!({ "messages": messages, "rest": scan.rest() })))
}
