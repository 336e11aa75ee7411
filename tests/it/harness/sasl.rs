//! SASL logins on a raw Kafka connection.

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Buf;

use super::Broker;
use super::kafka::{ApiKey, Fields, Kafka};

/// The broker's message, or the text of its refusal.
pub type Answer = Result<String, String>;

impl Kafka {
    pub fn handshake(broker: &Broker, mechanism: &str) -> Self {
        let mut kafka = Self::connect(broker);
        kafka.choose(mechanism);
        kafka
    }

    pub fn choose(&mut self, mechanism: &str) {
        let handshake = Fields::default().text(mechanism).frame(ApiKey::SaslHandshake, 1);
        assert_eq!(self.call(&handshake).get_i16(), 0, "{mechanism}");
    }

    pub fn authenticate(&mut self, message: &str) -> Answer {
        let request = Fields::default().blob(message.as_bytes()).frame(ApiKey::SaslAuthenticate, 1);
        let mut answer = self.call(&request);
        let (code, text_bytes) = (answer.get_i16(), answer.get_i16().max(0));
        let text = String::from_utf8(answer.split_to(text_bytes as usize).into()).unwrap();
        let message_bytes = answer.get_u32() as usize;
        match code {
            0 => Ok(String::from_utf8(answer.split_to(message_bytes).into()).unwrap()),
            58 => Err(text),
            other => panic!("error {other}: {text}"),
        }
    }

    /// The messages of OAUTHBEARER. `extensions` each end in the byte 1.
    pub fn bear(&mut self, token: &str, extensions: &str) -> Answer {
        match self.authenticate(&format!("n,,\x01auth=Bearer {token}\x01{extensions}\x01"))? {
            none if none.is_empty() => Ok(none),
            challenge => {
                assert_eq!(challenge, r#"{"status":"invalid_token"}"#);
                self.authenticate("\x01")
            }
        }
    }

    /// Logs in with PLAIN or with SCRAM.
    pub fn with_password(
        broker: &Broker,
        mechanism: &str,
        user: &str,
        password: &str,
    ) -> Result<Self, String> {
        let mut kafka = Self::handshake(broker, mechanism);
        let (signing, deriving) = match mechanism {
            "PLAIN" => return kafka.authenticate(&format!("\0{user}\0{password}")).map(|_| kafka),
            "SCRAM-SHA-256" => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            _ => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        };
        let first = format!("n={user},r=nonce");
        let challenge = kafka.authenticate(&format!("n,,{first}"))?;
        let [nonce, salt, iterations] =
            Vec::from_iter(challenge.split(',').map(|field| &field[2..]))[..]
        else {
            panic!("{challenge}")
        };
        let mut salted = vec![0; signing.digest_algorithm().output_len()];
        let salt = BASE64_STANDARD.decode(salt).unwrap();
        pbkdf2::derive(
            deriving,
            iterations.parse().unwrap(),
            &salt,
            password.as_bytes(),
            &mut salted,
        );
        let sign =
            |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(signing, key), text.as_bytes());
        let (key, last) = (sign(&salted, "Client Key"), format!("c=biws,r={nonce}"));
        let stored = digest::digest(signing.digest_algorithm(), key.as_ref());
        let signature = sign(stored.as_ref(), &format!("{first},{challenge},{last}"));
        let proof = Vec::from_iter(key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
        kafka.authenticate(&format!("{last},p={}", BASE64_STANDARD.encode(proof))).map(|_| kafka)
    }
}
