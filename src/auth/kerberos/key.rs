//! A Kerberos key, of one of the two AES types of RFC 3962. picky-krb implements the ciphers.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use picky_krb::crypto::CipherSuite;

use super::der::{self, Value};

pub const SUPPORTED_TYPES: &str = "aes256-cts-hmac-sha1-96 or aes128-cts-hmac-sha1-96";
pub const CHECKSUM_BYTES: usize = 12;

/// What a key is used for, from RFC 4120 and RFC 4121. Each use derives keys of its own.
#[derive(Clone, Copy)]
pub enum Usage {
    Ticket = 2,
    Authenticator = 11,
    Reply = 12,
    AcceptorWrap = 22,
    InitiatorWrap = 24,
}

#[derive(Clone)]
pub struct Key {
    suite: CipherSuite,
    pub bytes: Vec<u8>,
}

impl Key {
    /// Returns `None` for an encryption type that is not supported.
    pub fn new(encryption_type: u32, bytes: &[u8]) -> Option<Self> {
        let suite = match (encryption_type, bytes.len()) {
            (17, 16) => CipherSuite::Aes128CtsHmacSha196,
            (18, 32) => CipherSuite::Aes256CtsHmacSha196,
            _ => return None,
        };
        Some(Self { suite, bytes: bytes.into() })
    }

    pub fn is_supported(encryption_type: u32) -> bool {
        matches!(encryption_type, 17 | 18)
    }

    /// Reads an `EncryptionKey`.
    pub fn parse(value: Value<'_>) -> Option<Self> {
        Self::new(value.field(0)?.number()?, value.field(1)?.bytes()?)
    }

    pub fn encryption_type(&self) -> u32 {
        (&self.suite).into()
    }

    /// Opens an `EncryptedData`.
    pub fn decrypt(&self, usage: Usage, data: Value<'_>) -> Option<Vec<u8>> {
        if data.field(0)?.number()? != self.encryption_type() {
            return None;
        }
        // The crate's own `decrypt` does not compare the checksums in constant time.
        let (cipher, key, usage) = (self.suite.cipher(), &self.bytes, usage as i32);
        let opened = cipher.decrypt_no_checksum(key, usage, data.field(2)?.bytes()?).ok()?;
        let whole = [&opened.confounder[..], &opened.plaintext].concat();
        let checksum = cipher.encryption_checksum(key, usage, &whole).ok()?;
        verify_slices_are_equal(&checksum, &opened.checksum).ok().map(|()| opened.plaintext)
    }

    /// Makes an `EncryptedData`.
    pub fn encrypt(&self, usage: Usage, clear: &[u8]) -> Vec<u8> {
        let sealed = self.suite.cipher().encrypt(&self.bytes, usage as i32, clear);
        let sealed = der::bytes(&sealed.expect("the key has the right length"));
        der::sequence(&[(0, &der::number(self.encryption_type())), (2, &sealed)])
    }

    pub fn checksum(&self, usage: Usage, message: &[u8]) -> Vec<u8> {
        let hasher = self.suite.cipher().checksum_type().hasher();
        hasher.checksum(&self.bytes, usage as i32, message).expect("the key has the right length")
    }
}
