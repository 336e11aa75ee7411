//! `--if-not-exists`, which lets a script run a `create` command again.

use clap::Args;
use reqwest::{Method, StatusCode};
use serde_json::Value;

use super::http::Api;
use crate::cli::Failure;

#[derive(Args, Clone, Copy, Default)]
pub struct Existing {
    /// Succeed, and change nothing, if it exists already
    #[arg(long, help_heading = None)]
    pub if_not_exists: bool,
}

impl Existing {
    /// Creates the object at `path`, and returns whether it is new.
    pub(super) fn create(self, api: &Api, path: &str, body: &Value) -> Result<bool, Failure> {
        self.create_unless(api, path, body, || true)
    }

    /// Like [`Existing::create`], for a name that an object of another kind may have taken.
    /// `is_same_kind` is asked only if the name is taken.
    pub(super) fn create_unless(
        self,
        api: &Api,
        path: &str,
        body: &Value,
        is_same_kind: impl FnOnce() -> bool,
    ) -> Result<bool, Failure> {
        let answer = api.call_for_answer(Method::PUT, path, body)?;
        if self.if_not_exists && answer.status == StatusCode::CONFLICT && is_same_kind() {
            return Ok(false);
        }
        answer.into_body().map(|_| true)
    }
}
