//! Lists the clients of every protocol on all brokers, a page at a time. The list has only the
//! topics that the caller may see, and only the clients of those topics.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::clients::{self, Client, Located};
use super::overview::page_bounds;
use super::search::Search;
use crate::admin::http::extract::Target;
use crate::admin::http::routes::Need::Login;
use crate::admin::http::routes::Routes;
use crate::admin::{Admin, Api, answer};
use crate::auth::Principal;
use crate::catalog::members::Member;
use crate::catalog::{Right, Use};
use crate::cluster::PeerRequest;
use crate::protocol::{amqp, kafka, native, pulsar};
use crate::server::{ConnectionPage, ConnectionSummary};
use crate::types::error::quoted;
use crate::types::{ErrorCode, Refusal, TopicName};

/// How long another broker has to describe some of its connections.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn routes(routes: &mut Routes) {
    routes.at("/connections").get(Login, list);
}

/// Describes some of the connections of one of this broker's cores, from a slot on.
pub(in crate::admin) async fn local_page(
    admin: &Admin,
    (core, from): (usize, usize),
    topic: Option<TopicName>,
) -> Result<ConnectionPage, Refusal> {
    if core >= admin.cores.count() {
        return Ok(ConnectionPage::default());
    }
    answer(|reply| admin.cores.connections(core, from, topic, reply)).await
}

/// Which connections a request is about.
struct Selection<'a> {
    who: &'a Principal,
    protocol: Option<&'static str>,
    topic: Option<TopicName>,
    subscription: Option<&'a str>,
}

impl<'a> Selection<'a> {
    fn of(target: &'a Target) -> Result<Self, Refusal> {
        let given = |name| target.query(name).filter(|text| !text.is_empty());
        let names = [
            native::PROTOCOL.name,
            pulsar::PROTOCOL.name,
            kafka::PROTOCOL.name,
            amqp::PROTOCOL.name,
        ];
        let protocol = |asked: &str| {
            names.into_iter().find(|name| name.eq_ignore_ascii_case(asked)).ok_or_else(|| {
                let (asked, names) = (quoted(asked), names.join(", "));
                Refusal::malformed(format!("{asked} is not a protocol; choose one of {names}"))
            })
        };
        Ok(Self {
            who: &target.caller.principal,
            protocol: given("protocol").map(protocol).transpose()?,
            topic: given("topic").map(str::parse::<TopicName>).transpose()?.map(|one| one.whole()),
            subscription: given("subscription"),
        })
    }

    /// Removes the uses that are not selected, and returns whether the connection is.
    fn keeps(&self, admin: &Admin, connection: &mut ConnectionSummary) -> bool {
        let catalog = admin.catalog.snapshot();
        connection.uses.retain(|one| {
            self.subscription.is_none_or(|name| one.subscription.as_deref() == Some(name))
                && catalog.authorize(self.who, Right::Topic(&one.topic, Use::See)).is_ok()
        });
        self.protocol.is_none_or(|name| name == connection.protocol)
            && (!connection.uses.is_empty() || (self.who.is_super && self.subscription.is_none()))
    }

    /// The selected connections of `other`, or else of this broker.
    async fn collect(
        &self,
        admin: &Admin,
        other: Option<&Member>,
    ) -> Result<Vec<ConnectionSummary>, Refusal> {
        let mut kept = Vec::new();
        for core in 0..other.map_or(admin.cores.count(), |member| member.cores as usize) {
            let mut next = Some(0);
            while let Some(from) = next {
                let (mut some, rest) = self.page(admin, other, (core, from)).await?;
                some.retain_mut(|one| self.keeps(admin, one));
                kept.append(&mut some);
                next = rest;
            }
        }
        Ok(kept)
    }

    async fn page(
        &self,
        admin: &Admin,
        other: Option<&Member>,
        start: (usize, usize),
    ) -> Result<ConnectionPage, Refusal> {
        let Some(member) = other else { return local_page(admin, start, self.topic.clone()).await };
        let request = PeerRequest::Connections(start, self.topic.clone());
        tokio::time::timeout(PEER_TIMEOUT, admin.ask(member, &request))
            .await
            .map_err(|_| Refusal::new(ErrorCode::Unavailable, "the broker does not answer"))?
    }
}

fn matches(client: &Client<'_>, search: &mut Search) -> bool {
    let ConnectionSummary { name, software, role, address, .. } = &client.first.1;
    [name, software, role, address].into_iter().any(|text| search.is_in(text))
        || client.uses.iter().any(|one| {
            search.is_in(&one.name)
                || search.is_in_topic(&one.topic)
                || one.subscription.as_ref().is_some_and(|name| search.is_in(name))
        })
}

fn to_json(client: &Client<'_>) -> Value {
    let (broker, first) = client.first;
    let given = |text: &str| json!(Some(text).filter(|text| !text.is_empty()));
    let uses = |is_producer| client.uses.iter().filter(move |one| one.is_producer == is_producer);
    let producing = BTreeSet::from_iter(uses(true).map(|one| &*one.topic));
    let consuming = BTreeSet::from_iter(uses(false).map(|one| (&*one.topic, &one.subscription)));
    let consuming = consuming
        .into_iter()
        .map(|(topic, subscription)| json!({ "topic": topic, "subscription": subscription }));
    json!({
        "id": format!("{broker}-{}", first.id),
        "broker": Some(broker).filter(|number| **number > 0),
        "protocol": first.protocol,
        "name": given(client.name()),
        "software": given(&first.software),
        "role": given(&first.role),
        "address": first.address,
        "isSecure": first.is_secure,
        "connectedSinceMs": first.since_ms,
        "producing": producing,
        "consuming": Vec::from_iter(consuming),
    })
}

async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (selection, (skip, count)) = (Selection::of(&target)?, page_bounds(&target)?);
    let mut search = Search::of(&target)?;
    let table = admin.catalog.snapshot().owner_table().unwrap_or_default();
    let own = selection.collect(&admin, None).await?;
    let mut all: Vec<Located> = own.into_iter().map(|one| (table.me, one)).collect();
    let asked = table.others().map(|other| selection.collect(&admin, Some(other)));
    let (answers, mut unreachable) = (join_all(Vec::from_iter(asked)).await, Vec::new());
    for (other, found) in table.others().zip(answers) {
        match found {
            Ok(some) => all.extend(some.into_iter().map(|one| (other.number, one))),
            Err(_) => unreachable.push(other.number),
        }
    }
    let mut clients = clients::join(&all).await;
    clients.retain(|client| matches(client, &mut search));
    let count_of = |is_producer| {
        let has_use = |one: &&Client<'_>| one.uses.iter().any(|own| own.is_producer == is_producer);
        clients.iter().filter(has_use).count()
    };
    Ok(Json(json!({
        "total": clients.len(),
        "producers": count_of(true),
        "consumers": count_of(false),
        "unreachableBrokers": unreachable,
        "connections": Vec::from_iter(clients.iter().skip(skip).take(count).map(to_json)),
    })))
}
