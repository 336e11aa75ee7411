//! The way of one login attempt: through a queue for its kind of check, through any wait for the
//! throttle or for a provider's keys, and through the delay that follows a failure.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::check_queue::{CheckQueue, CheckSource};
use super::delay_queue::DelayQueue;
use super::throttle::{FAILURE_DELAY_MS, Throttle};
use crate::auth::sasl::{Attempt, Outcome};
use crate::auth::users::Users;
use crate::auth::{Authenticator, Cost, Credentials, wrong_password};
use crate::runtime::clock;
use crate::types::{ErrorCode, Refusal, lock};

/// How long a token with an unknown key waits for its provider's keys, and how often it looks.
const KEY_WAIT_MS: u64 = 5000;
const KEY_POLL_MS: u64 = 100;

pub type Verdict = Result<Outcome, Refusal>;
type Reply = Box<dyn FnOnce(Verdict) + Send>;

pub struct Checks {
    authenticator: RwLock<Arc<Authenticator>>,
    signatures: CheckQueue,
    passwords: CheckQueue,
    delays: DelayQueue,
    throttle: Mutex<Throttle>,
}

impl Checks {
    pub fn start(authenticator: Authenticator) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            authenticator: RwLock::new(authenticator.into()),
            signatures: CheckQueue::start("signatures")?,
            passwords: CheckQueue::start("passwords")?,
            delays: DelayQueue::start("login-delays")?,
            throttle: Mutex::default(),
        }))
    }

    pub fn authenticator(&self) -> Arc<Authenticator> {
        self.authenticator.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn replace(&self, mut new: Authenticator) {
        let mut current = self.authenticator.write().unwrap_or_else(PoisonError::into_inner);
        new.succeed(&current);
        *current = new.into();
    }

    /// Returns the verdict if it is a quick success, and otherwise passes it to `later`.
    pub fn check(
        self: &Arc<Self>,
        attempt: Attempt,
        users: &Users,
        from: Option<SocketAddr>,
        later: impl FnOnce(Verdict) + Send + 'static,
    ) -> Option<Verdict> {
        let (authenticator, now) = (self.authenticator(), clock::now());
        let source = CheckSource::of(from, attempt.user().unwrap_or_default());
        let cost = match authenticator.cost(&attempt, users) {
            // An answer at once would tell a source that is guessing which guess was right.
            Cost::Quick
                if attempt.user().is_some()
                    && lock(&self.throttle).has_failed(&source, now.steady_ms) =>
            {
                Cost::Password
            }
            cost => cost,
        };
        if matches!(cost, Cost::Quick | Cost::RepeatedFailure) {
            let checked = match cost {
                Cost::Quick => authenticator.check(attempt, None, users, now.unix_ms),
                _ => Err(wrong_password()),
            };
            let Err(refusal) = checked else { return Some(checked) };
            self.refuse_after(FAILURE_DELAY_MS, refusal, Box::new(later));
            return None;
        }
        let (checks, users, reply) = (self.clone(), users.clone(), Box::new(later));
        let began_ms = now.steady_ms;
        QueuedAttempt { checks, attempt, users, source, cost, began_ms, has_turn: false, reply }
            .queue();
        None
    }

    fn refuse_after(&self, delay_ms: u64, refusal: Refusal, reply: Reply) {
        self.delays.push(delay_ms, refusal.message.len(), Box::new(|_| reply(Err(refusal))));
    }
}

struct QueuedAttempt {
    checks: Arc<Checks>,
    attempt: Attempt,
    users: Users,
    source: CheckSource,
    cost: Cost,
    began_ms: u64,
    /// Whether the throttle has given the attempt a time.
    has_turn: bool,
    reply: Reply,
}

impl QueuedAttempt {
    fn queue(self) {
        let checks = self.checks.clone();
        let queue =
            if self.cost == Cost::Password { &checks.passwords } else { &checks.signatures };
        let (source, size_bytes) = (self.source.clone(), self.attempt.size_bytes());
        queue.push(source, size_bytes, Box::new(|may| if may { self.run() } else { self.shed() }));
    }

    fn queue_after(self, delay_ms: u64) {
        let (checks, size_bytes) = (self.checks.clone(), self.attempt.size_bytes());
        let task = |may| if may { self.queue() } else { self.shed() };
        checks.delays.push(delay_ms, size_bytes, Box::new(task));
    }

    fn shed(self) {
        let busy = "too many logins are being checked; try again";
        (self.reply)(Err(Refusal::new(ErrorCode::Unavailable, busy)))
    }

    fn run(mut self) {
        let (authenticator, now) = (self.checks.authenticator(), clock::now());
        // Tokens and tickets cannot be guessed, so only passwords are paced.
        let is_guess = self.attempt.user().is_some();
        if is_guess && !std::mem::replace(&mut self.has_turn, true) {
            let wait_ms = lock(&self.checks.throttle).reserve(&self.source, now.steady_ms);
            match wait_ms {
                Some(0) => {}
                Some(wait_ms) => return self.queue_after(wait_ms),
                None => return self.shed(),
            }
        }
        if let Attempt::Credentials(Credentials::Token(token)) = &self.attempt
            && let Some(provider) = authenticator.providers.awaited_by(token, self.began_ms)
        {
            return match now.steady_ms < self.began_ms + KEY_WAIT_MS {
                true => self.queue_after(KEY_POLL_MS),
                false => (self.reply)(Err(provider.unreachable())),
            };
        }
        let Self { checks, attempt, users, source, reply, .. } = self;
        let refusal = match authenticator.check(attempt, None, &users, now.unix_ms) {
            Ok(outcome) => return reply(Ok(outcome)),
            Err(refusal) => refusal,
        };
        let delay_ms = match is_guess {
            true => lock(&checks.throttle).count_failure(&source, now.steady_ms),
            false => FAILURE_DELAY_MS,
        };
        // The delay includes the check, and so hides how long that took.
        let left_ms = (now.steady_ms + delay_ms).saturating_sub(clock::steady_ms());
        checks.refuse_after(left_ms, refusal, reply);
    }
}
