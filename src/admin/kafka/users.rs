//! Kafka's calls for SCRAM credentials, on the broker's users. Both need a super-user.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use serde_json::json;

use super::{Call, Failure, code_and_message, each};
use crate::auth::scram::{ITERATIONS, MAX_SALT_BYTES, Mechanism, Verifier};
use crate::auth::users::check_name;
use crate::catalog::{Change, Right, UserChange};
use crate::protocol::kafka::{Code, text};
use crate::types::{ErrorCode, NamespaceName};

/// The time for the answer to reach a caller whose own connection is about to be closed.
const LAST_ANSWER: Duration = Duration::from_millis(250);

fn number_of(mechanism: Mechanism) -> i8 {
    match mechanism {
        Mechanism::Sha256 => 1,
        Mechanism::Sha512 => 2,
    }
}

fn check_caller(call: &Call<'_>) -> Result<(), Failure> {
    // Users belong to no namespace, so it does not matter whether this cluster serves the caller's.
    let allowed = call.admin.catalog.snapshot().authorize(&call.caller.principal, Right::Operate);
    allowed.map_err(|refusal| {
        call.admin.cores.gatekeeper().note_refusal(&refusal, || call.caller.origin());
        Failure(Code::ClusterAuthorizationFailed, refusal.message)
    })
}

/// Keys the items by user. As in Kafka, a user that comes twice fails.
fn once_each<'a, T>(
    items: impl Iterator<Item = (&'a str, Result<T, Failure>)>,
) -> BTreeMap<&'a str, Result<T, Failure>> {
    let mut all = BTreeMap::new();
    for (name, item) in items {
        let twice =
            || Failure(Code::DuplicateResource, "a request may name a user only once".into());
        all.entry(name).and_modify(|first| *first = Err(twice())).or_insert(item);
    }
    all
}

pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let allowed = check_caller(call);
    let (code, message) = code_and_message(&allowed);
    let response = DescribeUserScramCredentialsResponse::default();
    let response = response.with_error_code(code).with_error_message(message);
    if allowed.is_err() {
        return response;
    }
    let (catalog, asked) = (call.admin.catalog.snapshot(), request.users.unwrap_or_default());
    let users = &catalog.users.by_name;
    let all = users.iter().filter(|(_, user)| asked.is_empty() && !user.verifiers.is_empty());
    let names = asked.iter().map(|one| &*one.name).chain(all.map(|(name, _)| name.as_str()));
    let found = once_each(names.map(|name| {
        let user = users.get(name).filter(|user| !user.verifiers.is_empty());
        let missing = || Failure(Code::ResourceNotFound, "the user has no SCRAM credential".into());
        (name, user.ok_or_else(missing))
    }));
    let results = found.into_iter().map(|(name, user)| {
        let (code, message) = code_and_message(&user);
        let infos = user.iter().flat_map(|user| &user.verifiers).map(|(mechanism, verifier)| {
            CredentialInfo::default()
                .with_mechanism(number_of(*mechanism))
                .with_iterations(verifier.iterations.get() as i32)
        });
        DescribeUserScramCredentialsResult::default()
            .with_user(text(name))
            .with_error_code(code)
            .with_error_message(message)
            .with_credential_infos(infos.collect())
    });
    response.with_results(results.collect())
}

fn mechanism_for(name: &str, number: i8) -> Result<Mechanism, Failure> {
    check_name(name).map_err(|refusal| Failure(Code::UnacceptableCredential, refusal.message))?;
    Mechanism::ALL.into_iter().find(|one| number_of(*one) == number).ok_or_else(|| {
        Failure(
            Code::UnsupportedSaslMechanism,
            "the mechanism must be SCRAM-SHA-256 or SCRAM-SHA-512".into(),
        )
    })
}

fn upsertion(
    asked: &ScramCredentialUpsertion,
    namespace: &NamespaceName,
) -> Result<UserChange, Failure> {
    let mechanism = mechanism_for(&asked.name, asked.mechanism)?;
    let iterations =
        u32::try_from(asked.iterations).ok().filter(|count| ITERATIONS.contains(count));
    let has_sizes = (1..=MAX_SALT_BYTES).contains(&asked.salt.len())
        && asked.salted_password.len() == mechanism.key_bytes();
    let iterations = iterations.and_then(NonZeroU32::new).filter(|_| has_sizes).ok_or_else(|| {
        let (least, most) = ITERATIONS.into_inner();
        Failure(
            Code::UnacceptableCredential,
            format!("a credential needs {least} to {most} iterations, a salt of 1 to {MAX_SALT_BYTES} bytes, and a salted password as long as its hash"),
        )
    })?;
    let verifier =
        Verifier::of_salted_password(mechanism, &asked.salted_password, &asked.salt, iterations);
    let namespace = Some(namespace.clone()).filter(|own| *own != NamespaceName::public_default());
    Ok(UserChange::PutVerifier(mechanism, verifier, namespace))
}

async fn commit(call: &Call<'_>, name: &str, change: UserChange) -> Result<(), Failure> {
    let detail = match &change {
        UserChange::PutVerifier(mechanism, ..) => json!({ mechanism.name(): "set" }),
        UserChange::DeleteVerifier(mechanism) => json!({ mechanism.name(): "removed" }),
        _ => unreachable!("a request changes only verifiers"),
    };
    let is_deletion = matches!(change, UserChange::DeleteVerifier(_));
    let changed = call.admin.change(Change::User(name.into(), change.into())).await;
    changed.map_err(|refusal| match refusal.code {
        ErrorCode::NotFound if is_deletion => Failure(Code::ResourceNotFound, refusal.message),
        ErrorCode::NotFound => Failure(Code::InvalidRequest, refusal.message),
        _ => refusal.into(),
    })?;
    call.record_path(format!("users/{name}"), detail).await;
    Ok(())
}

pub(super) async fn alter(
    call: &Call<'_>,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let allowed = check_caller(call);
    let deletions = request.deletions.iter().map(|asked| {
        let mechanism = allowed.clone().and_then(|()| mechanism_for(&asked.name, asked.mechanism));
        (&*asked.name, mechanism.map(UserChange::DeleteVerifier))
    });
    let upsertions = request.upsertions.iter().map(|asked| {
        (&*asked.name, allowed.clone().and_then(|()| upsertion(asked, &call.caller.namespace)))
    });
    let results = each(once_each(deletions.chain(upsertions)), async |(name, change)| {
        let outcome = async { commit(call, name, allowed.clone().and(change)?).await }.await;
        let (code, message) = code_and_message(&outcome);
        AlterUserScramCredentialsResult::default()
            .with_user(text(name))
            .with_error_code(code)
            .with_error_message(message)
    })
    .await;
    let changed = || results.iter().filter(|result| result.error_code == 0);
    // A recheck fails only when the broker is stopping.
    if changed().any(|result| *result.user == call.caller.principal.role) {
        let admin = call.admin.clone();
        tokio::spawn(async move {
            tokio::time::sleep(LAST_ANSWER).await;
            _ = admin.recheck(None).await;
        });
    } else if changed().next().is_some() {
        _ = call.admin.recheck(None).await;
    }
    AlterUserScramCredentialsResponse::default().with_results(results)
}
