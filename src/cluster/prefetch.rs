//! Carries the rounds in which brokers ask each other about their clients' prefetch queues. A queue
//! policy needs them to tell a message that has failed from one that waits behind another broker's
//! messages.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;

use super::{PeerRequest, Peers};
use crate::engine::{PrefetchQueues, QueueReport};
use crate::runtime::clock;

const EVERY_MS: u64 = 50;
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

pub async fn exchange(peers: &Peers, queues: &PrefetchQueues) -> Infallible {
    let mut has_asked = false;
    loop {
        super::next_beat(if has_asked { EVERY_MS } else { 2 * EVERY_MS }).await;
        let owner_table = peers.catalog.snapshot().owner_table().unwrap_or_default();
        let inquiries = queues.begin_round(clock::steady_ms());
        // One empty round ends this broker's claims.
        let had_asked = std::mem::replace(&mut has_asked, !inquiries.is_empty());
        if !had_asked && !has_asked {
            continue;
        }
        let peer_request = &PeerRequest::PrefetchQueues(owner_table.me, inquiries.clone());
        let answers = owner_table.others().map(|other| async move {
            let asked = peers.ask::<Vec<QueueReport>>(other, peer_request);
            let reports = tokio::time::timeout(ANSWER_PATIENCE, asked).await.ok()?.ok()?;
            Some((clock::steady_ms(), reports))
        });
        queues.finish_round(&inquiries, &join_all(Vec::from_iter(answers)).await);
    }
}
