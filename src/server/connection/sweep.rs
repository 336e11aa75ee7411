//! Timeout rules for connections. Each rule limits what one client can withhold from the others.

use super::{Connection, CoreServices, Next, Phase};
use crate::protocol::session::{ALLOWANCE_BYTES, Notice};
use crate::runtime::Stream;
use crate::server::limits::budget::{Budget, Need};
use crate::types::{ErrorCode, Now, Refusal};

pub const SWEEP_EVERY_MS: u64 = 250;
const GREETING_MS: u64 = 10_000;
/// A client that answers pings gets one after this much silence.
const PING_MS: u64 = 30_000;
/// How long a client has to answer a ping, when another client wants something that it holds.
const PROBE_MS: u64 = 5_000;
/// How long a client has to send new credentials after its old ones expire.
const REFRESH_MS: u64 = 3_000;
const CLOSING_MS: u64 = 2_000;
/// How long a partial frame may stall. `CONTESTED_FRAME_MS` applies while the frame holds memory
/// that others are waiting for.
const STALLED_FRAME_MS: u64 = 20_000;
const CONTESTED_FRAME_MS: u64 = 2_000;
/// How long a socket may take no deliveries or answers while others wait for their memory.
const STALLED_READER_MS: u64 = 1_000;
/// A waiting connection is checked for a hang-up after this long. Most Kafka fetches wait for less,
/// so their sockets are never checked.
const LONG_WAIT_MS: u64 = 750;

/// What the periodic sweep does with a connection.
pub enum Verdict {
    Keep,
    Ping,
    /// The liveness probe has ended, and the connection stays open.
    Alive,
    Challenge,
    Throttled,
    Reject(Refusal),
    Drop,
}

/// Shifts a connection's timestamps so that a pause of the broker does not count towards any
/// timeout.
pub fn excuse(connection: &mut Connection, pause_ms: u64, now: Now) {
    connection.protocol_session.handle_broker_pause(pause_ms);
    let Connection { heard_at_ms, frame_at_ms, pinged_at_ms, login, blocked_since_ms, .. } =
        connection;
    let times = [heard_at_ms, frame_at_ms, pinged_at_ms].into_iter();
    for at_ms in times.chain(&mut login.challenged_at_ms).chain(blocked_since_ms) {
        *at_ms = (*at_ms + pause_ms).min(now.steady_ms);
    }
}

/// Whether to check the socket for a hang-up: the connection is not being read, and has waited long
/// or holds much memory.
pub fn is_worth_watching(connection: &Connection<impl Stream>, budget: &Budget, now: Now) -> bool {
    let has_waited = now.steady_ms > connection.heard_at_ms + LONG_WAIT_MS;
    match budget.waits_for(connection.slot) {
        _ if connection.is_closing() => false,
        Some(Need::LargeRequest) => true,
        Some(Need::MoreRequests) => has_waited,
        _ if connection.queued.for_answer => has_waited || connection.requests.is_some(),
        _ => connection.login.is_checking && has_waited,
    }
}

/// Whether the client keeps memory from others by not reading.
fn is_stalled_reader(connection: &Connection<impl Stream>, budget: &Budget, now_ms: u64) -> bool {
    let (outbox, warned_at_ms) = (&connection.outbox, connection.hoarding_at_ms);
    let is_warned = warned_at_ms.is_some_and(|at_ms| now_ms < at_ms + 2 * SWEEP_EVERY_MS);
    connection.blocked_since_ms.is_some_and(|since_ms| now_ms > since_ms + STALLED_READER_MS)
        && ((is_warned && outbox.holds_deliveries())
            || (outbox.held_bytes() > ALLOWANCE_BYTES && connection.is_crowding(budget)))
}

/// Whether the client keeps memory from others by not sending the rest of a frame, or of a
/// request that comes as several frames.
fn is_stalled_writer(connection: &Connection<impl Stream>, budget: &Budget, now_ms: u64) -> bool {
    let frame_reader = &connection.frame_reader;
    now_ms > connection.frame_at_ms + CONTESTED_FRAME_MS
        && ((frame_reader.is_inside_large_frame()
            && budget.is_contested(connection.slot, frame_reader.pool()))
            || (connection.protocol_session.status().is_inside_request
                && !connection.mute.is_on()
                && connection.is_crowding(budget)))
}

