//! Recovers a stateless cluster from its bucket, and reports what was found there.

use crate::cli::Failure;
use crate::cli::config::Location;
use crate::cli::output::Report;

pub fn recover(location: Location, _is_dry_run: bool) -> Result<Report, Failure> {
    location.etcd.check().map_err(Failure::usage)?;
    Err(Failure::failed(format!(
        "this build cannot recover cluster {} from {}",
        location.cluster_name, location.object_store
    )))
}
