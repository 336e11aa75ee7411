//! How a broker that belongs to no cluster finds one, or founds one.
//!
//! A cluster is founded only when every broker in `--peers` answers, names the same brokers, and has
//! never been in a cluster. So a broker with an empty disk cannot found a second cluster because
//! the others are out of reach.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::member_file::{Founding, MemberFile};
use super::messages::{Enrolled, Probe};
use super::node::{Node, blocking};
use crate::cluster::greeting::{Purpose, Welcome};
use crate::raft;
use crate::types::{ReplicaId, lock};

const RETRY: Duration = Duration::from_millis(100);
/// The members of an existing cluster get this long to call, since `--peers` need not name them all.
const LISTEN_FIRST: Duration = Duration::from_secs(1);
/// Brokers that are started together need not hear that the others were a moment later.
const QUIET_TIME: Duration = Duration::from_secs(2);
const WAITING: &str = "waiting to join a cluster";

#[derive(Debug, PartialEq)]
enum Verdict {
    /// This broker is to found a cluster of this many.
    Found(u32),
    Wait(String),
    Fail(String),
}

/// Decides what the broker `own` should do, when all of `peers` have answered and none has a cluster.
fn decide(own: &Probe, peers: &[(&String, Probe)]) -> Verdict {
    let with_data = Vec::from_iter(peers.iter().filter(|(_, one)| one.has_data));
    let founder = with_data.first().copied().or(peers.iter().min_by_key(|(_, one)| &one.directory));
    let (count, replicas) = (own.peers.len() as u32, own.replicas);
    let settings =
        |one: &Probe| format!("--replicas {} --cluster-name {}", one.replicas, one.cluster_name);
    if let Some((address, _)) = peers.iter().find(|(_, one)| one.has_replicas) {
        Verdict::Wait(format!(
            "the broker at {address} holds replicas of a cluster that cannot be reached; start that cluster's brokers, or run `geminga cluster recover`"
        ))
    } else if !own.peers.contains(&own.directory) {
        Verdict::Wait(
            "no broker in --peers belongs to a cluster, and this broker is not among them".into(),
        )
    } else if let Some((address, other)) =
        peers.iter().find(|(_, one)| settings(one) != settings(own))
    {
        Verdict::Wait(format!(
            "the broker at {address} has {}, and this broker has {}; give every founder the same",
            settings(other),
            settings(own)
        ))
    } else if count < replicas {
        Verdict::Fail(format!(
            "a cluster with {replicas} replicas needs that many brokers, and --peers names {count}; name more, or lower --replicas"
        ))
    } else if let [(first, _), (second, _), ..] = with_data[..]
        && own.has_data
    {
        Verdict::Fail(format!(
            "the brokers at {first} and {second} both hold a single broker's data, and two cannot be merged; give all but one an empty --data-dir"
        ))
    } else if with_data.len() > 1 {
        Verdict::Wait("more than one broker holds a single broker's data".into())
    } else if let Some((address, _)) = peers.iter().find(|(_, one)| one.peers != own.peers) {
        Verdict::Wait(format!(
            "the broker at {address} has yet to reach the same brokers; give every founder the same --peers"
        ))
    } else if founder.is_some_and(|(_, one)| one.directory == own.directory) {
        Verdict::Found(count)
    } else {
        Verdict::Wait("another broker is about to found it".into())
    }
}

/// Waits until the advertised address leads to this broker, since no leader could reach its replicas otherwise.
/// A name may take a moment to resolve to a new machine.
pub async fn check_own_address(node: &Node) {
    let (began, address) = (Instant::now(), node.options.address());
    loop {
        let problem = match node.probe_at(address).await {
            Ok(probe) if probe.directory == lock(&node.probe).directory => return,
            Ok(_) => "another broker answers there".into(),
            Err(error) => error.to_string(),
        };
        if began.elapsed() > QUIET_TIME {
            let subject = format!("waiting to reach this broker at its own address, {address}");
            node.warn_once(&subject, format!("{problem}; check --advertise and --bind"));
        }
        sleep(RETRY).await;
    }
}

/// Asks each address in turn for a place in the cluster. An error is final.
pub async fn enroll(
    node: &Node,
    addresses: &[String],
    lost: Option<ReplicaId>,
) -> Result<Result<Enrolled, String>, String> {
    let mut problem = String::new();
    for address in addresses {
        match node
            .dial(address, 0, Purpose::Enroll(node.enrollment(lost)))
            .await
            .map(|(_, welcome)| welcome)
        {
            Ok(Welcome::Enrolled(enrolled)) => {
                enrolled
                    .addresses
                    .iter()
                    .for_each(|(number, address)| node.note_address(*number, address));
                return Ok(Ok(enrolled));
            }
            Ok(Welcome::Rejected(why)) => return Err(why),
            Ok(other) => {
                problem =
                    format!("the broker at {address} cannot admit this one: {}", other.into_error())
            }
            Err(error) => problem = format!("cannot reach {address}: {error}"),
        }
    }
    Ok(Err(problem))
}

