//! Grants on one subscription or Kafka group name, which hold for every topic of a namespace.

use reqwest::Method;
use serde_json::{Value, json};

use super::effects::names;
use super::grants::{Grant, Role};
use super::http::{Api, segment};
use super::pages::table_of;
use super::{Report, namespaces};
use crate::cli::Failure;
use crate::types::name::check_label;
use crate::types::{NamespaceName, Refusal};

pub(super) fn subscription_name(text: &str) -> Result<String, Refusal> {
    check_label("subscription", text).map(|()| text.into())
}

fn path(namespace: &NamespaceName) -> String {
    format!("{}/permissions/subscription", namespaces::path(namespace))
}

pub(super) fn list(api: &Api, namespace: &NamespaceName) -> Result<Report, Failure> {
    let json = api.get(&path(namespace))?;
    let rows = json
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, roles)| [name.clone(), names(roles).join(", ")]);
    Ok(Report { text: table_of(["SUBSCRIPTION", "ROLES"], rows), json })
}

pub(super) fn give(
    api: &Api,
    namespace: &NamespaceName,
    name: &str,
    grant: &Grant,
) -> Result<Report, Failure> {
    if !grant.actions.is_empty() {
        return Err(Failure::usage(
            "--actions and --subscription are separate grants; give them in two commands",
        ));
    }
    let Role { role, consent } = &grant.role;
    let effects = || {
        let effect = format!("other roles that may consume can no longer use subscription {name}");
        Ok(Vec::from_iter(names(&api.get(&path(namespace))?[name]).is_empty().then_some(effect)))
    };
    let what = format!("subscription {name} in {namespace} to {role}");
    consent.guard(api, format!("grant {what}"), effects, || {
        api.call(Method::POST, &format!("{}/{}", path(namespace), segment(name)), &json!([role]))?;
        api.note_if_open(true);
        Ok(Report {
            text: format!("granted {what}"),
            json: json!({ "subscription": name, "role": role }),
        })
    })
}

pub(super) fn revoke(
    api: &Api,
    namespace: &NamespaceName,
    name: &str,
    role: &Role,
) -> Result<Report, Failure> {
    let Role { role, consent } = role;
    let all = api.get(&path(namespace))?;
    let roles = names(&all[name]);
    let had = roles.contains(&role.as_str());
    let effect = match roles.len() {
        1 => format!(
            "subscription {name} has no grants left, so every role that may consume can use it"
        ),
        _ => format!(
            "role {role} can no longer use subscription {name}, and its consumers are cut off"
        ),
    };
    let place = format!("subscription {name} in {namespace}");
    let effects = || Ok(Vec::from_iter(had.then_some(effect)));
    consent.guard(api, format!("revoke the grant of {role} on {place}"), effects, || {
        if !had {
            return Ok(Report {
                text: format!("{role} had no grant on {place}"),
                json: json!({ "revoked": false }),
            });
        }
        let path = format!(
            "{}/permissions/{}/{}",
            namespaces::path(namespace),
            segment(name),
            segment(role)
        );
        api.call(Method::DELETE, &path, &Value::Null)?;
        Ok(Report {
            text: format!("revoked the grant of {role} on {place}"),
            json: json!({ "revoked": true }),
        })
    })
}
