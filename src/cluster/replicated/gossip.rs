//! Each broker follows the status of every other: whether it is up, and how its replicas are.
//! Nothing that is heard here affects safety. It tells clients where to go, and the planner what to do.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::messages::BrokerStatus;
use super::node::{Heard, Node};
use crate::cluster::greeting::{Purpose, receive, send};
use crate::cluster::keys::Connection;
use crate::types::lock;

const KEEPALIVE: Duration = Duration::from_secs(1);
/// A broker that has been silent for this long counts as down.
const SILENCE: Duration = Duration::from_millis(2500);
const REDIAL: Duration = Duration::from_millis(100);
/// Changes that come closer together than this are sent together.
const MIN_GAP: Duration = Duration::from_millis(5);
const PROBE_EVERY: Duration = Duration::from_secs(1);

/// Sends this broker's status to broker `to`. An unchanged status is sent as `None`.
pub async fn tell(node: &Node, to: u32, mut connection: Connection) -> io::Result<()> {
    let mut statuses = node.status.subscribe();
    statuses.mark_changed();
    // A broker that has been removed learns of it when it connects again.
    while !node.topology().is_some_and(|topology| topology.has_removed(to)) {
        let has_changed = timeout(KEEPALIVE, statuses.changed()).await.is_ok();
        let status = has_changed.then(|| statuses.borrow_and_update().clone());
        timeout(SILENCE, send(&mut connection, &status)).await??;
        timeout(SILENCE, receive::<()>(&mut connection)).await??;
        if has_changed {
            sleep(MIN_GAP).await;
        }
    }
    Ok(())
}

/// The tasks that follow the other brokers.
#[derive(Default)]
pub struct Listeners(BTreeMap<u32, AbortHandle>);

impl Listeners {
    pub fn update(&mut self, node: &Arc<Node>) {
        let book = node.address_book();
        self.0
            .extract_if(.., |number, _| !book.contains_key(number))
            .for_each(|(_, task)| task.abort());
        lock(&node.heard).retain(|number, _| book.contains_key(number));
        for number in book.into_keys() {
            self.0
                .entry(number)
                .or_insert_with(|| tokio::spawn(follow(node.clone(), number)).abort_handle());
        }
    }
}

async fn follow(node: Arc<Node>, number: u32) -> Infallible {
    let subject = format!("cannot reach broker {number}");
    loop {
        let Err(error) = listen(&node, number, &subject).await;
        let was_up = lock(&node.heard).remove(&number).is_some();
        if was_up {
            tracing::warn!("broker {number} is down");
            node.wake.notify_one();
        } else {
            node.warn_once(&subject, error);
        }
        sleep(REDIAL).await;
    }
}

async fn listen(node: &Node, number: u32, subject: &str) -> io::Result<Infallible> {
    let ((mut connection, _), since) =
        (node.connect(number, Purpose::Status).await?, Instant::now());
    node.forget_problem(subject);
    tracing::info!("broker {number} is up");
    loop {
        let status: Option<Arc<BrokerStatus>> =
            timeout(SILENCE, receive(&mut connection)).await??;
        if let Some(status) = status.filter(|status| status.member.number == number) {
            lock(&node.heard).insert(number, Heard { status, since });
            node.wake.notify_one();
        }
        timeout(SILENCE, send(&mut connection, &())).await??;
    }
}

/// While a broker is not heard, asks who is at the addresses of `--peers`. Brokers find each other
/// by this even if all their addresses have changed.
pub async fn look_for_missing(node: Arc<Node>) -> Infallible {
    loop {
        let book = node.address_book();
        if book.is_empty() || book.keys().any(|number| !lock(&node.heard).contains_key(number)) {
            let probes = node
                .options
                .peers
                .iter()
                .map(|address| async { (address.clone(), node.probe_at(address).await) });
            for (address, probe) in join_all(Vec::from_iter(probes)).await {
                let Some((probe, own)) = probe
                    .ok()
                    .zip(node.identity.get())
                    .filter(|(probe, _)| !probe.cluster.is_empty())
                else {
                    continue;
                };
                if probe.cluster != own.cluster {
                    node.warn_once(&address, "the broker there belongs to another cluster; if this one has been recovered, empty that broker's data directory");
                } else if !lock(&node.heard).contains_key(&probe.number) {
                    node.note_address(probe.number, &address);
                }
            }
        }
        sleep(PROBE_EVERY).await;
    }
}
