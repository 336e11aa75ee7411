//! Answers the admin port while a broker waits for its cluster, so that probes and commands do not hang.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::admin::ApiError;
use crate::admin::security::handshake::accept;

/// During an ordinary start, a call waits in the listener's queue and then gets its real answer.
const USUAL_START: Duration = Duration::from_secs(5);
/// Connections are answered one at a time, so none may take longer than this.
const PATIENCE: Duration = Duration::from_secs(1);

pub async fn answer_while_starting(listener: Option<&TcpListener>) -> Infallible {
    let Some(listener) = listener else { return std::future::pending().await };
    sleep(USUAL_START).await;
    let refuse = service_fn(|_| async {
        let reason = "the broker is still starting; its log says what it is waiting for".into();
        Ok::<_, Infallible>(
            ApiError { status: StatusCode::SERVICE_UNAVAILABLE, reason }.into_response(),
        )
    });
    loop {
        let socket = TokioIo::new(accept(listener).await.0);
        let answering = http1::Builder::new().keep_alive(false).serve_connection(socket, refuse);
        // A failure concerns only that client.
        _ = timeout(PATIENCE, answering).await;
    }
}
