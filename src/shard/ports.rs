//! A core's listeners, and the bound on connections. TLS listeners are the control thread's.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;

use super::Shared;
use super::peer::Protocol;
use crate::model::{ErrorCode, Refusal};
use crate::runtime::{Listener, Socket, Token, clock};

const RETRY_MS: u64 = 100;
const WARN_EVERY_MS: u64 = 60_000;

/// One of the connections that the broker has descriptors for, from when it is accepted.
pub struct Place(Arc<Shared>);

impl Place {
    pub(super) fn take(shared: &Arc<Shared>) -> (Self, Result<(), Refusal>) {
        let open = shared.connections.fetch_add(1, Ordering::Relaxed);
        if open < shared.config.max_connections {
            return (Self(shared.clone()), Ok(()));
        }
        let (message, now_ms) = (
            format!("the broker has its limit of {open} connections; raise `ulimit -n`"),
            clock::steady_ms(),
        );
        let next_warning = |at_ms| (at_ms <= now_ms).then_some(now_ms + WARN_EVERY_MS);
        if shared.warn_at_ms.try_update(Ordering::Relaxed, Ordering::Relaxed, next_warning).is_ok()
        {
            tracing::warn!("refusing connections: {message}");
        }
        (Self(shared.clone()), Err(Refusal::new(ErrorCode::Unavailable, message)))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct Port {
    pub protocol: Protocol,
    listener: Listener,
    token: Token<usize>,
    /// When to accept next, if it is not waiting for a client.
    pub accept_at_ms: Option<u64>,
}

impl Port {
    pub fn new(
        protocol: Protocol,
        listener: std::net::TcpListener,
        token: Token<usize>,
    ) -> std::io::Result<Self> {
        Ok(Self { protocol, listener: Listener::adopt(listener)?, token, accept_at_ms: Some(0) })
    }

    pub fn handle_woken(&mut self) {
        self.token.rearm();
        self.accept_at_ms = Some(0);
    }

    pub fn accept(&mut self, now_ms: u64) -> Option<Socket> {
        self.accept_at_ms.take_if(|at_ms| *at_ms <= now_ms)?;
        let Poll::Ready(accepted) = self.listener.poll_accept(&mut self.token.context()) else {
            return None;
        };
        self.accept_at_ms = Some(if accepted.is_ok() { 0 } else { now_ms + RETRY_MS });
        accepted.inspect_err(|error| tracing::debug!("cannot accept a connection: {error}")).ok()
    }
}
