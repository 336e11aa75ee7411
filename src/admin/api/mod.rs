//! The handlers of the admin API, with a file for each kind of resource. Each file adds its own
//! routes to the table.

pub mod apply;
pub mod broker_stats;
pub mod brokers;
pub mod clusters;
pub mod from_pulsar;
pub mod grants;
pub mod hints;
pub mod identity;
pub mod lifetime;
pub mod limits;
pub mod messages;
pub mod policies;
pub mod preview;
pub mod properties;
pub mod pulsar_limits;
pub mod pulsar_transactions;
pub mod queues;
pub mod routers;
pub mod scan;
pub mod schemas;
pub mod seeks;
pub mod stats;
mod subscription_setups;
pub mod subscriptions;
pub mod tenants;
pub mod topics;
pub mod transactions;
pub mod users;
pub mod why;
