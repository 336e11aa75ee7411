//! Keeps a source partition's shipments in order, when several are in flight at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::OwnedMutexGuard;

use crate::types::{ErrorCode, Offset, ProducerId, Refusal, lock};

/// A source that has sent nothing for this long has nothing in flight.
const FORGET_AFTER: Duration = Duration::from_secs(60);

struct Source {
    /// Where the last shipment that was stored has ended, or 0 after a refusal.
    stored_below: Arc<tokio::sync::Mutex<Offset>>,
    heard_at: Instant,
}

/// The sources, each by its topic's name here and its producer id.
#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<(String, ProducerId), Source>>);

/// The right to store a shipment. Unless it is finished, the shipments that follow it are refused.
pub struct Turn(OwnedMutexGuard<Offset>);

impl Arrivals {
    /// Waits for the shipments that have arrived earlier. `follows` is where the one before must have ended, or 0.
    pub async fn await_turn(
        &self,
        source: (String, ProducerId),
        follows: Offset,
    ) -> Result<Turn, Refusal> {
        let queue = {
            let (mut all, now) = (lock(&self.0), Instant::now());
            if all.len() == all.capacity() {
                all.retain(|_, one| {
                    now - one.heard_at < FORGET_AFTER || Arc::strong_count(&one.stored_below) > 1
                });
            }
            let own = all
                .entry(source)
                .or_insert_with(|| Source { stored_below: Arc::default(), heard_at: now });
            own.heard_at = now;
            own.stored_below.clone()
        };
        let mut turn = queue.lock_owned().await;
        if follows != 0 && follows != *turn {
            return Err(Refusal::new(
                ErrorCode::Unavailable,
                "an earlier shipment has not been stored; send that again",
            ));
        }
        *turn = 0;
        Ok(Turn(turn))
    }
}

impl Turn {
    pub fn finish(mut self, end: Offset) {
        *self.0 = end;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_shipment_is_admitted_only_behind_the_one_that_it_follows() {
        let arrivals = Arrivals::default();
        let ask =
            |follows| arrivals.await_turn(("t".into(), ProducerId(1)), follows).now_or_never();
        let first = ask(0).unwrap().unwrap();
        assert!(ask(10).is_none(), "it must wait");
        first.finish(10);
        assert!(ask(20).unwrap().is_err());
        drop(ask(10).unwrap().unwrap());
        assert!(ask(10).unwrap().is_err() && ask(20).unwrap().is_err());
        assert!(ask(0).unwrap().is_ok());
    }
}
