//! Carries out one request about a queue, an exchange or a binding, and decides who may make it.
//!
//! Applications declare their own queues, so that needs no admin. A role that may produce and consume under a name may
//! do anything with it. Either grant is enough to declare what exists, or a plain durable queue or exchange.

use serde_json::{Value, json};

use super::{ask_queue, change, lifetimes, subscription_status};
use crate::admin::{Admin, answer};
use crate::auth::{Author, Principal};
use crate::catalog::queues::{
    Arguments, ExchangeDeclaration, Queue, QueueChange, QueueDeclaration, QueueOptions, QueueType,
    QueueUser, RESERVED_PREFIX, SUBSCRIPTION, described,
};
use crate::catalog::{Right, Use};
use crate::engine::entries::SeekTarget;
use crate::engine::{AdminOp, EventKind, QueueStatus};
use crate::protocol::amqp::{BindTarget, QueueRequest, REPLY_TO};
use crate::routing::names;
use crate::server::Origin;
use crate::types::{ErrorCode, NamespaceName, Refusal, TopicName};

const BOTH: &[Use] = &[Use::Produce, Use::Consume];

pub struct Caller<'a> {
    pub admin: &'a Admin,
    pub namespace: &'a NamespaceName,
    pub user: QueueUser,
    pub principal: &'a Principal,
    /// Present unless the caller's changes are put in the audit log elsewhere.
    pub origin: Option<&'a Origin<'a>>,
}

