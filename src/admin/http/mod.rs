//! The HTTP server that the admin API runs on: connections, routing, permission checks, and
//! streamed answers.

pub mod extract;
pub mod guard;
pub mod http_places;
pub mod kerberos;
pub mod listener;
pub mod routes;
pub mod starting;
pub mod streamed;
pub mod timeouts;
