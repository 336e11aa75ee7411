//! The messages of SASL logins, a provider's key set, a keytab and Kerberos rules. The first byte
//! chooses which of them the rest is.

use std::sync::LazyLock;

use super::{SEPARATOR, pieces};
use crate::auth::kerberos::examples::{Login, NOW_MS, choice, keytab, request};
use crate::auth::kerberos::{Acceptor, Rules};
use crate::auth::oidc::KeySet;
use crate::auth::sasl::{self, Attempt, Exchange, Mechanism, Outcome};
use crate::auth::users::{User, Users, verifiers_of};
use crate::auth::{Authenticator, scram};

static USERS: LazyLock<Users> = LazyLock::new(|| {
    let mut users = Users::default();
    users.by_name.insert_mut("user".into(), User::new(None, verifiers_of("secret").unwrap()));
    users
});

/// Whether the messages complete a login.
fn logs_in<'a>(
    mechanism: Mechanism,
    rules: Rules,
    messages: impl IntoIterator<Item = &'a [u8]>,
) -> bool {
    let kerberos = Some(Acceptor::new(&keytab(), rules, NOW_MS).unwrap());
    let authenticator = Authenticator { kerberos, ..Authenticator::default() };
    let mut exchange = Exchange::Start(mechanism);
    for message in messages {
        match authenticator.check(Attempt::Sasl(exchange, message.into()), None, &USERS, NOW_MS) {
            Ok(Outcome::Challenge(next, _)) => exchange = next,
            outcome => return outcome.is_ok(),
        }
    }
    false
}

fn with_ticket(ticket: &[u8], authenticator: &[u8], rules: Rules) {
    logs_in(Mechanism::Gssapi, rules, [&request(ticket, authenticator)[..], &[], &choice(1)]);
}

pub fn logins(data: &[u8]) {
    let Some((kind, rest)) = data.split_first() else { return };
    let mut parts = pieces(rest);
    match kind % 8 {
        0 => _ = sasl::parse_plain(rest),
        1 => _ = sasl::parse_bearer(rest),
        2 => {
            let mechanism = Mechanism::Scram(scram::Mechanism::Sha256);
            assert!(!logs_in(mechanism, Rules::default(), parts), "the nonce cannot be known");
        }
        3 => _ = logs_in(Mechanism::Gssapi, Rules::default(), parts),
        // These parts are encrypted here, since a changed ciphertext would reach no parser.
        4 => {
            let ticket = parts.next().unwrap_or_default();
            with_ticket(ticket, parts.next().unwrap_or_default(), Rules::default());
        }
        5 => _ = Acceptor::new(rest, Rules::default(), NOW_MS),
        6 => {
            let [ticket, authenticator] = Login::VALID.parts();
            if let Ok(rules) = String::from_utf8_lossy(rest).parse() {
                with_ticket(&ticket, &authenticator, rules);
            }
        }
        _ => _ = KeySet::parse(rest),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let [ticket, authenticator] = Login::VALID.parts();
    let seeds: [&[&[u8]]; 8] = [
        &[b"\0a/n\0user:secret"],
        &[b"n,a=a=2Cb,\x01auth=Bearer a.b.c\x01namespace=a/n\x01\x01"],
        &[b"n,,n=a/n/user,r=abc,x=1", b"c=biws,r=abcdef,p=AAAA"],
        &[&request(&ticket, &authenticator), &[], &choice(1)],
        &[&ticket, &authenticator],
        &[&keytab()],
        &[br"RULE:[2:$1/$2@$0](a/.*)s/x//,RULE:[1:$1@$0](.*@R)s/(.*)@.*/$1/g/U,DEFAULT"],
        &[br#"{"keys":[{"kty":"RSA","kid":"a","n":"AQAB","e":"AQAB"},{"kty":"EC","crv":"P-256","x":"AA","y":"AA"}]}"#],
    ];
    (0..).zip(seeds).map(|(kind, parts)| [vec![kind], parts.join(SEPARATOR)].concat()).collect()
}
