//! Starts the operation for each method of a channel that has a reply.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::AmqpSession;
use super::closing::auto_delete;
use crate::catalog::Use;
use crate::catalog::queues::{Queue, QueueDeclaration, QueueType};
use crate::format::amqp::table::Table;
use crate::protocol::amqp::REPLY_TO;
use crate::protocol::amqp::calls::{BindTarget, QueueRequest};
use crate::protocol::amqp::channel::Mode;
use crate::protocol::amqp::consumers::Consumer;
use crate::protocol::amqp::exception::{
    CHANNEL_ERROR, Exception, NOT_ALLOWED, NOT_FOUND, NOT_IMPLEMENTED, PRECONDITION_FAILED,
};
use crate::protocol::amqp::handshake::Terms;
use crate::protocol::amqp::methods::{Consume, Method, Verdict};
use crate::protocol::amqp::operation::{Next, Operation};
use crate::protocol::session::Context;
use crate::routing::names;

fn random_name(prefix: &str) -> String {
    format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(fastrand::u128(..).to_le_bytes()))
}

impl AmqpSession {
    pub(super) fn start(
        &mut self,
        operation: &mut Operation,
        method: Method<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let number = operation.channel;
        match method {
            Method::Open if number > self.terms.max_channel => {
                return Err(NOT_ALLOWED.because(format!(
                    "a channel's number may be at most {}",
                    self.terms.max_channel
                )));
            }
            Method::Open if self.channels.contains_key(&number) => {
                return Err(CHANNEL_ERROR.because("second 'channel.open' seen"));
            }
            Method::Open => _ = self.channel(number),
            Method::Close => {
                let (handles, queues) = self.close_channel(operation.id, number, cx);
                (operation.handles, operation.next) =
                    (handles, Next::CleanUp(auto_delete(queues), String::new()));
            }
            Method::Call(request) => self.call(operation, *request, cx)?,
            Method::Qos { count, is_global } => {
                self.consumers.set_prefetch(number, count, is_global)
            }
            Method::Consume(asked) => self.consume(operation, asked, cx)?,
            Method::Cancel(tag) => {
                self.channel(number).reply_to.take_if(|(own, _)| *own == tag);
                let (handle, queue) = self.consumers.cancel(operation.id, number, &tag, cx);
                operation.handles.extend(handle);
                operation.next = Next::CleanUp(auto_delete(queue.into_iter().collect()), tag);
            }
            Method::Get { queue, is_no_ack } => {
                let queue = self.readable_queue(number, queue, cx)?;
                if queue.record.kind == QueueType::Stream {
                    return Err(NOT_IMPLEMENTED.because("basic.get is not supported by streams"));
                }
                operation.handles.push(self.consumers.get(
                    operation.id,
                    number,
                    &queue,
                    is_no_ack,
                    cx,
                ));
                operation.next = Next::Get { queue: queue.into(), is_no_ack };
            }
            Method::Recover => self.consumers.settle_tags(number, 0, true, Verdict::Requeue)?,
            Method::SelectConfirms | Method::SelectTransactions => {
                let mode = &mut self.channel(number).mode;
                match (&*mode, method) {
                    (Mode::Plain, Method::SelectConfirms) => {
                        *mode = Mode::Confirms(Default::default())
                    }
                    (Mode::Plain, _) => *mode = Mode::Transactions(Default::default()),
                    (Mode::Confirms(_), Method::SelectConfirms)
                    | (Mode::Transactions(_), Method::SelectTransactions) => {}
                    _ => {
                        return Err(PRECONDITION_FAILED
                            .because("cannot switch between confirm and tx mode"));
                    }
                }
            }
            Method::Commit | Method::Rollback => {
                let Mode::Transactions(open) = &mut self.channel(number).mode else {
                    return Err(PRECONDITION_FAILED.because("channel is not transactional"));
                };
                let open = std::mem::take(open);
                self.held_bytes -= open.size_bytes;
                match method {
                    Method::Commit => operation.commit(open, &mut self.publisher.queues, cx),
                    _ => open
                        .settled
                        .into_iter()
                        .for_each(|(run, _)| self.consumers.put_back(number, run)),
                }
            }
            Method::Flow
            | Method::CloseOk
            | Method::Ignored
            | Method::Publish(_)
            | Method::Settle { .. } => {}
        }
        Ok(())
    }