/// Returns once the member file has been written. A broker that has joined an existing cluster gets
/// the id for its replica of the catalog.
pub async fn join(node: &Arc<Node>) -> Result<Option<ReplicaId>, String> {
    let began = Instant::now();
    let save = async |file: MemberFile| {
        let node = node.clone();
        blocking(move || node.edit_file(|own| *own = file)).await
    };
    loop {
        let probes = join_all(Vec::from_iter(
            node.options.peers.iter().map(|address| node.probe_at(address)),
        ))
        .await;
        let (mut answers, mut silent) = (Vec::new(), None);
        for (address, probe) in node.options.peers.iter().zip(probes) {
            match probe {
                Ok(probe) => answers.push((address, probe)),
                Err(error) => silent = Some(format!("cannot reach {address}: {error}")),
            }
        }
        let reached =
            answers.iter().filter(|_| silent.is_none()).map(|(_, one)| one.directory.clone());
        lock(&node.probe).peers = BTreeSet::from_iter(reached);
        let own = lock(&node.probe).clone();
        let members = answers
            .iter()
            .filter(|(_, one)| !one.cluster.is_empty())
            .map(|(address, _)| (*address).clone());
        let members = Vec::from_iter(members.chain(lock(&node.callers).clone()));

        let problem = match (members.first(), silent) {
            (Some(address), _) if own.has_data => {
                let directory = node.options.config.data_dir.display();
                return Err(format!(
                    "{directory} holds a single broker's data, which cannot be merged into the cluster at {address}; choose an empty --data-dir"
                ));
            }
            (Some(_), _) => match enroll(node, &members, None).await? {
                Ok(Enrolled { cluster, catalog_replica, .. }) => {
                    let number = catalog_replica.broker();
                    save(MemberFile {
                        directory: own.directory,
                        cluster,
                        number,
                        ..MemberFile::default()
                    })
                    .await?;
                    return Ok(Some(catalog_replica));
                }
                Err(problem) => problem,
            },
            (None, Some(problem)) => problem,
            (None, None) => match decide(&own, &answers) {
                Verdict::Found(founders) if began.elapsed() >= LISTEN_FIRST => {
                    save(MemberFile::of_founder(
                        own.directory,
                        Founding {
                            founders,
                            replicas: own.replicas,
                            term: raft::FIRST_TERM,
                            is_recovery: false,
                        },
                    ))
                    .await?;
                    return Ok(None);
                }
                Verdict::Found(_) => String::new(),
                Verdict::Wait(problem) => problem,
                Verdict::Fail(problem) => return Err(problem),
            },
        };
        if began.elapsed() > QUIET_TIME {
            node.warn_once(WAITING, problem);
        }
        sleep(RETRY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(edit: impl Fn(&mut [Probe])) -> Vec<Verdict> {
        let names = ["a", "b", "c"].map(String::from);
        let mut all = names.clone().map(|directory| Probe {
            directory,
            peers: names.clone().into(),
            replicas: 3,
            ..Probe::default()
        });
        edit(&mut all);
        let peers = Vec::from_iter(names.iter().zip(all.clone()));
        all.iter().map(|own| decide(own, &peers)).collect()
    }

    fn founders(edit: impl Fn(&mut [Probe])) -> Vec<usize> {
        let all = verdicts(edit).into_iter().enumerate();
        all.filter(|(_, verdict)| *verdict == Verdict::Found(3)).map(|(place, _)| place).collect()
    }

    #[test]
    fn one_broker_founds_and_it_is_the_one_with_data() {
        assert_eq!(founders(|_| {}), [0]);
        assert_eq!(founders(|all| all[2].has_data = true), [2]);
    }

    #[test]
    fn nobody_founds_until_all_agree_on_the_replicas_and_the_name() {
        for odd in 0..3 {
            assert_eq!(founders(|all| all[odd].replicas = 1), [0; 0]);
            assert_eq!(founders(|all| all[odd].cluster_name = "east".into()), [0; 0]);
        }
    }

    #[test]
    fn nobody_founds_beside_old_replicas_other_peers_or_two_sets_of_data() {
        assert_eq!(founders(|all| all[1].has_replicas = true), [0; 0]);
        assert_eq!(founders(|all| _ = all[1].peers.insert("d".into())), [0; 0]);
        let two = verdicts(|all| (all[0].has_data, all[1].has_data) = (true, true));
        assert!(
            matches!(two[..], [Verdict::Fail(_), Verdict::Fail(_), Verdict::Wait(_)]),
            "{two:?}"
        );
    }
}