pub fn judge(connection: &Connection<impl Stream>, budget: &Budget, now: Now) -> Verdict {
    let now_ms = now.steady_ms;
    let expiry = connection.login.principal.check_expiry(now.unix_ms);
    let challenged_ms = connection.login.challenged_at_ms.map(|at_ms| now_ms.saturating_sub(at_ms));
    let silent_ms = now_ms.saturating_sub(connection.heard_at_ms);
    let pinged_ms = now_ms.saturating_sub(connection.pinged_at_ms);
    let is_probe_over = !connection.probers.is_empty() && pinged_ms > PROBE_MS;
    let unfinished_bytes = connection.frame_reader.unfinished().len();
    let is_muted =
        connection.mute.is_on() && !connection.protocol_session.status().is_inside_request;
    let is_waiting = connection.queued.for_answer || is_muted;
    let frame_is_late = is_stalled_writer(connection, budget, now_ms)
        || (unfinished_bytes > 0 && silent_ms > STALLED_FRAME_MS && !is_waiting);
    let idle_timeout_ms = connection.protocol_session.idle_timeout_ms();
    let timed_out =
        |message: String| Verdict::Reject(Refusal::new(ErrorCode::Unavailable, message));
    match connection.phase {
        Phase::Closing { .. } if silent_ms > CLOSING_MS => Verdict::Drop,
        Phase::Closing { .. } => Verdict::Keep,
        _ if expiry.is_err()
            && connection.protocol_session.status().answers_challenges
            && challenged_ms.is_none() =>
        {
            Verdict::Challenge
        }
        _ if let Err(expired) = expiry
            && challenged_ms.is_none_or(|waited_ms| waited_ms > REFRESH_MS) =>
        {
            Verdict::Reject(expired)
        }
        // The client is not reading, so it cannot be told why.
        _ if is_stalled_reader(connection, budget, now_ms) => Verdict::Drop,
        _ if is_probe_over
            && (connection.is_held_back(budget)
                || connection.heard_at_ms > connection.pinged_at_ms) =>
        {
            Verdict::Alive
        }
        _ if is_probe_over => Verdict::Drop,
        _ if connection.is_throttled => Verdict::Throttled,
        // Pings continue while the connection is not read, or the client would consider the broker
        // dead.
        _ if connection.protocol_session.status().answers_pings
            && silent_ms.min(pinged_ms) > PING_MS =>
        {
            Verdict::Ping
        }
        // The connection is silent only because the broker is not reading it.
        _ if connection.is_held_back(budget) => Verdict::Keep,
        Phase::Greeting if silent_ms > GREETING_MS => {
            timed_out(format!("no whole greeting came within {} s", GREETING_MS / 1000))
        }
        Phase::Open if frame_is_late => timed_out(format!(
            "a frame is still not whole after {unfinished_bytes} bytes; send the rest sooner"
        )),
        Phase::Open if !is_waiting && silent_ms > idle_timeout_ms => timed_out(format!(
            "nothing came for {} s; send pings or heartbeats to stay connected",
            idle_timeout_ms / 1000
        )),
        Phase::Greeting | Phase::Open => Verdict::Keep,
    }
}

/// Acts on a verdict. The core judges all of its connections before it acts on any.
pub fn apply(
    verdict: Verdict,
    connection: &mut Connection<impl Stream>,
    services: &mut CoreServices,
    now: Now,
) -> Next {
    match verdict {
        Verdict::Keep => {}
        Verdict::Ping => connection.notify(Notice::Ping, now),
        Verdict::Challenge => connection.notify(Notice::Challenge, now),
        Verdict::Throttled => connection.notify_throttled(now),
        Verdict::Alive => connection.report_alive(services, now),
        Verdict::Reject(refusal) => connection.reject(services, &refusal, now),
        Verdict::Drop => return Next::Drop,
    }
    Next::Wait
}
