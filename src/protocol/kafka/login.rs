//! A Kafka connection's SASL login, which also chooses its namespace.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};

use super::{Action, Code, Context, Frame, Head, Step, text};
use crate::auth::sasl::{self, MAX_MESSAGE_BYTES};
use crate::auth::{Principal, unauthenticated};
use crate::catalog::Snapshot;
use crate::protocol::session::{SaslReply, Settings};
use crate::types::error::quoted;
use crate::types::{ErrorCode, NamespaceName, Refusal};

/// The challenge by which OAUTHBEARER refuses a token.
const INVALID_TOKEN: &[u8] = br#"{"status":"invalid_token"}"#;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mechanism {
    Plain,
    Bearer,
    WithChallenges(sasl::Mechanism),
}

impl Mechanism {
    fn offered(settings: &Settings) -> impl Iterator<Item = Self> {
        let others = settings.sasl_mechanisms.iter().copied().map(Self::WithChallenges);
        [Self::Plain, Self::Bearer].into_iter().chain(others)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Bearer => "OAUTHBEARER",
            Self::WithChallenges(mechanism) => mechanism.name(),
        }
    }
}

/// A login between its handshake and its last response.
struct Sasl {
    mechanism: Mechanism,
    /// After version 0 of the handshake, messages have no header.
    is_bare: bool,
    /// The request that is being answered, unless messages are bare.
    head: Option<Head>,
    request: sasl::Request,
    /// OAUTHBEARER gives the reason for a refusal only after the client has confirmed the refusal.
    refusal: Option<Refusal>,
}

impl Sasl {
    fn respond(
        &self,
        response: SaslAuthenticateResponse,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let out = cx.out.headers();
        match self.head {
            Some(head) => return head.put(out, &response),
            None if response.error_code == 0 => {
                out.put_u32(response.auth_bytes.len() as u32);
                out.put_slice(&response.auth_bytes);
            }
            None => {}
        }
        Ok(())
    }

    fn challenge(&self, message: Bytes, cx: &mut Context<'_>) -> Result<(), Refusal> {
        self.respond(SaslAuthenticateResponse::default().with_auth_bytes(message), cx)
    }

    fn put_failure(&self, refusal: &Refusal, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let response = SaslAuthenticateResponse::default()
            .with_error_code(Code::SaslAuthenticationFailed.code())
            .with_error_message(Some(text(&refusal.message)));
        self.respond(response, cx)
    }

    fn refuse(&mut self, refusal: Refusal, cx: &mut Context<'_>) -> Result<(), Refusal> {
        // Clients give up after a failed login, but retry if the connection is only closed.
        if refusal.code.is_retryable() {
            return Err(refusal);
        }
        if self.mechanism != Mechanism::Bearer {
            return self.put_failure(&refusal, cx).and(Err(refusal));
        }
        cx.act(Action::Audit(refusal.clone()));
        self.refusal = Some(refusal);
        self.challenge(Bytes::from_static(INVALID_TOKEN), cx)
    }
}

pub struct Login {
    namespace: NamespaceName,
    /// Whether the login named the namespace. Otherwise it is the one in the user's record.
    has_named_namespace: bool,
    is_logged_in: bool,
    sasl: Option<Box<Sasl>>,
    /// Whether the connection's role and namespace can no longer change.
    is_settled: bool,
}

impl Default for Login {
    fn default() -> Self {
        Self {
            namespace: NamespaceName::public_default(),
            has_named_namespace: false,
            is_logged_in: false,
            sasl: None,
            is_settled: false,
        }
    }
}

fn recorded_namespace(principal: &Principal, catalog: &Snapshot) -> NamespaceName {
    catalog
        .users
        .namespace_of(&principal.role)
        .cloned()
        .unwrap_or_else(NamespaceName::public_default)
}

impl Login {
    pub fn namespace(&self) -> &NamespaceName {
        &self.namespace
    }

    pub fn is_logged_in(&self) -> bool {
        self.is_logged_in
    }

    /// Whether a handshake has been made, and the login has yet to end.
    pub fn is_under_way(&self) -> bool {
        self.sasl.is_some()
    }

    /// Call when the connection has used its role and its namespace.
    pub fn settle(&mut self) {
        self.is_settled = true;
    }

