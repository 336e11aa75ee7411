//! Why a request was refused, in terms that every protocol can translate.

use serde::{Deserialize, Serialize};

use super::MAX_HANDLES;

/// The cause of a failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorCode {
    /// The bytes or the fields of a request make no sense.
    Malformed,
    /// Client and broker share no protocol version.
    UnsupportedVersion,
    /// A message or a frame is over the broker's limit.
    TooLarge,
    /// A tenant, namespace, topic or subscription name breaks the naming rules.
    InvalidName,
    /// The thing named does not exist, or has been deleted.
    NotFound,
    /// The thing to be created exists already.
    AlreadyExists,
    /// The resource is in use by other clients, or still contains other resources.
    InUse,
    /// The request is well formed, but does not apply here.
    NotAllowed,
    /// A limit on a count was reached.
    LimitExceeded,
    /// An acknowledgement names a delivery from before the subscription was moved or recreated.
    Superseded,
    /// Stored data failed its checksum or could not be read.
    Damaged,
    /// The broker cannot serve this now. Nothing happened, and a retry may succeed.
    Unavailable,
    /// Another broker serves this partition.
    Redirect,
    /// The request may or may not have taken effect.
    OutcomeUnknown,
    /// The topic has been terminated, and takes no more messages.
    Terminated,
    /// A producer could not get exclusive access to a topic, or has lost that access.
    Fenced,
    /// The subscription does not exist, and its namespace does not create them on first use.
    NoSubscription,
    /// A consumer's key ranges are invalid, or belong to another consumer.
    KeysTaken,
    /// The topic takes only encrypted messages.
    NeedsEncryption,
    /// A schema, or the lack of a schema, is incompatible with the topic's schema.
    IncompatibleSchema,
    /// A setting has a value that the broker cannot act on.
    BadSetting,
    /// The broker requires credentials, and the client gave none that are valid.
    Unauthenticated,
    /// The client's role lacks permission. This does not reveal whether the named resource exists.
    Forbidden,
    /// A backlog or storage quota is reached. Sends succeed again once usage has dropped.
    QuotaExceeded,
    /// A backlog has reached its quota, and the quota's action makes producers wait.
    Held,
    /// A limit on producers, consumers or connections was reached.
    TooManyClients,
    /// A router has no destination topic for a message, or may not write to a destination. Later
    /// sends may succeed.
    Unroutable,
    /// The transaction has ended, or has never begun.
    TransactionClosed,
    /// A transaction has acked a message that is already acked, for good or in a transaction. Abort it.
    TransactionConflict,
    /// A newer broker gave a cause that this client does not know.
    Other,
}

impl ErrorCode {
    /// Whether sending the same request again can succeed.
    pub(crate) fn is_retryable(self) -> bool {
        matches!(self, Self::Unavailable | Self::Redirect | Self::OutcomeUnknown | Self::Held)
    }
}

/// A request that was turned down. The message names the thing, the cause and the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Refusal {
    pub code: ErrorCode,
    pub message: String,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Malformed, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NotFound, message)
    }

    pub fn not_allowed(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NotAllowed, message)
    }

    pub fn bad_setting(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::BadSetting, message)
    }

    pub fn incompatible(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::IncompatibleSchema, message)
    }

    pub fn too_many_handles() -> Self {
        let message =
            format!("a connection may have {MAX_HANDLES} producers and consumers; open another");
        Self::new(ErrorCode::LimitExceeded, message)
    }

    pub fn cannot_delay(topic: &str) -> Self {
        Self::not_allowed(format!(
            "{topic} stores no messages, so it cannot delay one; use a persistent topic"
        ))
    }

    pub fn needs_schema(topic: &str) -> Self {
        Self::incompatible(format!(
            "{topic} has a schema, and its policy refuses producers without one"
        ))
    }

    /// Builds a redirect. The message ends with the address, which `redirect_address` relies on.
    pub fn redirect(address: &str) -> Self {
        Self::new(
            ErrorCode::Redirect,
            format!("the partition is served by the broker at {address}"),
        )
    }

    pub fn redirect_address(&self) -> Option<&str> {
        self.message.rsplit(' ').next().filter(|_| self.code == ErrorCode::Redirect)
    }

    pub fn shutting_down() -> Self {
        Self::new(ErrorCode::Unavailable, "the broker is shutting down; reconnect")
    }
}

/// Quotes a user's text for an error or a log line. The text is escaped, so that it stays on one
/// line and cannot control a terminal, and is truncated to keep the cost low. Secrets are hidden.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 100;
    // Redact more than is shown, since a secret may be recognisable only by text after the cut.
    let text = super::secrets::redact(&text[..text.floor_char_boundary(4096)]);
    match text.char_indices().nth(MAX_CHARS) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}
