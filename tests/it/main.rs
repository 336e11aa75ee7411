//! Tests of the built binary, through the public client, the CLI, HTTP and raw sockets.

#[macro_use]
mod harness;

mod admin;
mod backup;
mod bad_input;
mod bench;
mod client;
mod clock;
mod compaction;
mod connections;
mod conversions;
mod cores;
mod counts;
mod crash;
mod damage;
mod delays;
mod expiry;
mod faults;
mod filters;
mod fixture;
mod full_disk;
mod geo;
mod kafka;
mod layout;
mod limits;
mod memory;
mod moving;
mod operations;
mod pipes;
mod pulsar;
mod pulsar_bad_input;
mod queues;
mod rebalance;
mod repair;
mod retention;
mod routers;
mod settings;
mod startup;
mod state_bounds;
mod subscriptions;
mod sysfs;
mod tenancy;
mod topics;
mod transactions;
mod watchers;