    /// Replaces an empty name by that of the channel's last declared queue.
    fn complete_name(&mut self, channel: u16, name: &mut String) -> Result<(), Exception> {
        if name.is_empty() {
            *name = self
                .channel(channel)
                .last_queue
                .clone()
                .ok_or_else(|| NOT_FOUND.because("no previously declared queue"))?;
        }
        Ok(())
    }

    fn readable_queue(
        &mut self,
        channel: u16,
        mut name: String,
        cx: &mut Context<'_>,
    ) -> Result<Queue, Exception> {
        self.complete_name(channel, &mut name)?;
        let Terms { namespace, user, .. } = &self.terms;
        cx.audited(cx.catalog.admit(
            cx.principal,
            &names::queue_topic(namespace, &name),
            Use::Consume,
        ))?;
        Ok(cx.catalog.queue_for(namespace, &name, *user)?)
    }

    fn call(
        &mut self,
        operation: &mut Operation,
        mut request: QueueRequest,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let number = operation.channel;
        let declared = match &mut request {
            QueueRequest::DeclareQueue { declaration, is_named_by_broker } => {
                if declaration.name.is_empty() {
                    (declaration.name, *is_named_by_broker) = (random_name("amq.gen-"), true);
                }
                if declaration.is_exclusive {
                    self.remember_exclusive(&declaration.name, cx);
                }
                Some(declaration.name.clone())
            }
            QueueRequest::FindQueue(name) => {
                self.complete_name(number, name).map(|()| Some(name.clone()))?
            }
            QueueRequest::PurgeQueue(name) | QueueRequest::DeleteQueue { name, .. } => {
                self.complete_name(number, name).map(|()| None)?
            }
            QueueRequest::Bind { to: BindTarget::Queue(name), key, .. } if name.is_empty() => self
                .complete_name(number, name)
                .and_then(|()| self.complete_name(number, key))
                .map(|()| None)?,
            _ => None,
        };
        if let Some(name) = declared {
            self.channel(number).last_queue = Some(name.clone());
            operation.next = Next::Reply(name);
        }
        operation.call(request, &self.terms, cx);
        Ok(())
    }

    fn remember_exclusive(&mut self, name: &str, cx: &Context<'_>) {
        let Terms { namespace, user, .. } = &self.terms;
        // Each time that the set has doubled, it loses the queues that have been deleted.
        if self.exclusive.len().is_power_of_two() && !self.exclusive.contains(name) {
            self.exclusive.retain(|name| cx.catalog.queue_for(namespace, name, *user).is_ok());
        }
        self.exclusive.insert(name.into());
    }

    fn consume(
        &mut self,
        operation: &mut Operation,
        mut asked: Consume<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let (number, now_ms) = (operation.channel, cx.now.unix_ms);
        if asked.tag.is_empty() {
            asked.tag = random_name("amq.ctag-");
        }
        if self.consumers.has_tag(number, &asked.tag) {
            return Err(NOT_ALLOWED
                .because(format!("attempt to reuse consumer tag '{}'", asked.tag.escape_debug())));
        }
        if asked.queue != REPLY_TO {
            let queue = self.readable_queue(number, asked.queue.clone(), cx)?;
            let consumer = Consumer::listening(
                number,
                &queue,
                &asked,
                self.consumers.prefetch(number),
                now_ms,
            )?;
            operation.handles.push(self.consumers.open(consumer, cx));
            operation.next = Next::Reply(asked.tag);
            return Ok(());
        }
        let name = random_name(&format!("{REPLY_TO}."));
        match &mut self.channel(number).reply_to {
            _ if !asked.is_no_ack => {
                return Err(PRECONDITION_FAILED.because("reply consumer cannot acknowledge"));
            }
            Some(_) => return Err(PRECONDITION_FAILED.because("reply consumer already set")),
            reply_to => *reply_to = Some((asked.tag.clone(), name.clone())),
        }
        self.remember_exclusive(&name, cx);
        let declaration = QueueDeclaration {
            name: name.clone(),
            is_exclusive: true,
            is_auto_delete: true,
            ..Default::default()
        };
        operation.call(
            QueueRequest::DeclareQueue { declaration, is_named_by_broker: true },
            &self.terms,
            cx,
        );
        let asked = Consume {
            queue: asked.queue,
            tag: asked.tag,
            is_no_ack: true,
            is_exclusive: false,
            arguments: Table(&[]),
        };
        operation.next = Next::Consume(
            name,
            Box::new(move |queue| Consumer::listening(number, queue, &asked, (0, 0), now_ms)),
        );
        Ok(())
    }
}
