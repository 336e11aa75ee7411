//! Encrypts the secrets in a cluster's catalog before they are stored or sent to another broker.
//! The key comes from the peers' secret, which the catalog does not hold.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value};

use super::store::{Effect, Items, Json, Store, StoreError, Writes, put};

const CLEAR: &str = "token";
const SEALED: &str = "sealedToken";

pub struct Seal(RandomizedNonceKey);

/// Has `edit` change the fields of a record that may hold a secret.
fn edit_fields(key: &str, value: &mut Json, edit: impl FnOnce(&mut Map<String, Value>)) {
    if key.starts_with("clusters/")
        && let Ok(mut fields) = serde_json::from_str(value.get())
    {
        edit(&mut fields);
        *value = put(String::new(), fields).1.expect("a put has a value");
    }
}

/// Removes the secret from a record. Returns whether it had one.
pub fn remove_secret(key: &str, value: &mut Json) -> bool {
    let mut had = false;
    edit_fields(key, value, |fields| {
        had = fields.remove(CLEAR).or(fields.remove(SEALED)).is_some()
    });
    had
}

impl Seal {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(RandomizedNonceKey::new(&AES_256_GCM, key).expect("the key has the right length"))
    }

    pub fn close(&self, key: &str, value: &mut Json) {
        edit_fields(key, value, |fields| {
            if let Some(Value::String(token)) = fields.remove(CLEAR) {
                let mut bytes = token.into_bytes();
                let sealed = self.0.seal_in_place_append_tag(Aad::from(key), &mut bytes);
                let nonce = sealed.expect("the system has randomness");
                fields.insert(
                    SEALED.into(),
                    STANDARD.encode([nonce.as_ref(), &bytes[..]].concat()).into(),
                );
            }
        });
    }

    fn open(&self, key: &str, value: &mut Json) {
        edit_fields(key, value, |fields| {
            let Some(Value::String(sealed)) = fields.remove(SEALED) else { return };
            let token = STANDARD.decode(sealed).ok().and_then(|mut bytes| {
                let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
                let clear =
                    self.0.open_in_place(Nonce::from(&*nonce), Aad::from(key), rest).ok()?;
                String::from_utf8(clear.to_vec()).ok()
            });
            match token {
                Some(token) => _ = fields.insert(CLEAR.into(), token.into()),
                None => tracing::warn!(
                    "the token of {key} was stored under another --peer-secret; give it again with `geminga clusters update --url URL --token TOKEN`"
                ),
            }
        });
    }
}

/// A store that holds secrets only in sealed form.
pub struct SealedStore<S>(pub S, pub Seal);

fn values(writes: &mut Writes) -> impl Iterator<Item = (&str, &mut Json)> {
    writes.iter_mut().filter_map(|(key, value)| Some((key.as_str(), value.as_mut()?)))
}

impl<S: Store> Store for SealedStore<S> {
    fn make_room(
        &mut self,
        effect: Effect,
        earlier_bytes: u64,
        size_bytes: u64,
    ) -> Result<(), StoreError> {
        self.0.make_room(effect, earlier_bytes, size_bytes)
    }

    fn get(&mut self) -> Result<(u64, Items), StoreError> {
        let (revision, mut items) = self.0.get()?;
        items.iter_mut().for_each(|(key, value)| self.1.open(key, value));
        Ok((revision, items))
    }

    fn compare_and_swap(&mut self, revision: u64, mut writes: Writes) -> Result<u64, StoreError> {
        values(&mut writes).for_each(|(key, value)| self.1.close(key, value));
        self.0.compare_and_swap(revision, writes)
    }

    fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    fn changes_since(&mut self, revision: u64) -> Result<(u64, Writes), StoreError> {
        let (revision, mut writes) = self.0.changes_since(revision)?;
        values(&mut writes).for_each(|(key, value)| self.1.open(key, value));
        Ok((revision, writes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_opens_only_with_its_key_and_under_its_name() {
        let clear = r#"{"token":"s3cret","url":"geminga://east"}"#;
        let mut sealed =
            Json::from(serde_json::value::RawValue::from_string(clear.into()).unwrap());
        Seal::new(&[1; 32]).close("clusters/east", &mut sealed);
        assert!(!sealed.get().contains("s3cret"));
        let opened = |key: u8, name| {
            let mut value = sealed.clone();
            Seal::new(&[key; 32]).open(name, &mut value);
            value.get().to_owned()
        };
        assert_eq!(opened(1, "clusters/east"), clear);
        for other in [opened(2, "clusters/east"), opened(1, "clusters/west")] {
            assert_eq!(other, r#"{"url":"geminga://east"}"#);
        }
    }
}