    /// Refuses a connection whose user has been given another namespace. Its client would otherwise
    /// use the old namespace on some connections, and the new one on others.
    pub fn recheck(&self, principal: &Principal, catalog: &Snapshot) -> Result<(), Refusal> {
        if self.is_logged_in
            && !self.has_named_namespace
            && self.namespace != recorded_namespace(principal, catalog)
        {
            let message = "the user has been given another namespace; connect again";
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        Ok(())
    }

    /// Handles a frame that has no header, if the login expects one.
    pub fn take_bare_frame(
        &mut self,
        bytes: &Bytes,
        cx: &mut Context<'_>,
    ) -> Result<Option<Step>, Refusal> {
        let is_bare = self.sasl.as_ref().is_some_and(|sasl| sasl.is_bare);
        is_bare.then(|| self.take_message(None, &bytes[4..], cx)).transpose()
    }

    /// Handles a request that is part of a login. Returns `None` for any other request that the client may make now.
    pub fn take_request(
        &mut self,
        frame: &Frame,
        cx: &mut Context<'_>,
    ) -> Result<Option<Step>, Refusal> {
        match frame.head.api {
            ApiKey::SaslAuthenticate => {
                let message = frame.request::<SaslAuthenticateRequest>()?.auth_bytes;
                self.take_message(Some(frame.head), &message, cx).map(Some)
            }
            _ if self.is_under_way() => {
                Err(Refusal::malformed("SaslHandshake must be followed by SaslAuthenticate"))
            }
            ApiKey::SaslHandshake => self.handshake(frame, cx).map(|()| Some(Step::Done)),
            api if api == ApiKey::ApiVersions || self.is_logged_in => Ok(None),
            _ => Err(unauthenticated(
                "this broker needs credentials; use SASL, with a user's password, a token or a Kerberos ticket",
            )),
        }
    }

    /// Completes a [`Step::LogIn`].
    pub fn finish(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        self.advance(outcome.map(|()| SaslReply::Accepted(Vec::new())), cx)
    }

    /// Completes a [`Step::Sasl`].
    pub fn advance(
        &mut self,
        outcome: Result<SaslReply, Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let Some(sasl) = &mut self.sasl else {
            // The broker needs no credentials, but the client may still send some.
            self.namespace = recorded_namespace(cx.principal, cx.catalog);
            return outcome.map(|_| self.is_logged_in = true);
        };
        let message = match outcome {
            Ok(SaslReply::Accepted(message)) => message,
            Ok(SaslReply::Challenge(message)) => return sasl.challenge(message.into(), cx),
            Err(refusal) => return sasl.refuse(refusal, cx),
        };
        if let Err(refusal) = sasl.request.check_role(cx.principal) {
            return sasl.refuse(refusal, cx);
        }
        let named = sasl.request.namespace.take().or_else(|| cx.principal.namespace.clone());
        let has_named_namespace = named.is_some();
        let namespace = named.unwrap_or_else(|| recorded_namespace(cx.principal, cx.catalog));
        if self.is_settled && namespace != self.namespace {
            let problem = "new credentials must be for the same namespace; open another connection";
            return sasl.refuse(unauthenticated(problem), cx);
        }
        // The client then reauthenticates on this connection before its credentials expire.
        let left_ms = cx
            .principal
            .expires_ms
            .map(|at_ms| at_ms.saturating_sub(cx.now.unix_ms).clamp(1, i32::MAX as u64));
        let response = SaslAuthenticateResponse::default()
            .with_auth_bytes(message.into())
            .with_session_lifetime_ms(left_ms.unwrap_or(0) as i64);
        // Bare GSSAPI ends with the client's message.
        if !sasl.is_bare || sasl.mechanism != Mechanism::WithChallenges(sasl::Mechanism::Gssapi) {
            sasl.respond(response, cx)?;
        }
        *self = Self {
            namespace,
            has_named_namespace,
            is_logged_in: true,
            sasl: None,
            is_settled: true,
        };
        Ok(())
    }

    fn handshake(&mut self, frame: &Frame, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let asked = frame.request::<SaslHandshakeRequest>()?.mechanism;
        let names = Vec::from_iter(Mechanism::offered(cx.settings).map(Mechanism::name));
        let mut response = SaslHandshakeResponse::default();
        response.mechanisms.extend(names.iter().map(|name| text(name)));
        if let Some(mechanism) = Mechanism::offered(cx.settings).find(|one| one.name() == &*asked) {
            let (is_bare, request) = (frame.head.version == 0, sasl::Request::default());
            self.sasl =
                Some(Sasl { mechanism, is_bare, head: None, request, refusal: None }.into());
        } else {
            response.error_code = Code::UnsupportedSaslMechanism.code();
            cx.act(Action::Reject(unauthenticated(format!(
                "there is no SASL mechanism {}; use one of {}",
                quoted(&asked),
                names.join(", ")
            ))));
        }
        frame.head.put(cx.out.headers(), &response)
    }

    fn take_message(
        &mut self,
        head: Option<Head>,
        message: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let Some(sasl) = &mut self.sasl else {
            return Err(Refusal::malformed("SaslAuthenticate must follow SaslHandshake"));
        };
        sasl.head = head;
        if let Some(refusal) = &sasl.refusal {
            cx.act(Action::Close);
            return sasl.put_failure(refusal, cx).map(|()| Step::Done);
        }
        let may_change_role = !self.is_settled;
        let parsed = match sasl.mechanism {
            _ if message.len() > MAX_MESSAGE_BYTES => {
                Err(unauthenticated(format!("a SASL message may have {MAX_MESSAGE_BYTES} bytes")))
            }
            Mechanism::Plain => sasl::parse_plain(message),
            Mechanism::Bearer => sasl::parse_bearer(message),
            Mechanism::WithChallenges(mechanism) => {
                return Ok(Step::Sasl { mechanism, message: message.into(), may_change_role });
            }
        };
        match parsed {
            Ok((credentials, request)) => {
                sasl.request = request;
                Ok(Step::LogIn { credentials, may_change_role })
            }
            Err(refusal) => sasl.refuse(refusal, cx).map(|()| Step::Done),
        }
    }
}
