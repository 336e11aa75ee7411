//! The commands that a client sends to a transaction coordinator. Any broker takes them, and passes them on.

use super::session::{Pending, PulsarSession};
use super::wire::command::Body;
use super::wire::{self, Code};
use super::{Action, Context, Respond, code_of, need};
use crate::engine::transactions::{Membership, TransactionOp};
use crate::protocol::session::{Call, CallReply, transaction_in};
use crate::types::transaction::{COORDINATORS, Outcome, TransactionId};
use crate::types::{ErrorCode, Refusal};

/// A command that waits for its coordinator.
pub(super) struct Asked {
    respond: fn(wire::TransactionResult) -> Body,
    request: u64,
    /// Clients find the request by the high half, so even a refusal has it.
    high: u64,
    low: u64,
}

fn id_of(high: u64, low: u64) -> Result<TransactionId, Refusal> {
    TransactionId::new(high, low).ok_or_else(|| {
        Refusal::new(ErrorCode::TransactionClosed, format!("there is no transaction {high}:{low}"))
    })
}

/// The transaction of a SEND or an ACK. Either half may be zero, so only their presence tells.
#[inline]
pub(super) fn membership(
    high: Option<u64>,
    low: Option<u64>,
    cx: &Context<'_>,
) -> Result<Option<Membership>, Refusal> {
    if high.is_none() && low.is_none() {
        return Ok(None);
    }
    Ok(Some(Membership::Role(id_of(high.unwrap_or(0), low.unwrap_or(0))?, cx.role_id())))
}

fn check_coordinator(index: u64) -> Result<u32, Refusal> {
    let found = u32::try_from(index).ok().filter(|index| *index < COORDINATORS);
    found.ok_or_else(|| {
        Refusal::not_allowed(format!(
            "there are {COORDINATORS} transaction coordinators, and none is number {index}"
        ))
    })
}

pub(super) fn connect(
    connect: &wire::ConnectCoordinator,
    cx: &mut Context<'_>,
) -> Result<(), Refusal> {
    let request = need(connect.request, "TC_CLIENT_CONNECT_REQUEST", "request_id")?;
    let refusal = check_coordinator(connect.coordinator()).err();
    let code = refusal.as_ref().map(|refusal| code_of(refusal).into());
    let message = refusal.map(|refusal| refusal.message);
    cx.send(Body::CoordinatorConnected(wire::CoordinatorConnected { request, code, message }));
    Ok(())
}

impl PulsarSession {
    pub(super) fn begin_transaction(
        &mut self,
        new: &wire::NewTransaction,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(new.request, "NEW_TXN", "request_id")?;
        let asked =
            Asked { respond: Body::TransactionBegun, request, high: new.coordinator(), low: 0 };
        let op = TransactionOp::Begin {
            role: cx.principal.role.to_string(),
            timeout_ms: new.timeout_ms(),
        };
        self.ask_coordinator(asked, Ok(op), cx);
        Ok(())
    }

    /// A partition joins a transaction by itself, at its first send or ack. Adding it beforehand only checks that
    /// the transaction is open.
    pub(super) fn add_to_transaction(
        &mut self,
        add: &wire::OnTransaction,
        respond: fn(wire::TransactionResult) -> Body,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request =
            need(add.request, "ADD_PARTITION_TO_TXN or ADD_SUBSCRIPTION_TO_TXN", "request_id")?;
        let (high, low) = (add.transaction_high(), add.transaction_low());
        let op = id_of(high, low).map(|id| TransactionOp::CheckOpen { id, role: cx.role_id() });
        self.ask_coordinator(Asked { respond, request, high, low }, op, cx);
        Ok(())
    }

    pub(super) fn end_transaction(
        &mut self,
        end: &wire::EndTransaction,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(end.request, "END_TXN", "request_id")?;
        let outcome = match need(end.action, "END_TXN", "txn_action")? {
            0 => Outcome::Commit,
            1 => Outcome::Abort,
            _ => return Err(Refusal::malformed("an END_TXN commits or aborts")),
        };
        let (high, low) = (end.transaction_high(), end.transaction_low());
        let op =
            id_of(high, low).map(|id| TransactionOp::Finish { id, role: cx.role_id(), outcome });
        self.ask_coordinator(Asked { respond: Body::TransactionEnded, request, high, low }, op, cx);
        Ok(())
    }

    fn ask_coordinator(
        &mut self,
        asked: Asked,
        op: Result<TransactionOp, Refusal>,
        cx: &mut Context<'_>,
    ) {
        match check_coordinator(asked.high).and_then(|index| Ok(Call::to_coordinator(index, op?))) {
            Ok(call) => {
                cx.act(Action::Call { ticket: self.ticket(Pending::Transaction(asked)), call })
            }
            Err(refusal) => put_result(asked, Err(refusal), cx),
        }
    }
}

pub(super) fn put_result(asked: Asked, reply: CallReply, cx: &mut Context<'_>) {
    let Asked { respond, request, high, low } = asked;
    let id = reply.as_deref().ok().and_then(transaction_in);
    let code = reply.as_ref().err().map(|refusal| match refusal.code {
        ErrorCode::NotFound => Code::TransactionNotFound,
        // This is the only code after which Java's client tries again.
        code if code.is_retryable() => Code::CoordinatorNotFound,
        _ => code_of(refusal),
    });
    cx.send(respond(wire::TransactionResult {
        request,
        transaction_low: id.map_or(low, TransactionId::serial),
        transaction_high: high,
        code: code.map(Into::into),
        message: reply.err().map(|refusal| refusal.message),
    }));
}
