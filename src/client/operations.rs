//! Counts a transaction's sends and acks until the broker has answered them, since it may commit only after all
//! have succeeded.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::{Error, lock};
use crate::types::transaction::TransactionId;

#[derive(Default)]
struct State {
    unanswered: usize,
    failure: Option<Error>,
}

/// The sends and acks of one transaction.
pub struct Operations {
    pub id: TransactionId,
    state: Mutex<State>,
    changed: Notify,
}

impl Operations {
    pub fn new(id: TransactionId) -> Arc<Self> {
        Arc::new(Self { id, state: Mutex::default(), changed: Notify::new() })
    }

    pub fn start(self: &Arc<Self>) -> Operation {
        lock(&self.state).unanswered += 1;
        Operation { all: self.clone(), outcome: None }
    }

    /// Keeps the transaction from committing.
    pub fn fail(&self, error: Error) {
        lock(&self.state).failure.get_or_insert(error);
        self.changed.notify_waiters();
    }

    /// Waits until every operation has succeeded, or one has failed.
    pub async fn finish(&self) -> Result<(), Error> {
        loop {
            let changed = self.changed.notified();
            match &*lock(&self.state) {
                State { failure: Some(error), .. } => return Err(error.clone()),
                State { unanswered: 0, .. } => return Ok(()),
                _ => {}
            }
            changed.await;
        }
    }
}

/// One batch of messages or of acks. It has failed if it is dropped without an outcome.
pub struct Operation {
    all: Arc<Operations>,
    outcome: Option<Result<(), Error>>,
}

impl Operation {
    pub fn transaction(&self) -> TransactionId {
        self.all.id
    }

    pub fn settle(mut self, outcome: Result<(), Error>) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let abandoned = || {
            Error::unavailable(
                "a consumer was closed, or its subscription was moved, before an ack was confirmed",
            )
        };
        if let Err(error) = self.outcome.take().unwrap_or_else(|| Err(abandoned())) {
            self.all.fail(error);
        }
        lock(&self.all.state).unanswered -= 1;
        self.all.changed.notify_waiters();
    }
}
