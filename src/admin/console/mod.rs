//! Serves the web console's static files unchanged. The console gets all its data from the admin
//! API.

mod send;

use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, LOCATION, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};

use super::http::extract::Target;
use super::http::routes::Need::Nothing;
use super::http::routes::Routes;
use super::{Api, ApiError};

/// The content security policy: nothing loads from other origins, no other page can frame the
/// console, and no text can be turned into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("web/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files!(
    "actions.js" "api.js" "app.js" "bytes.js" "chart.js" "cluster.js" "connections.js"
    "dead-letters.js" "dialog.js" "dom.js" "edit-subscription.js" "edit-topic.js" "format.js"
    "icon.svg" "index.html" "limits.js" "listing.js" "login.js" "message.js" "messages.js"
    "pager.js" "policies.js" "position.js" "router.js" "scope.js" "send.js" "settings.js"
    "style.css" "subscription.js" "topic.js" "traffic.js" "transactions.js"
);

pub(super) fn routes(routes: &mut Routes) {
    send::routes(routes);
    routes.prefix = "";
    // Relative, so that it also works under a proxy's prefix.
    let redirect = async || (StatusCode::FOUND, [(LOCATION, "console/")]);
    routes.at("/").get(Nothing, redirect);
    routes.at("/console").get(Nothing, redirect);
    routes.at("/console/").get(Nothing, async || file("index.html"));
    routes.at("/console/{file}").get(Nothing, async |target: Target| file(target.part("file")));
}

fn file(name: &str) -> Api<Response> {
    let (_, text) =
        FILES.iter().find(|(known, _)| *known == name).ok_or_else(ApiError::no_such_path)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, *text).into_response())
}
