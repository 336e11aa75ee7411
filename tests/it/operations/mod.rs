//! What an operator uses: metrics, `why`, `top`, `doctor`, `tune` and `apply`.

mod commands;
mod metrics;
mod why;