fn unless_missing<T>(found: Result<T, Refusal>) -> Result<Option<T>, Refusal> {
    match found {
        Err(refusal) if refusal.code == ErrorCode::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn check_not_default(exchange: &str) -> Result<(), Refusal> {
    if exchange.is_empty() {
        Err(Refusal::not_allowed("operation not permitted on the default exchange"))
    } else {
        Ok(())
    }
}

fn check_not_reserved(what: &str, name: &str) -> Result<(), Refusal> {
    if name.starts_with(RESERVED_PREFIX) {
        return Err(Refusal::not_allowed(format!(
            "{what} name '{}' contains reserved prefix 'amq.*'",
            name.escape_debug()
        )));
    }
    Ok(())
}

/// A stream, or a topic that no AMQP client has used as a queue, counts all the messages that it has.
pub async fn status_of(admin: &Admin, queue: &Queue, is_use: bool) -> Result<QueueStatus, Refusal> {
    if let Some(status) = unless_missing(subscription_status(admin, queue.partition, is_use).await)?
    {
        return Ok(status);
    }
    match admin.run_on(queue.partition, AdminOp::DescribeOnly(None)).await? {
        EventKind::Described(stats) => {
            let ready =
                (stats.end_offset - stats.start_offset).saturating_sub(stats.missing_offsets);
            let is_stream = queue.record.kind == QueueType::Stream;
            Ok(QueueStatus {
                ready,
                published: stats.end_offset,
                consumers: if is_stream { stats.readers as u64 } else { 0 },
                ..QueueStatus::default()
            })
        }
        other => unreachable!("a shard answered Describe with {other:?}"),
    }
}

impl Caller<'_> {
    /// Returns the queue's status, for the requests whose replies have it.
    pub async fn run(&self, request: QueueRequest) -> Result<QueueStatus, Refusal> {
        match request {
            QueueRequest::DeclareQueue { declaration, is_named_by_broker } => {
                return self.declare_queue(declaration, is_named_by_broker).await;
            }
            QueueRequest::FindQueue(name) => return self.find_queue(&name).await,
            QueueRequest::PurgeQueue(name) => return self.purge(&name).await,
            QueueRequest::DeleteQueue { name, if_unused, if_empty } => {
                return self.delete_queue(&name, if_unused, if_empty).await;
            }
            QueueRequest::DeclareExchange(declaration) => {
                self.declare_exchange(declaration).await?
            }
            QueueRequest::FindExchange(name) => {
                self.exchange_router(&name, &[Use::See])?;
                self.admin.catalog.snapshot().exchange(self.namespace, &name)?;
            }
            QueueRequest::DeleteExchange { name, if_unused } => {
                self.delete_exchange(&name, if_unused).await?
            }
            QueueRequest::Bind { exchange, to, key, arguments, is_removal } => {
                self.bind(exchange, &to, (key, arguments), is_removal).await?
            }
            QueueRequest::AutoDelete { queues, is_early } => {
                lifetimes::auto_delete(self.admin, queues, is_early).await?
            }
            QueueRequest::DeleteExclusive(names) => {
                let topics =
                    names.iter().map(|name| names::queue_topic(self.namespace, name)).collect();
                change(
                    self.admin,
                    QueueChange::DeleteExclusive(topics, self.user.connection.unwrap_or_default()),
                )
                .await?;
            }
        }
        Ok(QueueStatus::default())
    }

    fn admit(&self, topic: &TopicName, uses: &[Use]) -> Result<(), Refusal> {
        let catalog = self.admin.catalog.snapshot();
        uses.iter().try_for_each(|wanted| catalog.admit(self.principal, topic, *wanted))
    }

    fn check_admin(&self) -> Result<(), Refusal> {
        self.admin
            .catalog
            .snapshot()
            .authorize(self.principal, Right::Administer(self.namespace.tenant()))
    }

    /// Checks that the caller may create something. If the namespace creates no topics on first use, only an admin may.
    fn admit_creation(&self, topic: &TopicName, is_plain: bool) -> Result<(), Refusal> {
        self.admit(topic, if is_plain { &[Use::See] } else { BOTH })?;
        self.admin.catalog.snapshot().creation(topic).map(drop).or_else(|_| self.check_admin())
    }

    /// Checks that the caller may have messages copied to an exchange. The default exchange leads to any queue.
    fn admit_copies_to(&self, exchange: &str, key: Option<&str>) -> Result<(), Refusal> {
        match (exchange, key) {
            ("", Some(queue)) => {
                self.admit(&names::queue_topic(self.namespace, queue), &[Use::Produce])
            }
            ("", None) => self
                .admin
                .catalog
                .snapshot()
                .authorize(self.principal, Right::Namespace(self.namespace, Use::Produce)),
            _ => self.exchange_router(exchange, &[Use::Produce]).map(drop),
        }
    }

    fn exchange_router(&self, name: &str, uses: &[Use]) -> Result<TopicName, Refusal> {
        check_not_default(name)?;
        let router = self.admin.catalog.snapshot().exchange_router(self.namespace, name);
        self.admit(&router, uses).map(|()| router)
    }

    fn queue(&self, name: &str, uses: &[Use]) -> Result<Queue, Refusal> {
        self.admit(&names::queue_topic(self.namespace, name), uses)?;
        self.admin.catalog.snapshot().queue_for(self.namespace, name, self.user)
    }

    /// Puts a change in the audit log, before it is answered.
    async fn record(&self, action: &str, topic: &TopicName, detail: Value) {
        if let Some((audit, origin)) = self.admin.cores.gatekeeper().audit.as_ref().zip(self.origin)
        {
            let mut fields = origin.to_json();
            fields["method"] = action.into();
            fields["path"] = format!("{}/{}", self.namespace, topic.local()).into();
            fields["detail"] = detail;
            _ = answer(|written| audit.change(fields, written)).await;
        }
    }

    async fn declare_queue(
        &self,
        declaration: QueueDeclaration,
        is_named_by_broker: bool,
    ) -> Result<QueueStatus, Refusal> {
        let (name, topic) =
            (declaration.name.clone(), names::queue_topic(self.namespace, &declaration.name));
        self.admit(&topic, &[Use::See])?;
        if !is_named_by_broker {
            check_not_reserved("queue", &name)?;
        }
        if declaration.is_met(self.namespace, self.user, &self.admin.catalog.snapshot())? {
            let queue = self.queue(&name, &[Use::See])?;
            if !queue.is_declared && self.admit(&topic, &[Use::Consume]).is_ok() {
                self.subscribe(&queue).await?;
            }
            return status_of(self.admin, &queue, true).await;
        }
        let QueueDeclaration { is_durable, is_exclusive, is_auto_delete, ref arguments, .. } =
            declaration;
        let has_only_type = arguments.keys().all(|name| name == "x-queue-type");
        self.admit_creation(&topic, declaration.is_lasting() && has_only_type)?;
        let typed = declaration.typed_arguments(self.namespace, &self.admin.catalog.snapshot());
        if let Some((exchange, key)) = QueueOptions::parse(&typed)?.dead_letters {
            self.admit_copies_to(&exchange, key.as_deref())?;
        }
        let detail =
            json!({ "durable": is_durable, "autoDelete": is_auto_delete, "arguments": arguments });
        change(
            self.admin,
            QueueChange::DeclareQueue(
                self.namespace.clone(),
                declaration,
                self.user,
                Author::of(self.principal),
            ),
        )
        .await?;
        if !is_exclusive {
            self.record("queue.declare", &topic, detail).await;
        }
        Ok(QueueStatus::default())
    }

    /// Gives a topic the subscription of a queue, so that it keeps its messages until they are acked.
    async fn subscribe(&self, queue: &Queue) -> Result<(), Refusal> {
        if self.admin.catalog.snapshot().rules(&queue.topic).requires_subscription {
            return Ok(());
        }
        let (name, start) = (SUBSCRIPTION.into(), SeekTarget::Offset(0));
        match self
            .admin
            .run_on(
                queue.partition,
                AdminOp::CreateSubscription { name, start, settings: Box::default() },
            )
            .await
        {
            Err(refusal) if refusal.code != ErrorCode::AlreadyExists => Err(refusal),
            _ => Ok(()),
        }
    }

    async fn find_queue(&self, name: &str) -> Result<QueueStatus, Refusal> {
        // Any connection may ask whether a requester is still there.
        let Some(suffix) = name.strip_prefix(REPLY_TO) else {
            return status_of(self.admin, &self.queue(name, &[Use::See])?, true).await;
        };
        if !suffix.is_empty() {
            self.admit(&names::queue_topic(self.namespace, name), &[Use::See])?;
            self.admin.catalog.snapshot().queue(self.namespace, name, self.user.host)?;
        }
        Ok(QueueStatus { consumers: 1, ..QueueStatus::default() })
    }

    async fn purge(&self, name: &str) -> Result<QueueStatus, Refusal> {
        let queue = self.queue(name, &[Use::Consume])?;
        if queue.record.kind == QueueType::Stream {
            return Err(Refusal::bad_setting("a stream cannot be purged"));
        }
        if !queue.is_declared {
            self.subscribe(&queue).await?;
        }
        let status =
            ask_queue(self.admin, queue.partition, AdminOp::Purge { name: SUBSCRIPTION.into() })
                .await?;
        self.record("queue.purge", &queue.topic, json!({ "messages": status.ready })).await;
        Ok(status)
    }

    async fn delete_queue(
        &self,
        name: &str,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<QueueStatus, Refusal> {
        let Some(queue) = unless_missing(self.queue(name, BOTH))? else {
            return Ok(QueueStatus::default());
        };
        if !queue.is_declared {
            self.check_admin()?;
        }
        let status =
            unless_missing(status_of(self.admin, &queue, false).await)?.unwrap_or_default();
        let problems = [
            (if_unused && status.consumers > 0, "in use"),
            (if_empty && status.ready > 0, "not empty"),
        ];
        if let Some((_, problem)) = problems.into_iter().find(|(applies, _)| *applies) {
            return Err(Refusal::bad_setting(format!(
                "{} {problem}",
                described("queue", self.namespace, name)
            )));
        }
        change(self.admin, QueueChange::Delete(vec![queue.partition.id])).await?;
        if queue.record.owner.is_none() {
            self.record("queue.delete", &queue.topic, json!({ "messages": status.ready })).await;
        }
        Ok(status)
    }

    async fn declare_exchange(&self, declaration: ExchangeDeclaration) -> Result<(), Refusal> {
        let router = self.exchange_router(&declaration.name, &[Use::See])?;
        if declaration.is_met(self.namespace, &self.admin.catalog.snapshot())? {
            return Ok(());
        }
        check_not_reserved("exchange", &declaration.name)?;
        let ExchangeDeclaration { is_auto_delete, is_internal, ref arguments, .. } = declaration;
        self.admit_creation(&router, !is_auto_delete && !is_internal && arguments.is_empty())?;
        declaration
            .alternate()?
            .map_or(Ok(()), |alternate| self.admit_copies_to(&alternate, None))?;
        let detail = json!(declaration);
        change(
            self.admin,
            QueueChange::DeclareExchange(
                self.namespace.clone(),
                declaration,
                Author::of(self.principal),
            ),
        )
        .await?;
        self.record("exchange.declare", &router, detail).await;
        Ok(())
    }

    async fn delete_exchange(&self, name: &str, if_unused: bool) -> Result<(), Refusal> {
        let (router, catalog) = (self.exchange_router(name, BOTH)?, self.admin.catalog.snapshot());
        check_not_reserved("exchange", name)?;
        let Some(partition) =
            catalog.exchange(self.namespace, name).ok().and_then(|found| found.partition)
        else {
            return Ok(());
        };
        if !catalog.is_declared(&router) {
            self.check_admin()?;
        }
        if if_unused && !catalog.router(&router)?.bindings.is_empty() {
            return Err(Refusal::bad_setting(format!(
                "{} in use",
                described("exchange", self.namespace, name)
            )));
        }
        change(self.admin, QueueChange::Delete(vec![partition])).await?;
        self.record("exchange.delete", &router, Value::Null).await;
        Ok(())
    }

    async fn bind(
        &self,
        exchange: String,
        to: &BindTarget,
        (key, arguments): (String, Arguments),
        is_removal: bool,
    ) -> Result<(), Refusal> {
        let (router, catalog) =
            (self.exchange_router(&exchange, &[Use::Consume])?, self.admin.catalog.snapshot());
        let found = match to {
            BindTarget::Queue(name) => self
                .queue(name, &[Use::Produce])
                .map(|queue| (queue.topic, queue.record.owner.is_some())),
            BindTarget::Exchange(name) => self
                .exchange_router(name, &[Use::Produce])
                .and_then(|router| catalog.exchange(self.namespace, name).map(|_| (router, false))),
        };
        let Some((to, is_exclusive)) =
            (if is_removal { unless_missing(found)? } else { Some(found?) })
        else {
            return Ok(());
        };
        let (detail, by) =
            (json!({ "to": to, "key": key }), (!is_removal).then(|| Author::of(self.principal)));
        let bind = QueueChange::Bind {
            namespace: self.namespace.clone(),
            exchange,
            to,
            key,
            arguments,
            by,
        };
        let after = change(self.admin, bind).await?;
        if !is_exclusive
            && after.router(&router).map(|one| one.bindings.size()).ok()
                != catalog.router(&router).map(|one| one.bindings.size()).ok()
        {
            self.record(if is_removal { "unbind" } else { "bind" }, &router, detail).await;
        }
        Ok(())
    }
}
