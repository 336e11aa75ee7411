//! Imports RabbitMQ's `definitions.json`. Whatever can be carried over is, and the answer lists the rest.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Mutex;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use futures_util::stream::{self, StreamExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::policies;
use super::requests::Caller;
use crate::admin::http::extract::Target;
use crate::admin::{Admin, Api, ApiError};
use crate::auth::Principal;
use crate::catalog::queues::{
    Arguments, ExchangeDeclaration, Policy, PolicyChange, QueueDeclaration, QueueUser,
    RESERVED_PREFIX, namespace_of,
};
use crate::catalog::{Change, Grant, Scope};
use crate::protocol::amqp::{BindTarget, QueueRequest};
use crate::types::document::{UTF8_MARK, is_utf16};
use crate::types::{ErrorCode, NamespaceName, Refusal, lock};

pub const MAX_BYTES: usize = 32 << 20;
/// Changes that are made at once share their writes.
const MAX_CONCURRENT: usize = 256;

/// The fields of any item of the file.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Item {
    name: String,
    vhost: Option<String>,
    durable: Option<bool>,
    auto_delete: bool,
    internal: bool,
    #[serde(rename = "type")]
    kind: Option<String>,
    arguments: Arguments,
    source: String,
    destination: String,
    destination_type: String,
    routing_key: String,
    user: String,
    configure: String,
    write: String,
    read: String,
    default_queue_type: Option<String>,
    metadata: Value,
}

struct Import<'a> {
    admin: &'a Admin,
    principal: &'a Principal,
    file: &'a Value,
    counts: Mutex<BTreeMap<&'static str, u64>>,
    skipped: Mutex<Vec<Value>>,
}

pub async fn import(
    State(admin): State<Admin>,
    target: Target,
    body: Result<Bytes, BytesRejection>,
) -> Api<Json<Value>> {
    let body = body.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    if is_utf16(&body) {
        return Err(Refusal::malformed("the file is UTF-16; save it as UTF-8").into());
    }
    let parse = move || {
        serde_json::from_slice::<Value>(body.strip_prefix(UTF8_MARK).unwrap_or(&body))
            .map_err(|error| format!("the file is not JSON: {error}"))
    };
    let file = tokio::task::spawn_blocking(parse)
        .await
        .map_err(|_| Refusal::shutting_down())?
        .map_err(Refusal::malformed)?;
    if !["vhosts", "queues", "exchanges", "bindings", "policies", "users"]
        .iter()
        .any(|section| file[section].is_array())
    {
        return Err(Refusal::malformed(
            "the file is not RabbitMQ's definitions; make it with `rabbitmqctl export_definitions`",
        )
        .into());
    }
    let import = Import {
        admin: &admin,
        principal: &target.caller.principal,
        file: &file,
        counts: Mutex::default(),
        skipped: Mutex::default(),
    };
    import.run().await?;
    let (imported, skipped) = (json!(*lock(&import.counts)), json!(*lock(&import.skipped)));
    target.caller.note(imported.clone());
    Ok(Json(json!({ "imported": imported, "skipped": skipped })))
}

fn unsupported(why: &str) -> Result<(), Refusal> {
    Err(Refusal::not_allowed(why))
}

fn read<T: DeserializeOwned>(value: &Value) -> Result<T, Refusal> {
    T::deserialize(value).map_err(|error| Refusal::malformed(format!("it cannot be read: {error}")))
}

impl Item {
    /// A file that was exported from one virtual host names none.
    fn namespace(&self) -> Result<NamespaceName, Refusal> {
        namespace_of(self.vhost.as_deref().unwrap_or("/"))
    }
}

