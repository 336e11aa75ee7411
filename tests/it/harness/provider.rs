//! An OpenID Connect provider on loopback, whose documents a test can change.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

pub struct SigningKey {
    id: String,
    pair: EcdsaKeyPair,
}

impl SigningKey {
    pub fn new(id: &str) -> Self {
        Self {
            id: id.into(),
            pair: EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap(),
        }
    }

    pub fn public(&self) -> Value {
        let (x, y) = self.pair.public_key().as_ref()[1..].split_at(32);
        let [x, y] = [x, y].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
        json!({ "kty": "EC", "crv": "P-256", "use": "sig", "alg": "ES256", "kid": self.id, "x": x, "y": y })
    }

    pub fn sign(&self, claims: &Value) -> String {
        let header = Header { kid: Some(self.id.clone()), ..Header::new(Algorithm::ES256) };
        let key = EncodingKey::from_ec_der(self.pair.to_pkcs8v1().unwrap().as_ref());
        jsonwebtoken::encode(&header, claims, &key).unwrap()
    }
}

#[derive(Default)]
pub struct State {
    pub discovery: Value,
    pub keys: Vec<Value>,
    /// Whether connections are closed without an answer.
    pub is_down: bool,
    pub requests: usize,
}

pub struct Provider {
    pub issuer: String,
    state: Arc<Mutex<State>>,
}

impl Provider {
    pub fn start(key: &SigningKey) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let issuer = format!("http://{}/realm", listener.local_addr().unwrap());
        let discovery = json!({ "issuer": issuer, "jwks_uri": format!("{issuer}/keys") });
        let state =
            Arc::new(Mutex::new(State { discovery, keys: vec![key.public()], ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let lines = BufReader::new(&socket).lines().map_while(Result::ok);
                let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
                let mut state = shared.lock().unwrap();
                state.requests += 1;
                let body = match head.split(' ').nth(1) {
                    _ if state.is_down => continue,
                    Some("/realm/.well-known/openid-configuration") => state.discovery.clone(),
                    Some("/realm/keys") => json!({ "keys": state.keys }),
                    _ => continue,
                };
                _ = write!(socket, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}");
            }
        });
        Self { issuer, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn flags(&self) -> [&str; 4] {
        ["--oidc-issuer", &self.issuer, "--oidc-audience", "geminga"]
    }

    /// The claims of a token that is valid for this many seconds.
    pub fn claims(&self, subject: &str, seconds: u64) -> Value {
        let exp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + seconds;
        json!({ "iss": self.issuer, "aud": ["other", "geminga"], "sub": subject, "exp": exp })
    }
}
