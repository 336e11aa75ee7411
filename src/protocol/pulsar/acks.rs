//! A consumer's permits, acks and redelivery requests. A command for a consumer that no longer
//! exists has raced with its close, and is dropped.

use super::Respond;
use super::ids::part_of;
use super::session::{Client, Pending, PulsarSession};
use super::transactions::membership;
use super::wire::command::Body;
use super::wire::{self, Code};
use super::{Context, code_of, need};
use crate::engine::Op;
use crate::engine::entries::{EntryAcks, EntryRef, MessageSelection};
use crate::types::Refusal;

impl PulsarSession {
    pub(super) fn flow(&mut self, flow: &wire::Flow, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let messages = need(flow.permits, "FLOW", "messagePermits")?;
        if let Some((handle, _)) = self.attached(need(flow.consumer, "FLOW", "consumer_id")?) {
            self.ask(handle, Op::Flow { messages, size_bytes: 0 }, None, cx);
        }
        Ok(())
    }

    pub(super) fn ack(&mut self, ack: wire::Ack, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let consumer = need(ack.consumer, "ACK", "consumer_id")?;
        let is_cumulative = match need(ack.kind, "ACK", "ack_type")? {
            0 => false,
            1 if ack.ids.len() == 1 => true,
            _ => return Err(Refusal::malformed("an ACK is individual, or cumulative with one id")),
        };
        if ack.ids.iter().any(|id| id.ledger.is_none() || id.entry.is_none()) {
            return Err(Refusal::malformed("a message id in an ACK lacks its ledgerId or entryId"));
        }
        let attached = self
            .attached(consumer)
            .ok_or((Code::ConsumerNotFound, "that consumer has been closed".to_owned()));
        let transaction =
            match (membership(ack.transaction_high, ack.transaction_low, cx), ack.request) {
                (Err(refusal), Some(request)) => {
                    put_result(consumer, request, Some(refusal), cx);
                    return Ok(());
                }
                (found, _) => found?,
            };
        let (handle, ledger) = match (attached, ack.request) {
            (Ok(attached), _) => attached,
            (Err((code, message)), request) => {
                let result = |request| wire::AckResult {
                    consumer,
                    request,
                    code: Some(code.into()),
                    message: Some(message),
                };
                request.map(result).into_iter().for_each(|result| cx.send(Body::AckResult(result)));
                return Ok(());
            }
        };
        let has_foreign_id = ack.ids.iter().any(|id| ledger.offset_of(id).is_none());
        let entries = ack.ids.into_iter().filter_map(|id| {
            let offset = ledger.offset_of(&id)?;
            // The Rust client acks one message of a batch by its index alone, with no ack set.
            let index = u32::try_from(id.batch_index.unwrap_or(-1))
                .ok()
                .filter(|_| self.client == Client::Rust && id.unacked.is_empty());
            Some(EntryRef {
                id: offset,
                part: index.map_or_else(|| part_of(id.unacked), MessageSelection::Only),
            })
        });
        let mut acks = EntryAcks::new(entries.collect(), is_cumulative);
        acks.is_discard = ack.discarded.is_some();
        acks.has_missed = has_foreign_id && transaction.is_some();
        acks.transaction = transaction;
        self.ask(
            handle,
            Op::AckEntries(acks),
            ack.request.map(|request| Pending::Ack { consumer, request }),
            cx,
        );
        Ok(())
    }

    pub(super) fn redeliver(
        &mut self,
        asked: &wire::Redeliver,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let Some((handle, ledger)) =
            self.attached(need(asked.consumer, "REDELIVER", "consumer_id")?)
        else {
            return Ok(());
        };
        let ids: Vec<_> = asked.ids.iter().filter_map(|id| ledger.offset_of(id)).collect();
        // An empty list means "redeliver everything", so skip a request whose ids all belong
        // elsewhere.
        if ids.is_empty() == asked.ids.is_empty() {
            self.ask(
                handle,
                Op::Redeliver(ids),
                asked.epoch.map(|epoch| Pending::Redeliver { handle, epoch }),
                cx,
            );
        }
        Ok(())
    }

    /// Raises the consumer's epoch after a redelivery request. Every later delivery was read after
    /// that request.
    pub(super) fn raise_epoch(&mut self, handle: u32, epoch: u64) {
        if let Some(consumer) = self.consumers.get_mut(&handle) {
            consumer.epoch = consumer.epoch.max(Some(epoch));
        }
    }
}

pub(super) fn put_result(
    consumer: u64,
    request: u64,
    refusal: Option<Refusal>,
    cx: &mut Context<'_>,
) {
    let code = refusal.as_ref().map(|refusal| code_of(refusal).into());
    cx.send(Body::AckResult(wire::AckResult {
        consumer,
        request,
        code,
        message: refusal.map(|refusal| refusal.message),
    }));
}
