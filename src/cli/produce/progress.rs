//! Tracks the messages in flight, so that an error can say where in the input to resume.

use std::collections::VecDeque;
use std::fmt::Display;

use crate::cli::Failure;
use crate::client::PendingSend;

pub struct Progress {
    /// What the input consists of: `line`, `file` or `message`.
    noun: &'static str,
    /// Each send, with its number in the input.
    pending: VecDeque<(u64, PendingSend)>,
    /// How many messages from the start of the input are durable.
    pub stored: u64,
    pub size_bytes: u64,
}

impl Progress {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, pending: VecDeque::new(), stored: 0, size_bytes: 0 }
    }

    pub fn add(
        &mut self,
        number: u64,
        send: PendingSend,
        size_bytes: usize,
    ) -> Result<(), Failure> {
        self.pending.push_back((number, send));
        self.size_bytes += size_bytes as u64;
        self.count_stored()
    }

    /// Counts receipts as they arrive, and returns only if a send fails.
    pub async fn watch(&mut self) -> Failure {
        match self.settle().await {
            Ok(()) => std::future::pending().await,
            Err(failure) => failure,
        }
    }

    pub async fn settle(&mut self) -> Result<(), Failure> {
        while let Some((_, oldest)) = self.pending.front() {
            if oldest.outcome().is_none() {
                _ = oldest.receipt().await;
            }
            self.count_stored()?;
        }
        Ok(())
    }

    /// Waits for the earlier messages, and returns the error for a message that cannot be sent.
    pub async fn stop_at(&mut self, number: u64, failure: Failure) -> Failure {
        self.settle().await.err().unwrap_or_else(|| Failure {
            message: self.explain(number, &failure.message),
            ..failure
        })
    }

    fn count_stored(&mut self) -> Result<(), Failure> {
        while let Some((number, oldest)) = self.pending.front()
            && let Some(outcome) = oldest.outcome()
        {
            outcome.map_err(|error| Failure {
                message: self.explain(*number, &error),
                ..error.into()
            })?;
            self.pending.pop_front();
            self.stored += 1;
        }
        Ok(())
    }

    fn explain(&self, number: u64, why: &impl Display) -> String {
        let noun = self.noun;
        let before = format!("; every {noun} before it is stored");
        format!("{noun} {number}: {why}{}", if self.stored > 0 { &before } else { "" })
    }
}
