//! Stores the users that administrators create at run time.

use serde_json::value::RawValue;

use super::change::must_be_new;
use super::snapshot::Snapshot;
use super::store::{Writes, put};
use crate::auth::scram::{Base64Bytes, Mechanism, Verifier};
use crate::auth::users::{User, Users, Verifiers, check_name};
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{ErrorCode, NamespaceName, Refusal};

pub(super) const DECOY_KEY: &str = "decoy-key";
const MAX_USERS: usize = 10_000;

#[derive(Clone)]
pub enum UserChange {
    Create(User),
    /// Creates the user only if there are no users.
    CreateFirst(User),
    /// A part that is `None` is left unchanged.
    Update {
        namespace: Option<Option<NamespaceName>>,
        verifiers: Option<Verifiers>,
    },
    Delete,
    /// Sets one verifier. If the user does not exist, it is created with the namespace.
    PutVerifier(Mechanism, Verifier, Option<NamespaceName>),
    /// Deletes one verifier, and the user too if nothing is left of it.
    DeleteVerifier(Mechanism),
}

impl Snapshot {
    pub fn user(&self, name: &str) -> Result<&User, Refusal> {
        let missing = || Refusal::not_found(format!("user {} does not exist", quoted(name)));
        self.users.by_name.get(name).ok_or_else(missing)
    }

    pub(super) fn plan_user(&self, name: &str, change: UserChange) -> Result<Writes, Refusal> {
        let (key, had) = (format!("users/{name}"), self.user(name).cloned());
        let (namespace, verifiers) = match change {
            UserChange::CreateFirst(_) if !self.users.by_name.is_empty() => {
                return Ok(Writes::new());
            }
            UserChange::Create(user) | UserChange::CreateFirst(user) => {
                must_be_new(self.user(name), format_args!("user {}", quoted(name)))?;
                (user.namespace, user.verifiers)
            }
            UserChange::Update { namespace, verifiers } => {
                let had = had?;
                (namespace.unwrap_or(had.namespace), verifiers.unwrap_or(had.verifiers))
            }
            UserChange::Delete => return had.map(|_| vec![(key, None)]),
            UserChange::PutVerifier(mechanism, verifier, namespace) => {
                let mut user = had.unwrap_or_else(|_| User::new(namespace, Verifiers::new()));
                user.verifiers.insert(mechanism, verifier);
                (user.namespace, user.verifiers)
            }
            UserChange::DeleteVerifier(mechanism) => {
                let mut user = had?;
                user.verifiers.remove(&mechanism).ok_or_else(|| {
                    let (name, mechanism) = (quoted(name), mechanism.name());
                    Refusal::not_found(format!("user {name} has no credential for {mechanism}"))
                })?;
                if user.verifiers.is_empty() && user.namespace.is_none() {
                    return Ok(vec![(key, None)]);
                }
                (user.namespace, user.verifiers)
            }
        };
        match verifiers.is_empty() {
            true => check_label("user", name).and_then(|()| super::check_no_wildcard(name))?,
            false => check_name(name)?,
        }
        // A user whose namespace has been deleted can still get a new password.
        if let Some(new) =
            namespace.as_ref().filter(|new| self.users.namespace_of(name) != Some(new))
        {
            self.namespace(new)?;
        }
        if self.users.by_name.size() >= MAX_USERS && self.user(name).is_err() {
            let message = format!("there may be {MAX_USERS} users; delete some");
            return Err(Refusal::new(ErrorCode::LimitExceeded, message));
        }
        let decoy_key =
            self.users.decoy_key.is_none().then(|| put(DECOY_KEY.into(), Users::new_decoy_key()));
        Ok(decoy_key.into_iter().chain([put(key, User::new(namespace, verifiers))]).collect())
    }

    pub(super) fn apply_user(
        &mut self,
        name: &str,
        value: Option<&RawValue>,
    ) -> serde_json::Result<()> {
        match value {
            Some(value) => {
                self.users.by_name.insert_mut(name.into(), serde_json::from_str(value.get())?)
            }
            None => _ = self.users.by_name.remove_mut(name),
        }
        Ok(())
    }

    pub(super) fn apply_decoy_key(
        &mut self,
        value: &RawValue,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let Base64Bytes(key) = serde_json::from_str(value.get())?;
        self.users.decoy_key = Some(key.as_slice().try_into()?);
        Ok(())
    }
}
