//! The requests about transactions that have no transactional id. A client names such a transaction by its id, may
//! have many at once, and must be logged in with the role that began it.

use super::state::{Owner, State};
use super::{CoordinatorScope, already_decided, check_timeout, unknown};
use crate::engine::Call;
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::transactions::RoleId;
use crate::types::error::quoted;
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{ErrorCode, Refusal};

/// The most unfinished transactions that one role has on one coordinator.
const MAX_OPEN: usize = if cfg!(test) { 8 } else { 8192 };

pub fn begin(
    own: &mut CoordinatorScope,
    role: String,
    timeout_ms: u64,
) -> Result<TransactionId, Refusal> {
    check_timeout(timeout_ms)?;
    if own.coordinator.state.count_of_role(&role) >= MAX_OPEN {
        let message = format!(
            "role {} has its limit of {MAX_OPEN} open transactions on a coordinator; commit or abort some",
            quoted(&role)
        );
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    own.cx.growth.check(&own.cx.log)?;
    own.cx.growth.add(role.len() + ITEM_BYTES);
    Ok(own.begin(Owner::Role(role), timeout_ms, Vec::new()))
}

/// Another role's transaction is refused as an unknown one is.
fn outcome_of(state: &State, id: TransactionId, role: RoleId) -> Result<Option<Outcome>, Refusal> {
    let found = state.role_and_outcome(id).filter(|(owner, _)| *owner == role);
    found.map(|(_, outcome)| outcome).ok_or_else(|| unknown(id))
}

pub fn check_open(
    state: &State,
    id: TransactionId,
    role: RoleId,
) -> Result<TransactionId, Refusal> {
    outcome_of(state, id, role)?.map_or(Ok(id), |outcome| Err(already_decided(id, outcome)))
}

/// Commits or aborts the transaction. The same decision may be sent again.
pub fn finish(
    own: &mut CoordinatorScope,
    call: Call,
    id: TransactionId,
    role: RoleId,
    outcome: Outcome,
) -> Result<(), Refusal> {
    match outcome_of(&own.coordinator.state, id, role)? {
        None => own.decide(id, outcome, None),
        Some(decided) if decided == outcome => {}
        Some(decided) => return Err(already_decided(id, decided)),
    }
    own.answer_when_ended(call, id);
    Ok(())
}
