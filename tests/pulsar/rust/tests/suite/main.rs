//! Drives the broker that `tests/pulsar/run.py` started with the `pulsar` crate.
//! All tests are in this one binary, so that there is one link to wait for.

mod acks;
#[cfg(not(feature = "pulsar-only"))]
mod geminga_security;
mod harness;
mod lookup;
mod produce;
mod readers;
mod reconnect;
mod redelivery;
mod schemas;
mod subscriptions;
