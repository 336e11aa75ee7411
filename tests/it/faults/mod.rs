//! Faults that other brokers are known to have had, where no test of a feature would show them.

mod closing;
mod reading;
mod stale;
