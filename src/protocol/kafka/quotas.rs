//! Applies a role's client quotas. As in Kafka, a request is served first, and its connection is then muted.

use super::{Action, Context};
use crate::catalog::kafka::Quota;
use crate::types::NamespaceName;

/// Longer pauses would make clients time their requests out. The debt stays, and the next request pauses again.
const MAX_THROTTLE_MS: u64 = 20_000;

/// Charges the bytes, and returns for how long the connection is muted.
#[inline]
pub fn charge(
    quota: Quota,
    size_bytes: usize,
    namespace: &NamespaceName,
    cx: &mut Context<'_>,
) -> u32 {
    let record = cx.catalog.kafka.role(namespace, &cx.principal.role);
    let Some(limiter) = record.and_then(|record| record.limiter(quota)).filter(|_| size_bytes > 0)
    else {
        return 0;
    };
    let until_ms = limiter.pay(cx.driver.core(), 0, size_bytes as u64, cx.now.steady_ms);
    let span_ms = until_ms.saturating_sub(cx.now.steady_ms).min(MAX_THROTTLE_MS) as u32;
    cx.actions.extend((span_ms > 0).then_some(Action::Mute { span_ms }));
    span_ms
}
