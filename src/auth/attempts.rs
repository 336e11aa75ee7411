//! Remembers password attempts, so that a client which repeats one costs only one slow check.

use std::collections::HashSet;
use std::sync::{LazyLock, Mutex};

use aws_lc_rs::hmac;

use super::random;
use crate::types::lock;

/// The capacity of each of the two sets of failed attempts.
const REMEMBERED_FAILURES: usize = 8192;

static KEY: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()));

/// A fast hash of an attempt. Its key never leaves the process, so the time that a comparison takes
/// reveals nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttemptTag([u8; 16]);

impl AttemptTag {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut context = hmac::Context::with_key(&KEY);
        for part in parts {
            context.update(&part.len().to_le_bytes());
            context.update(part);
        }
        Self(*context.sign().as_ref().first_chunk().expect("it has 32 bytes"))
    }
}

/// The newer set comes first.
#[derive(Default)]
pub struct FailedAttempts(Mutex<[HashSet<AttemptTag>; 2]>);

impl FailedAttempts {
    pub fn contains(&self, tag: AttemptTag) -> bool {
        lock(&self.0).iter().any(|tags| tags.contains(&tag))
    }

    pub fn insert(&self, tag: AttemptTag) {
        let [newer, older] = &mut *lock(&self.0);
        if newer.len() >= REMEMBERED_FAILURES {
            *older = std::mem::take(newer);
        }
        newer.insert(tag);
    }
}
