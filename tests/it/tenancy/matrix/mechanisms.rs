//! A role may do the same in Kafka's protocol, whichever mechanism it has logged in with. The tests
//! in `tests/logins` do this for Kerberos.

use super::*;
use crate::harness::provider::{Provider, SigningKey};
use crate::tenancy::secured;

#[test]
fn every_mechanism_gives_each_role_exactly_the_requests_of_its_rule() {
    let key = SigningKey::new("one");
    let provider = Provider::start(&key);
    let mut broker = secured(2, &provider.flags());
    broker.launch();
    set_up(&broker);
    // A password has no domain claim.
    broker.ok("tenants update a --allowed-domains=");
    let mut owner = Kafka::logged_in(&broker, "a/n", broker.token.as_ref().unwrap());
    let versions = owner.call(&Fields::default().frame(ApiKey::ApiVersions, 0));
    let apis = versions[6..].chunks(6).map(|row| i16::from_be_bytes([row[0], row[1]]));
    let apis = Vec::from_iter(apis.map(|key| ApiKey::try_from(key).unwrap()));

    let mut names = BTreeSet::new();
    for (role, has) in ROLES {
        let name = role.split(' ').next().unwrap();
        if !names.insert(name) {
            continue;
        }
        broker.pipe(&format!("users create {name} --namespace a/n --password-file -"), b"secret");
        let by_password = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
            .map(|one| (one, Kafka::with_password(&broker, one, name, "secret").unwrap()));
        let tokens = [
            ("own token", token(&broker, name)),
            ("provider", key.sign(&provider.claims(name, 600))),
        ];
        let by_token = tokens.map(|(kind, token)| {
            let mut kafka = Kafka::handshake(&broker, "OAUTHBEARER");
            kafka.bear(&token, "").unwrap();
            (kind, kafka)
        });
        for (mechanism, mut kafka) in by_password.into_iter().chain(by_token) {
            for (api, (trial, need)) in
                apis.iter().filter_map(|api| Some((*api, kafka_trial(*api)?)))
            {
                owner.call(&kafka::commit("g", "t", 0));
                let answer = kafka.call(&trial);
                undo_join(&mut owner, &trial);
                assert_eq!(
                    is_denial(api, &answer),
                    !allows(has, need),
                    "{name}: {mechanism}: {api:?}: {answer:?}"
                );
            }
        }
    }
}
