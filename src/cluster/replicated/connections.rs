//! Answers the brokers that connect to this one, and makes the connections that replicas ask for.

use std::io;
use std::sync::Arc;

use super::gossip;
use super::messages::{Enrolled, Enrollment, Probe};
use super::node::Node;
use crate::catalog::Change;
use crate::catalog::topology::Topology;
use crate::cluster::greeting::{Hello, Purpose, Welcome, send};
use crate::cluster::keys::Connection;
use crate::runtime::Detached;
use crate::server::replicas::{CATALOG_CORE, Command, Route};
use crate::types::{ShardId, lock};

/// How much a connection between replicas encrypts before it writes to its socket.
const TLS_BUFFER_BYTES: usize = 256 << 10;

/// Prepares a connection for a core.
fn detach(connection: Connection) -> io::Result<Detached> {
    let (socket, mut session): (_, rustls::Connection) = match connection {
        Connection::Client(stream) => {
            let (socket, session) = stream.into_inner();
            (socket, session.into())
        }
        Connection::Server(stream) => {
            let (socket, session) = stream.into_inner();
            (socket, session.into())
        }
    };
    session.set_buffer_limit(Some(TLS_BUFFER_BYTES));
    let socket = socket.into_std()?;
    // io_uring waits for a socket only if that would block.
    socket.set_nonblocking(false).map(|()| Detached::secured(socket, session))
}

pub async fn dial_for_core(node: Arc<Node>, from_core: u32, route: Route) {
    let purpose = Purpose::Raft { from_core, to_core: route.core, lane: route.lane };
    let dialed = node
        .connect(route.broker, purpose)
        .await
        .and_then(|(connection, cores)| Ok((detach(connection)?, cores)));
    node.tell_core(from_core, Command::Dialed(route, dialed.map_err(|error| error.to_string())));
}

/// Notes what a greeting shows, and returns the answer if that is to turn the sender away.
fn screen(node: &Node, hello: &Hello) -> Option<Welcome> {
    let is_open_to_all = matches!(hello.purpose, Purpose::Probe)
        || hello.cluster.is_empty() && matches!(hello.purpose, Purpose::Enroll(_));
    let Some(identity) = node.identity.get() else {
        if hello.from != 0 {
            lock(&node.callers).insert(hello.address.clone());
        }
        return (!matches!(hello.purpose, Purpose::Probe))
            .then(|| Welcome::Refused("it has yet to join the cluster".into()));
    };
    if hello.cluster == identity.cluster {
        if node.topology().is_some_and(|topology| topology.has_removed(hello.from)) {
            return Some(Welcome::Removed);
        }
        node.note_address(hello.from, &hello.address);
    }
    hello
        .check_meant_for(&identity.cluster, identity.number)
        .err()
        .filter(|_| !is_open_to_all)
        .map(Welcome::Refused)
}

pub async fn serve(node: Arc<Node>, hello: Hello, mut connection: Connection) -> io::Result<()> {
    if let Some(refusal) = screen(&node, &hello) {
        return send(&mut connection, &refusal).await;
    }
    let accepted = Welcome::Accepted(node.options.config.cores.len() as u32);
    let is_for_cores = match hello.purpose {
        Purpose::Raft { to_core, .. } => to_core != CATALOG_CORE,
        ref other => matches!(other, Purpose::Requests),
    };
    match hello.purpose {
        _ if is_for_cores && node.cores.get().is_none() => {
            send(&mut connection, &Welcome::Refused("it is still starting".into())).await
        }
        Purpose::Probe => {
            let cluster =
                node.identity.get().map(|identity| identity.cluster.clone()).unwrap_or_default();
            let probe = Probe { cluster, number: node.number(), ..lock(&node.probe).clone() };
            send(&mut connection, &Welcome::Probed(probe)).await
        }
        Purpose::Enroll(enrollment) => {
            send(&mut connection, &enroll(&node, enrollment).await).await
        }
        Purpose::Requests => {
            send(&mut connection, &accepted).await.map(|()| _ = node.requests.send(connection))
        }
        Purpose::Status => {
            send(&mut connection, &accepted).await?;
            gossip::tell(&node, hello.from, connection).await
        }
        Purpose::Raft { from_core, to_core, lane } => {
            send(&mut connection, &accepted).await?;
            let back = Route { broker: hello.from, core: from_core, lane };
            detach(connection)
                .map(|socket| node.tell_core(to_core, Command::Accepted(back, socket)))
        }
    }
}

/// Checks a `--replicas` that has been given.
pub fn check_replicas(given: Option<u32>, topology: &Topology) -> Result<(), String> {
    match given {
        Some(given) if given != topology.replicas => Err(format!(
            "the cluster keeps {} replicas of each shard, and that cannot be changed; leave --replicas out",
            topology.replicas
        )),
        _ => Ok(()),
    }
}

async fn enroll(
    node: &Node,
    Enrollment { record, cluster_name, replicas, lost, catalog_id }: Enrollment,
) -> Welcome {
    let Some((topology, identity)) = node.topology().zip(node.identity.get()) else {
        return Welcome::Refused("it is still starting".into());
    };
    let own_name = &node.options.config.cluster_name;
    if cluster_name != *own_name {
        return Welcome::Rejected(format!(
            "the cluster is called {own_name}, and not {cluster_name}; correct --cluster-name"
        ));
    }
    if catalog_id.is_some()
        && catalog_id != node.catalog.get().map(|catalog| catalog.snapshot().broker.first_partition)
    {
        return Welcome::Rejected("the data directory holds replicas of another cluster; correct --peers, or choose an empty --data-dir".into());
    }
    if let Err(problem) = check_replicas(replicas, &topology) {
        return Welcome::Rejected(problem);
    }
    let is_up = |number: &u32| *number == identity.number || lock(&node.heard).contains_key(number);
    let mut same_address = topology
        .members
        .iter()
        .filter(|(_, one)| one.address == record.address && one.directory != record.directory);
    if let Some((number, _)) = same_address.find(|(number, _)| is_up(number)) {
        return Welcome::Refused(format!(
            "broker {number} is running at {}; give each broker its own --advertise or --peer-port",
            record.address
        ));
    }
    let directory = record.directory.clone();
    let edit = move |topology: &mut Topology| {
        topology.enroll(&record, lost);
        Ok(())
    };
    let topology = match node.change(Change::EditTopology(Arc::new(edit))).await {
        Ok(catalog) => catalog.topology.clone().unwrap_or_default(),
        Err(refusal) => return Welcome::Refused(refusal.message),
    };
    node.wake.notify_one();
    let planned = topology
        .number_of(&directory)
        .and_then(|number| topology.groups.get(&ShardId::CATALOG)?.planned_on(number));
    let mut addresses = node.address_book();
    addresses.insert(identity.number, node.options.address().into());
    planned.map_or(Welcome::Removed, |catalog_replica| {
        Welcome::Enrolled(Enrolled {
            cluster: identity.cluster.clone(),
            catalog_replica,
            addresses,
        })
    })
}
