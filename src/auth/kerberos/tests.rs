//! The refusals that a real KDC and real clients cannot easily be made to cause. `tests/logins`
//! has the rest.

use super::examples::{Login, NOW_MS, choice, keytab, request};
use super::*;

fn acceptor() -> Acceptor {
    Acceptor::new(&keytab(), Rules::default(), NOW_MS).unwrap()
}

fn message(login: Login) -> Vec<u8> {
    let [ticket, authenticator] = login.parts();
    request(&ticket, &authenticator)
}

fn challenge(progress: Result<Progress, Refusal>) -> (Box<Negotiation>, Vec<u8>) {
    match progress.unwrap() {
        Progress::Challenge(negotiation, message) => (negotiation, message),
        Progress::Done(_) => panic!("the login has ended early"),
    }
}

/// Logs in up to the broker's offer.
fn offered() -> (Box<Negotiation>, Vec<u8>) {
    challenge(challenge(acceptor().accept(&message(Login::VALID), NOW_MS)).0.advance(&[], NOW_MS))
}

#[test]
fn a_login_ends_only_with_the_clients_own_signed_choice() {
    let Ok(Progress::Done(principal)) = offered().0.advance(&choice(1), NOW_MS) else {
        panic!("refused")
    };
    assert_eq!((&*principal.role, principal.expires_ms), ("alice", Some(NOW_MS + 3_600_000)));
    let mut forged = choice(4);
    forged[16] = 1;
    for bad in [choice(4), forged, offered().1, Vec::new()] {
        assert!(offered().0.advance(&bad, NOW_MS).is_err());
    }
}

#[test]
fn each_fault_of_a_ticket_is_refused_with_its_cause() {
    let valid = Login::VALID;
    for (login, now_ms, cause) in [
        (Login { claimed: "admin", ..valid }, NOW_MS, "another principal"),
        (Login { client: "WELLKNOWN", claimed: "WELLKNOWN", ..valid }, NOW_MS, "anonymous"),
        (Login { transited: "BETWEEN", ..valid }, NOW_MS, "has not checked"),
        (Login { flags: flag(7), ..valid }, NOW_MS, "not valid yet"),
        (Login { starts: "000501", ..valid }, NOW_MS, "not valid yet"),
        (Login { ends: "000010", ..valid }, NOW_MS + 10_000, "expired"),
        (Login { sent: "000501", ..valid }, NOW_MS, "clock"),
        (valid, NOW_MS + MAX_SKEW_MS + 1, "clock"),
        (Login { realm: "OTHER", ..valid }, NOW_MS, "no rule"),
    ] {
        let refusal = acceptor().accept(&message(login), now_ms).err().unwrap();
        assert!(refusal.message.contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn only_a_client_that_could_not_know_of_its_tickets_expiry_is_told_to_try_again() {
    let (ending, now_ms) = (Login { ends: "000010", ..Login::VALID }, NOW_MS + 11_000);
    for (sent, code) in [("000009", ErrorCode::Unavailable), ("000010", ErrorCode::Unauthenticated)]
    {
        let refusal = acceptor().accept(&message(Login { sent, ..ending }), now_ms).err();
        assert_eq!(refusal.unwrap().code, code);
    }
    let late = offered().0.advance(&choice(1), NOW_MS + 3_600_000).err();
    assert_eq!(late.unwrap().code, ErrorCode::Unavailable);
}

#[test]
fn a_replay_is_refused_after_a_reload_and_after_a_restart() {
    let (first, message) = (acceptor(), message(Login::VALID));
    challenge(first.accept(&message, NOW_MS));
    let mut reloaded = acceptor();
    reloaded.succeed(&first);
    let restarted = Acceptor::new(&keytab(), Rules::default(), NOW_MS + 1).unwrap();
    for acceptor in [first, reloaded, restarted] {
        assert!(acceptor.accept(&message, NOW_MS + 2).err().unwrap().message.contains("replay"));
    }
}
