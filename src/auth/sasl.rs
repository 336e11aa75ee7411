//! SASL: the logins that take several messages, and the messages that carry a password or a token
//! in one.

use std::sync::Arc;

use super::users::split_namespace;
use super::{Credentials, Principal, kerberos, scram, unauthenticated};
use crate::types::{NamespaceName, Refusal};

/// The password that leaves the login to the connection's certificate, or to the anonymous role.
const NO_PASSWORD: &str = "-";
/// The user name whose password is a token.
pub const TOKEN_USER: &str = "token";
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// A mechanism in which the broker sends challenges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Scram(scram::Mechanism),
    Gssapi,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::Scram(mechanism) => mechanism.name(),
            Self::Gssapi => "GSSAPI",
        }
    }
}

/// How far a login has come.
pub enum Exchange {
    Start(Mechanism),
    /// The client has given this user name, which may include a namespace.
    Scram(Box<(String, scram::AwaitingProof)>),
    Gssapi(Box<kerberos::Negotiation>),
}

/// What a client presents for checking.
pub enum Attempt {
    Credentials(Credentials),
    /// The next message of an exchange.
    Sasl(Exchange, Vec<u8>),
}

/// The result of an attempt that was not refused. Each has a message for the client, which may be
/// empty.
pub enum Outcome {
    Accepted(Arc<Principal>, Vec<u8>),
    Challenge(Exchange, Vec<u8>),
}

impl Attempt {
    /// The user whose password the attempt claims to know.
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::Credentials(Credentials::Password { user, .. }) => Some(user),
            Self::Sasl(Exchange::Scram(state), _) => Some(split_namespace(&state.0).1),
            _ => None,
        }
    }

    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Credentials(Credentials::Password { user, password }) => {
                user.len() + password.len()
            }
            Self::Credentials(Credentials::Token(token)) => token.len(),
            Self::Credentials(Credentials::None | Credentials::Certificate) => 0,
            Self::Sasl(_, message) => message.len(),
        }
    }
}

/// Decodes a name in which commas and equals signs are escaped.
pub(super) fn unescape(name: &str) -> Option<String> {
    let mut parts = name.split('=');
    let first = parts.next()?.to_owned();
    parts.try_fold(first, |name, part| match part.split_at_checked(2)? {
        ("2C", rest) => Some(name + "," + rest),
        ("3D", rest) => Some(name + "=" + rest),
        _ => None,
    })
}

fn check_acts_as(acts_as: &str, own: &str) -> Result<(), Refusal> {
    if acts_as.is_empty() || acts_as == own {
        return Ok(());
    }
    Err(unauthenticated("a client cannot act as another user; leave the authorization id empty"))
}

/// The start of a SCRAM or OAUTHBEARER message (RFC 5801). Channel binding is not supported.
pub struct Gs2Header<'a> {
    pub text: &'a str,
    acts_as: String,
}

impl<'a> Gs2Header<'a> {
    /// Returns the header, and the rest of the message.
    pub fn parse(message: &'a str) -> Option<(Self, &'a str)> {
        let (acts_as, rest) =
            message.strip_prefix("n,").or(message.strip_prefix("y,"))?.split_once(',')?;
        let acts_as = if acts_as.is_empty() { acts_as } else { acts_as.strip_prefix("a=")? };
        let text = &message[..message.len() - rest.len()];
        Some((Self { text, acts_as: unescape(acts_as)? }, rest))
    }

    pub fn check_acts_as(&self, own: &str) -> Result<(), Refusal> {
        check_acts_as(&self.acts_as, own)
    }
}

/// What a message says besides its credentials.
#[derive(Default)]
pub struct Request {
    pub namespace: Option<NamespaceName>,
    /// The role that the client expects its credentials to have. Empty for any role.
    acts_as: String,
}

impl Request {
    pub fn check_role(&self, principal: &Principal) -> Result<(), Refusal> {
        // A broker without authentication has no roles.
        if principal.role.is_empty() {
            Ok(())
        } else {
            check_acts_as(&self.acts_as, &principal.role)
        }
    }
}

fn text(message: &[u8]) -> &str {
    str::from_utf8(message).ok().filter(|text| text.len() <= MAX_MESSAGE_BYTES).unwrap_or_default()
}

