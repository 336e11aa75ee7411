//! The Kerberos login of Pulsar's Java clients over HTTP.
//!
//! Before each call, the client sends a GET to the call's URL, with a ticket or with the role token
//! that it got for a ticket earlier. Only the call itself reaches a route. As with SPNEGO, the
//! ticket alone completes the login, so the broker keeps no state between requests.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::guard::{Client, check, text};
use crate::admin::{Admin, ApiError};
use crate::auth::sasl::{Attempt, Exchange, Mechanism, Outcome};
use crate::auth::{Authenticator, unauthenticated};
use crate::runtime::clock;
use crate::server::Origin;
use crate::types::{ErrorCode, Refusal};

pub const ROLE_TOKEN: &str = "saslauthroletoken";
const TYPE: (&str, &str) = ("sasl-type", "Kerberos");
const STATE: &str = "state";
const DONE: (&str, &str) = (STATE, "Done");

pub async fn negotiate(admin: Admin, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if !headers.contains_key(TYPE.0) || text(headers, STATE) == Some(DONE.1) {
        return next.run(request).await;
    }
    let Some(authenticator) = admin.cores.gatekeeper().authenticator() else {
        // The client goes on to its call only with a token, which this broker will not look at.
        return [TYPE, DONE, (ROLE_TOKEN, "unchecked")].into_response();
    };
    if let Some(token) = text(headers, ROLE_TOKEN) {
        return match authenticator.check_role_token(token, clock::now().unix_ms) {
            Ok(_) => [TYPE, DONE].into_response(),
            Err(_) => (StatusCode::UNAUTHORIZED, [TYPE, (STATE, "SaslAuthRoleTokenExpired")])
                .into_response(),
        };
    }
    let client = request.extensions().get::<Arc<Client>>().expect("the listener adds it").clone();
    match role_token(&admin, &authenticator, headers, &client).await {
        Ok(token) => [TYPE, DONE, (ROLE_TOKEN, &token)].into_response(),
        // The client would take a 401 for the next step of its login.
        Err(refusal) => {
            let origin =
                Origin { protocol: "http", address: Some(client.address), principal: None };
            admin.cores.gatekeeper().note_refusal(&refusal, || origin.to_json());
            ApiError::with_status(ErrorCode::Unauthenticated, StatusCode::FORBIDDEN)(refusal)
                .into_response()
        }
    }
}

async fn role_token(
    admin: &Admin,
    authenticator: &Authenticator,
    headers: &HeaderMap,
    client: &Client,
) -> Result<String, Refusal> {
    let ticket = text(headers, "sasl-token").and_then(|text| BASE64_STANDARD.decode(text).ok());
    let ticket = ticket
        .ok_or_else(|| unauthenticated("the header SASL-Token must hold a ticket in base64"))?;
    match check(admin, Attempt::Sasl(Exchange::Start(Mechanism::Gssapi), ticket), client).await? {
        Outcome::Challenge(Exchange::Gssapi(accepted), _) => {
            authenticator.acceptor()?.role_token(&accepted)
        }
        _ => unreachable!("an accepted ticket is followed by a challenge"),
    }
}
