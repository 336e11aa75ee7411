//! Routers: making them, binding topics to them, and asking where a message would go.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::api::queues;
use crate::admin::http::extract::{Body, Target, parse};
use crate::admin::http::routes::Need::{List, TenantAdmin};
use crate::admin::http::routes::Routes;
use crate::admin::http::streamed::respond;
use crate::admin::{Admin, Api, ApiError, DONE};
use crate::auth::Author;
use crate::catalog::{Change, RouterRecord};
use crate::engine::routes::{Labels, RouteFinder};
use crate::format::batch::{MessageView, put_property};
use crate::routing::{Binding, Destination, Kind, Rule, Unroutable};
use crate::types::{ErrorCode, KeyHash, Refusal, TopicName};

const ROUTERS: &str = "/routers/{tenant}/{namespace}";
/// Room for ten thousand bindings.
const MAX_BODY_BYTES: usize = 2 << 20;

pub(in crate::admin) fn routes(routes: &mut Routes) {
    let router = |end: &str| format!("{ROUTERS}/{{topic}}{end}");
    routes.at(ROUTERS).get(List, list);
    routes
        .at(router(""))
        .get(TenantAdmin, describe)
        .put(TenantAdmin, create)
        .post(TenantAdmin, update)
        .delete(TenantAdmin, delete);
    routes.at(router("/test")).get(TenantAdmin, test);
    routes.max_body_bytes = MAX_BODY_BYTES;
    routes.at(router("/bind")).post(TenantAdmin, bind);
    routes.at(router("/unbind")).post(TenantAdmin, unbind);
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Drop,
    Refuse,
    Alternate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct RouterRequest {
    #[serde(rename = "type")]
    kind: Option<Kind>,
    unroutable: Option<Action>,
    alternate_topic: Option<String>,
    key_hash: Option<KeyHash>,
}

impl RouterRequest {
    async fn unroutable(self, admin: &Admin, target: &Target) -> Api<Unroutable> {
        let router = target.topic()?;
        match (
            self.unroutable,
            self.alternate_topic.map(|name| router.neighbour(&name)).transpose()?,
        ) {
            (None | Some(Action::Alternate), Some(topic)) if topic != router => {
                Ok(Unroutable::Alternate(endpoint(admin, target, topic).await?))
            }
            (None | Some(Action::Drop), None) => Ok(Unroutable::Drop),
            (Some(Action::Refuse), None) => Ok(Unroutable::Refuse),
            _ => Err(ApiError::refused(
                "an unroutable message is dropped, is refused, or goes to an alternate topic, which cannot be the router; choose one",
            )),
        }
    }
}

/// Checks that the caller may have messages copied to a router or a topic. A missing topic is created.
async fn endpoint(admin: &Admin, target: &Target, topic: TopicName) -> Api<Destination> {
    let (who, catalog) = (&target.caller.principal, admin.catalog.snapshot());
    if !catalog.is_router(&topic) {
        return queues::destination(admin, target, topic).await;
    }
    catalog.check_endpoint(who, &target.topic()?, &topic)?;
    Ok(Destination { topic, author: Author::of(who) })
}

async fn list(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, namespace) = (admin.catalog.snapshot(), target.namespace()?);
    catalog.namespace(&namespace)?;
    Ok(Json(json!(catalog.routers(&namespace).collect::<Vec<_>>())))
}

async fn create(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let asked: RouterRequest = parse(&body, "the router")?;
    let kind = asked.kind.ok_or_else(|| {
        Refusal::malformed(
            "a router needs a type: direct, fanout, topic, headers or consistent-hash",
        )
    })?;
    let key_hash = asked.key_hash.unwrap_or_default();
    let record = RouterRecord {
        kind,
        key_hash,
        unroutable: asked.unroutable(&admin, &target).await?,
        exchange: None,
    };
    target.caller.note(body);
    admin.change(Change::CreateRouter(target.topic()?, record)).await?;
    DONE
}

async fn update(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let (asked, name): (RouterRequest, _) = (parse(&body, "the router")?, target.topic()?);
    let kind = admin.catalog.snapshot().router(&name)?.record.kind;
    if asked.kind.is_some_and(|asked| asked != kind) {
        return Err(ApiError::refused("a router's type cannot be changed; create another"));
    }
    let key_hash = asked.key_hash;
    let is_only_hash =
        key_hash.is_some() && asked.unroutable.is_none() && asked.alternate_topic.is_none();
    let unroutable =
        if is_only_hash { None } else { Some(asked.unroutable(&admin, &target).await?) };
    target.caller.note(body);
    admin.change(Change::UpdateRouter(name, unroutable, key_hash)).await?;
    DONE
}

async fn delete(State(admin): State<Admin>, target: Target) -> Api<StatusCode> {
    admin.catalog.snapshot().router(&target.topic()?)?;
    super::topics::delete_topic(&admin, &target, false).await
}

/// Parses one binding or a list of bindings. Each is a rule with a `topic` field.
fn bindings_in(router: &TopicName, body: Value) -> Api<Vec<(TopicName, Rule)>> {
    let one = |mut item: Value| {
        let topic =
            item.as_object_mut().and_then(|fields| fields.remove("topic")).unwrap_or_default();
        let topic = parse::<Option<String>>(&topic, "the topic")?
            .ok_or_else(|| Refusal::malformed("a binding needs a topic"))?;
        Ok((router.neighbour(&topic)?, parse(&item, "a binding")?))
    };
    if let Value::Array(items) = body {
        items.into_iter().map(one).collect()
    } else {
        Ok(vec![one(body)?])
    }
}

