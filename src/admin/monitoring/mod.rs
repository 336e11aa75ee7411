//! Figures about all topics and all clients at once, for Prometheus, the console and `geminga top`.

mod clients;
pub mod connections;
pub mod metrics;
pub mod overview;
mod search;
pub mod topic_stats;
