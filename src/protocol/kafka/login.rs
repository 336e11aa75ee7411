//! A Kafka connection's SASL login, which also chooses its namespace.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};

use super::{Action, Code, Context, Frame, Head, Step, text};
use crate::auth::{Credentials, unauthenticated};
use crate::types::error::quoted;
use crate::types::{NamespaceName, Refusal};

const MECHANISM: &str = "PLAIN";
const MAX_LOGIN_BYTES: usize = 64 << 10;
/// The password that leaves the login to the connection's certificate, or to the anonymous role.
const NO_PASSWORD: &str = "-";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sasl {
    #[default]
    Idle,
    Framed,
    /// After version 0 of the handshake, the credentials come with no header.
    Bare,
}

pub struct Login {
    namespace: NamespaceName,
    is_logged_in: bool,
    sasl: Sasl,
    /// The request and the namespace of a login that is being checked.
    pending: Option<(Option<Head>, NamespaceName)>,
    /// Whether the connection's role and namespace can no longer change.
    is_settled: bool,
}

impl Default for Login {
    fn default() -> Self {
        Self {
            namespace: NamespaceName::public_default(),
            is_logged_in: false,
            sasl: Sasl::Idle,
            pending: None,
            is_settled: false,
        }
    }
}

impl Login {
    pub fn namespace(&self) -> &NamespaceName {
        &self.namespace
    }

    pub fn is_logged_in(&self) -> bool {
        self.is_logged_in
    }

    /// Whether a handshake has been made, and the login has yet to follow.
    pub fn is_under_way(&self) -> bool {
        self.sasl != Sasl::Idle
    }

    /// Call when the connection has used its role and its namespace.
    pub fn settle(&mut self) {
        self.is_settled = true;
    }

    /// Handles a frame that has no header, if the login expects one.
    pub fn take_bare_frame(
        &mut self,
        bytes: &Bytes,
        cx: &mut Context<'_>,
    ) -> Result<Option<Step>, Refusal> {
        (self.sasl == Sasl::Bare).then(|| self.begin_login(None, &bytes[4..], cx)).transpose()
    }

    /// Handles a request that is part of a login. Returns `None` for any other request that the client may make now.
    pub fn take_request(
        &mut self,
        frame: &Frame,
        cx: &mut Context<'_>,
    ) -> Result<Option<Step>, Refusal> {
        match frame.head.api {
            ApiKey::SaslAuthenticate if self.sasl == Sasl::Framed => {
                let message = frame.request::<SaslAuthenticateRequest>()?.auth_bytes;
                self.begin_login(Some(frame.head), &message, cx).map(Some)
            }
            ApiKey::SaslAuthenticate => {
                Err(Refusal::malformed("SaslAuthenticate must follow SaslHandshake"))
            }
            _ if self.sasl == Sasl::Framed => {
                Err(Refusal::malformed("SaslHandshake must be followed by SaslAuthenticate"))
            }
            ApiKey::SaslHandshake => self.handshake(frame, cx).map(|()| Some(Step::Done)),
            api if api == ApiKey::ApiVersions || self.is_logged_in => Ok(None),
            _ => Err(unauthenticated(
                "this broker needs credentials; use SASL PLAIN, with the namespace as user name and a token as password",
            )),
        }
    }

    /// Completes a [`Step::LogIn`].
    pub fn finish(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let Some((head, namespace)) = self.pending.take() else {
            // The broker needs no credentials, but the client may still send some.
            return outcome.map(|()| self.is_logged_in = true);
        };
        let mut response = SaslAuthenticateResponse::default();
        match &outcome {
            Ok(()) => {
                self.namespace = namespace;
                self.is_logged_in = true;
                self.is_settled = true;
                self.sasl = Sasl::Idle;
                // The client then reauthenticates on this connection before its credentials expire.
                let left_ms = cx
                    .principal
                    .expires_ms
                    .map(|at_ms| at_ms.saturating_sub(cx.now.unix_ms).clamp(1, i32::MAX as u64));
                response.session_lifetime_ms = left_ms.unwrap_or(0) as i64;
            }
            // Clients give up after a failed login, but retry if the connection is only closed.
            Err(refusal) if refusal.code.is_retryable() => return outcome,
            Err(refusal) => {
                response.error_code = Code::SaslAuthenticationFailed.code();
                response.error_message = Some(text(&refusal.message));
            }
        }
        match head {
            Some(head) => head.put(cx.out.headers(), &response)?,
            None if outcome.is_ok() => cx.out.headers().put_u32(0),
            None => {}
        }
        outcome
    }

    fn handshake(&mut self, frame: &Frame, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let asked = frame.request::<SaslHandshakeRequest>()?.mechanism;
        let mut response = SaslHandshakeResponse::default();
        response.mechanisms.push(text(MECHANISM));
        if &*asked == MECHANISM {
            self.sasl = if frame.head.version == 0 { Sasl::Bare } else { Sasl::Framed };
        } else {
            response.error_code = Code::UnsupportedSaslMechanism.code();
            cx.act(Action::Reject(unauthenticated(format!(
                "there is no SASL mechanism {}; use {MECHANISM}",
                quoted(&asked)
            ))));
        }
        frame.head.put(cx.out.headers(), &response)
    }

    fn begin_login(
        &mut self,
        head: Option<Head>,
        message: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let parsed = parse_plain(message).and_then(|(namespace, credentials)| {
            if self.is_settled && namespace != self.namespace {
                return Err(unauthenticated(
                    "new credentials must be for the same namespace; open another connection",
                ));
            }
            Ok((namespace, credentials))
        });
        self.pending = Some((
            head,
            parsed.as_ref().map_or(&self.namespace, |(namespace, _)| namespace).clone(),
        ));
        match parsed {
            Ok((_, credentials)) => {
                Ok(Step::LogIn { credentials, may_change_role: !self.is_settled })
            }
            Err(refusal) => self.finish(Err(refusal), cx).map(|()| Step::Done),
        }
    }
}

/// Parses a SASL PLAIN message: the role to act as, the user name and the password, separated by
/// zero bytes.
fn parse_plain(message: &[u8]) -> Result<(NamespaceName, Credentials), Refusal> {
    let whole = str::from_utf8(message)
        .ok()
        .filter(|whole| whole.len() <= MAX_LOGIN_BYTES)
        .unwrap_or_default();
    let [acts_as, user, password] = whole.splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return Err(unauthenticated("the credentials are not in the form of SASL PLAIN"));
    };
    // The error does not repeat the user name, in case it is the secret.
    let namespace = user.parse().ok().filter(|_| acts_as.is_empty() || acts_as == user);
    let namespace = namespace.ok_or_else(|| {
        unauthenticated(
            "the user name must be a namespace, such as public/default, and the password a token",
        )
    })?;
    let credentials = match password.strip_prefix("token:") {
        _ if password == NO_PASSWORD => Credentials::None,
        None if password.contains(':') => Credentials::basic(password),
        token => Credentials::Token(token.unwrap_or(password).into()),
    };
    Ok((namespace, credentials))
}