fn note_topics(target: &Target, asked: &[(TopicName, Rule)]) {
    let topics: BTreeSet<_> = asked.iter().map(|(topic, _)| topic).collect();
    target.caller.note(
        json!({ "bindings": asked.len(), "topics": topics.iter().take(100).collect::<Vec<_>>() }),
    );
}

async fn bind(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let name = target.topic()?;
    let asked = bindings_in(&name, body)?;
    let kind = admin.catalog.snapshot().router(&name)?.record.kind;
    // Check every rule before any topic is created.
    asked.iter().try_for_each(|(_, rule)| rule.check(kind))?;
    note_topics(&target, &asked);
    let mut bindings = Vec::new();
    for (topic, rule) in asked {
        bindings.push(Binding { rule, to: endpoint(&admin, &target, topic).await? });
    }
    admin.change(Change::Bind(name, bindings)).await?;
    DONE
}

async fn unbind(State(admin): State<Admin>, target: Target, Body(body): Body) -> Api<StatusCode> {
    let asked = bindings_in(&target.topic()?, body)?;
    note_topics(&target, &asked);
    admin.change(Change::Unbind(target.topic()?, asked)).await?;
    DONE
}

/// Why the router cannot copy messages to the destination now, or `None` if it can.
fn fault_of(admin: &Admin, router: &TopicName, to: &Destination) -> Option<&'static str> {
    let catalog = admin.catalog.snapshot();
    let who = admin.cores.gatekeeper().principal_of(&to.author);
    match catalog
        .check_endpoint(&who, router, &to.topic)
        .and_then(|()| catalog.resolve(&to.topic))
        .err()?
        .code
    {
        ErrorCode::NotFound => Some("the topic has been deleted, so it matches nothing"),
        _ => Some("its role may no longer write there, so what it matches is refused"),
    }
}

async fn describe(State(admin): State<Admin>, target: Target) -> Api<Response> {
    let name = target.topic()?;
    respond(|mut out| async move {
        let count = admin.catalog.snapshot().router(&name)?.bindings.size();
        let _turn = admin.work.streamed_answers.take(name.namespace().tenant(), count).await;
        let catalog = admin.catalog.snapshot();
        let (router, partitions) = (catalog.router(&name)?, catalog.resolve(&name)?.partitions);
        let (_, stats) =
            admin.descriptions(&partitions).next().await?.expect("a router has a partition");
        let (unroutable, alternate) = match &router.record.unroutable {
            Unroutable::Drop => ("drop", None),
            Unroutable::Refuse => ("refuse", None),
            Unroutable::Alternate(to) => ("alternate", Some(to)),
        };
        out.fields(&json!({
            "name": name,
            "type": router.record.kind,
            "keyHash": router.record.key_hash,
            "unroutable": unroutable,
            "alternateTopic": alternate.map(|to| &to.topic),
            "hasAlternateFault": alternate.and_then(|to| fault_of(&admin, &name, to)).is_some(),
            "producerCount": stats.producers.len(),
            "msgRouted": stats.routed.routed,
            "msgUnroutable": stats.routed.unroutable,
            "msgCopies": stats.routed.copies,
        }));
        let mut bindings = Vec::from_iter(router.bindings.values());
        let mut faults = BTreeMap::new();
        bindings.sort_by_key(|one| (&one.to.topic, &one.rule.key, &one.rule.headers));
        out.list("bindings", &bindings, |binding| {
            let Binding { rule, to } = &***binding;
            let mut value = json!(rule);
            value["topic"] = json!(to.topic);
            value["role"] = json!(to.author.role);
            faults
                .entry(to)
                .or_insert_with(|| fault_of(&admin, &name, to))
                .inspect(|fault| value["fault"] = json!(fault));
            value
        })
        .await?;
        Ok(out)
    })
    .await
}

/// Reports where the router would send a message. The query has the message's `key`, and its
/// `properties` as a JSON object.
async fn test(State(admin): State<Admin>, target: Target) -> Api<Json<Value>> {
    let (catalog, name) = (admin.catalog.snapshot(), target.topic()?);
    catalog.router(&name)?;
    let pairs: BTreeMap<String, String> =
        serde_json::from_str(target.query("properties").unwrap_or("{}")).map_err(|error| {
            Refusal::malformed(format!("properties must be a JSON object of texts: {error}"))
        })?;
    let (mut properties, mut finder) = (Vec::new(), RouteFinder::default());
    pairs.iter().for_each(|(name, value)| put_property(&mut properties, name, value));
    let message = MessageView {
        key: target.query("key").map(str::as_bytes),
        properties: &properties,
        ..Default::default()
    };
    let router = catalog.resolve(&name)?.partitions[0].id;
    let found = finder.find(&admin.cores.directory(&catalog), router, &Labels::of(&message, 0));
    let partitions =
        finder.found.iter().filter(|_| found.is_ok()).filter_map(|(id, _)| catalog.partition(*id));
    let topics = BTreeSet::from_iter(partitions.map(|partition| &*partition.topic));
    let outcome = match found {
        Err(_) => "refused",
        Ok(_) if topics.is_empty() => "dropped",
        Ok(true) => "routed",
        Ok(false) => "alternate",
    };
    Ok(Json(json!({ "outcome": outcome, "topics": topics })))
}