/// Parses Kafka's PLAIN message: the user to act as, the user name and the password, separated by
/// zero bytes. No error repeats the user name, in case it is the secret.
pub fn parse_plain(message: &[u8]) -> Result<(Credentials, Request), Refusal> {
    let [acts_as, name, password] = text(message).splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return Err(unauthenticated("the credentials are not in the form of SASL PLAIN"));
    };
    check_acts_as(acts_as, name)?;
    let (namespace, credentials) = match (name.parse(), password.strip_prefix("token:")) {
        (Ok(namespace), _) if password == NO_PASSWORD => (Some(namespace), Credentials::None),
        (Ok(namespace), None) if password.contains(':') => {
            (Some(namespace), Credentials::basic(password))
        }
        (Ok(namespace), token) => {
            (Some(namespace), Credentials::Token(token.unwrap_or(password).into()))
        }
        (Err(_), _) => match split_namespace(name) {
            (namespace, TOKEN_USER) => (namespace, Credentials::Token(password.into())),
            (None, user) if user.contains('/') => {
                return Err(unauthenticated(
                    "the user name must be USER, TENANT/NAMESPACE/USER, or a namespace with a token as the password",
                ));
            }
            (namespace, user) => {
                (namespace, Credentials::Password { user: user.into(), password: password.into() })
            }
        },
    };
    Ok((credentials, Request { namespace, ..Request::default() }))
}

/// Parses an OAUTHBEARER message (RFC 7628). Extensions other than `namespace` are ignored, as the
/// RFC requires.
pub fn parse_bearer(message: &[u8]) -> Result<(Credentials, Request), Refusal> {
    let malformed = || unauthenticated("the credentials are not in the form of SASL OAUTHBEARER");
    let (header, rest) = Gs2Header::parse(text(message)).ok_or_else(malformed)?;
    let fields = rest.strip_prefix('\x01').and_then(|rest| rest.strip_suffix("\x01\x01"));
    let field = |name| fields?.split('\x01').find_map(|field| field.strip_prefix(name));
    let (_, token) = field("auth=")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .ok_or_else(malformed)?;
    let namespace = field("namespace=").map(str::parse).transpose().map_err(|_| {
        unauthenticated("the extension `namespace` must have the form tenant/namespace")
    })?;
    Ok((Credentials::Token(token.into()), Request { namespace, acts_as: header.acts_as }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_user_name_is_a_user_or_a_namespace_or_both() {
        let (token, password) = (Credentials::Token("t".into()), Credentials::basic("u:p:q"));
        for (message, credentials, namespace) in [
            ("\0u\0p:q", &password, None),
            ("u\0u\0p:q", &password, None),
            ("\0a/n/u\0p:q", &password, Some("a/n")),
            ("\0a/n\0u:p:q", &password, Some("a/n")),
            ("\0a/n\0t", &token, Some("a/n")),
            ("\0a/n\0token:t", &token, Some("a/n")),
            ("\0token\0t", &token, None),
            ("\0a/n\0-", &Credentials::None, Some("a/n")),
        ] {
            let (found, request) = parse_plain(message.as_bytes()).unwrap();
            let named = request.namespace.map(|name| name.to_string());
            assert_eq!((&found, named.as_deref()), (credentials, namespace), "{message:?}");
        }
        for bad in ["other\0u\0p", "\0a b/n\0t", "u\0p"] {
            assert!(parse_plain(bad.as_bytes()).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_bearer_message_may_name_a_namespace_and_only_its_own_role() {
        let message = b"n,a=app,\x01auth=Bearer t\x01other=1\x01namespace=a/n\x01\x01";
        let (credentials, request) = parse_bearer(message).unwrap();
        assert_eq!(credentials, Credentials::Token("t".into()));
        assert_eq!(request.namespace, "a/n".parse().ok());
        let role = |role: &str| Principal { role: role.into(), ..Principal::default() };
        assert!(request.check_role(&role("app")).is_ok());
        assert!(request.check_role(&role("other")).is_err());
        for bad in ["n,,\x01auth=Basic t\x01\x01", "n,,\x01auth=Bearer t\x01namespace=n\x01\x01"] {
            assert!(parse_bearer(bad.as_bytes()).is_err(), "{bad:?}");
        }
    }
}