impl<'a> Import<'a> {
    async fn run(&self) -> Result<(), Refusal> {
        let no_users =
            "its password cannot be carried over; create the user with `geminga users create`";
        self.each("users", 1, |_, _| ready(unsupported(no_users))).await?;
        self.each("vhosts", 1, |item, _| self.virtual_host(item)).await?;
        self.each("permissions", 1, |item, _| self.permission(item)).await?;
        self.each("topic_permissions", 1, |_, _| {
            ready(unsupported("grants cannot depend on routing keys"))
        })
        .await?;
        self.each("parameters", 1, |_, _| {
            ready(unsupported(
                "shovels, federation, operator policies and limits are not supported",
            ))
        })
        .await?;
        self.each("policies", 1, |item, value| self.policy(item, value)).await?;
        self.apply_policies().await?;
        self.each("exchanges", MAX_CONCURRENT, |item, _| self.exchange(item)).await?;
        self.each("queues", MAX_CONCURRENT, |item, _| self.queue(item)).await?;
        self.each("bindings", MAX_CONCURRENT, |item, _| self.binding(item)).await
    }

    /// Imports the items of one section. An error means that the broker has failed, and not an item.
    async fn each<F: Future<Output = Result<(), Refusal>>>(
        &self,
        section: &'static str,
        at_once: usize,
        import: impl Fn(Item, &'a Value) -> F,
    ) -> Result<(), Refusal> {
        let items = self.file[section].as_array().map_or(&[][..], Vec::as_slice);
        let started = (0..items.len()).map(|index| {
            let work = read(&items[index]).map(|item| import(item, &items[index]));
            async move { (index, async { work?.await }.await) }
        });
        let mut outcomes = stream::iter(started).buffered(at_once);
        while let Some((index, outcome)) = outcomes.next().await {
            match outcome {
                Ok(()) => *lock(&self.counts).entry(section).or_default() += 1,
                Err(refusal) if refusal.code.is_retryable() => return Err(refusal),
                Err(refusal) => self.skip(section, &items[index], &refusal.message),
            }
        }
        Ok(())
    }

    fn skip(&self, section: &str, item: &Value, reason: &str) {
        let text = |field: &str| item[field].as_str().unwrap_or_default();
        let name = match section {
            "bindings" => format!(
                "{} to {} by '{}'",
                text("source"),
                text("destination"),
                text("routing_key")
            ),
            "permissions" | "topic_permissions" => text("user").into(),
            _ => text("name").into(),
        };
        lock(&self.skipped).push(
            json!({ "section": section, "vhost": item["vhost"], "name": name, "reason": reason }),
        );
    }

    async fn ask(&self, namespace: NamespaceName, request: QueueRequest) -> Result<(), Refusal> {
        let user = QueueUser {
            host: self.admin.catalog.snapshot().host(self.admin.cores.started_ms()),
            connection: None,
        };
        Caller {
            admin: self.admin,
            namespace: &namespace,
            user,
            principal: self.principal,
            origin: None,
        }
        .run(request)
        .await
        .map(drop)
    }

    async fn virtual_host(&self, item: Item) -> Result<(), Refusal> {
        let namespace = namespace_of(&item.name)?;
        let tenant = Change::CreateTenant(namespace.tenant().into(), Default::default());
        for creation in [tenant, Change::CreateNamespace(namespace.clone(), Default::default())] {
            match self.admin.change(creation).await {
                Err(refusal) if refusal.code != ErrorCode::AlreadyExists => return Err(refusal),
                _ => {}
            }
        }
        let kind =
            item.default_queue_type.as_deref().or(item.metadata["default_queue_type"].as_str());
        let kind = read(&kind.filter(|kind| *kind != "undefined").unwrap_or("classic").into())?;
        if self.admin.catalog.snapshot().queue_policies(&namespace).default_queue_type == kind {
            return Ok(());
        }
        policies::store(self.admin, self.principal, &namespace, PolicyChange::SetDefaultType(kind))
            .await
    }

    /// Grants are for a whole namespace, so a permission is carried over only if that does not widen it.
    async fn permission(&self, item: Item) -> Result<(), Refusal> {
        let is_same =
            |other: &Value| other["user"] == item.user && other["vhost"] == json!(item.vhost);
        let allows = |pattern: &str| match pattern {
            ".*" | "^.*" | "^.*$" => Some(true),
            "" | "^$" => Some(false),
            _ => None,
        };
        let grant = match [&item.configure, &item.write, &item.read].map(|pattern| allows(pattern))
        {
            _ if self.file["topic_permissions"]
                .as_array()
                .is_some_and(|all| all.iter().any(is_same)) =>
            {
                None
            }
            [Some(configure), Some(produce), Some(consume)]
                if configure || !(produce && consume) =>
            {
                Some(Grant { produce, consume })
            }
            _ => None,
        };
        let Some(grant) = grant else {
            return unsupported(
                "no grant on the namespace matches it; use `geminga namespaces grant` or `geminga topics grant`",
            );
        };
        let namespace = item.namespace()?;
        self.admin
            .change(Change::SetGrant(Scope::Namespace(namespace.clone()), item.user, grant))
            .await?;
        self.admin.recheck(Some(namespace.tenant())).await
    }

    async fn policy(&self, item: Item, value: &Value) -> Result<(), Refusal> {
        let policy: Policy = read(value)?;
        for key in policy.check()? {
            self.skip(
                "policies",
                value,
                &format!("it has been imported, but its key {key} is not supported"),
            );
        }
        policies::store(self.admin, self.principal, &item.namespace()?, PolicyChange::Put(policy))
            .await
    }

    /// Queues get the policies only once all are stored, or a policy with a low priority could drop their messages meanwhile.
    async fn apply_policies(&self) -> Result<(), Refusal> {
        let items = self.file["policies"].as_array().into_iter().flatten();
        let namespaces =
            items.filter_map(|value| Some((read::<Item>(value).ok()?.namespace().ok()?, value)));
        for (namespace, value) in BTreeMap::from_iter(namespaces) {
            match policies::apply(self.admin, self.principal, &namespace).await {
                Err(refusal) if !refusal.code.is_retryable() => {
                    self.skip("policies", value, &refusal.message)
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn exchange(&self, item: Item) -> Result<(), Refusal> {
        let (
            namespace,
            Item { name, auto_delete: is_auto_delete, internal: is_internal, arguments, .. },
        ) = (item.namespace()?, &item);
        // RabbitMQ exports the exchanges of its own log and tracing, which no application has declared.
        if name.starts_with("amq.rabbitmq.") {
            return Ok(());
        }
        if name.is_empty() || name.starts_with(RESERVED_PREFIX) {
            return self
                .admin
                .catalog
                .snapshot()
                .exchange(&namespace, if name.is_empty() { "amq.direct" } else { name })
                .map(drop);
        }
        let declaration = ExchangeDeclaration {
            name: name.clone(),
            type_name: item.kind.clone().unwrap_or_default(),
            is_durable: item.durable.unwrap_or(true),
            is_auto_delete: *is_auto_delete,
            is_internal: *is_internal,
            arguments: arguments.clone(),
        };
        self.ask(namespace, QueueRequest::DeclareExchange(declaration)).await
    }

    async fn queue(&self, item: Item) -> Result<(), Refusal> {
        let (namespace, Item { name, durable, auto_delete, kind, mut arguments, .. }) =
            (item.namespace()?, item);
        let default = self.admin.catalog.snapshot().queue_policies(&namespace).default_queue_type;
        if let Some(kind) = kind.filter(|kind| json!(default) != **kind) {
            arguments.entry("x-queue-type").or_insert(kind.into());
        }
        let declaration = QueueDeclaration {
            name,
            is_durable: durable.unwrap_or(true),
            is_exclusive: false,
            is_auto_delete: auto_delete,
            arguments,
        };
        self.ask(namespace, QueueRequest::DeclareQueue { declaration, is_named_by_broker: true })
            .await
    }

    async fn binding(&self, item: Item) -> Result<(), Refusal> {
        let (namespace, Item { source, destination, destination_type, routing_key, arguments, .. }) =
            (item.namespace()?, item);
        let to = if destination_type == "exchange" {
            BindTarget::Exchange(destination)
        } else {
            BindTarget::Queue(destination)
        };
        self.ask(
            namespace,
            QueueRequest::Bind {
                exchange: source,
                to,
                key: routing_key,
                arguments,
                is_removal: false,
            },
        )
        .await
    }
}
