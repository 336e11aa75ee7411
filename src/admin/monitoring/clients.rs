//! Joins connections into clients. Most clients open a connection for each shard or each broker, and
//! no protocol says which connections belong together.
//!
//! Two connections are taken for one client if they come from the same host with the same login,
//! name and software, share a producer, a consumer or a reader, and lead to different shards or
//! brokers. A connection that uses no topic, such as one for lookups, joins any such client.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use crate::server::{ConnectionSummary, TopicUse};
use crate::types::{ShardId, TopicName};

/// A connection, with the number of its broker. A single broker has the number zero.
pub type Located = (u32, ConnectionSummary);

pub struct Client<'a> {
    /// The oldest of the client's connections that use topics, if there is any.
    pub first: &'a Located,
    pub uses: BTreeSet<&'a TopicUse>,
}

impl Client<'_> {
    /// The connection's own name, or else the name of one of its producers or consumers.
    pub fn name(&self) -> &str {
        let mut names =
            [&self.first.1.name].into_iter().chain(self.uses.iter().map(|one| &one.name));
        names.find(|name| !name.is_empty()).map_or("", String::as_str)
    }
}

/// What all the connections of one client have in common.
type Origin<'a> = ([&'a str; 5], bool);

/// What the connections of one producer, consumer or reader have in common.
type Party<'a> = (Origin<'a>, &'a TopicName, bool, Option<&'a str>, &'a str);

/// Where a connection leads. A producer, a consumer or a reader has one connection to each place.
type Place = (u32, Option<ShardId>);

fn origin(one: &ConnectionSummary) -> Origin<'_> {
    let host = one.address.rsplit_once(':').map_or("", |(host, _)| host);
    ([host, &one.protocol, &one.role, &one.name, &one.software], one.is_secure)
}

fn parties(one: &ConnectionSummary) -> impl Iterator<Item = Party<'_>> {
    one.uses.iter().map(|own| {
        let name = if own.is_producer && !one.has_shared_producer_names { "" } else { &*own.name };
        (origin(one), &*own.topic, own.is_producer, own.subscription.as_deref(), name)
    })
}

#[derive(Default)]
struct Joiner<'a> {
    clients: Vec<Client<'a>>,
    first_of_origin: HashMap<Origin<'a>, usize>,
    /// Clients that look alike share a party. Its first connection to each place belongs to its first
    /// client, its second to its second, and so on.
    clients_of_party: HashMap<Party<'a>, Vec<usize>>,
    connection_counts: HashMap<(Party<'a>, Place), usize>,
}

impl<'a> Joiner<'a> {
    fn add(&mut self, located: &'a Located) {
        let (broker, connection) = located;
        let (mut known, mut new_parties) = (None, Vec::new());
        if connection.may_have_siblings {
            let mut seen = HashSet::default();
            for party in parties(connection).filter(|party| seen.insert(*party)) {
                let place = (*broker, connection.shard);
                let count = self.connection_counts.entry((party, place)).or_default();
                match self.clients_of_party.get(&party).and_then(|all| all.get(*count)) {
                    Some(client) => known = known.or(Some(*client)),
                    None => new_parties.push(party),
                }
                *count += 1;
            }
            if connection.uses.is_empty() {
                known = self.first_of_origin.get(&origin(connection)).copied();
            }
        }
        let client = known.unwrap_or_else(|| {
            self.clients.push(Client { first: located, uses: BTreeSet::new() });
            self.clients.len() - 1
        });
        self.clients[client].uses.extend(&connection.uses);
        self.first_of_origin.entry(origin(connection)).or_insert(client);
        for party in new_parties {
            self.clients_of_party.entry(party).or_default().push(client);
        }
    }
}

/// Returns the clients, the oldest first.
pub async fn join(connections: &[Located]) -> Vec<Client<'_>> {
    let mut ordered = Vec::from_iter(connections);
    ordered.sort_by_key(|(broker, one)| (one.uses.is_empty(), one.since_ms, *broker, &one.id));
    let mut joiner = Joiner::default();
    for located in ordered {
        joiner.add(located);
        tokio::task::coop::consume_budget().await;
    }
    joiner.clients.sort_by_key(|client| client.first.1.since_ms);
    joiner.clients
}
