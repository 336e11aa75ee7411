//! How the limit on open files is divided. Storage gets its descriptors first, so that no client
//! can take them.

/// For the listeners, the catalog, the audit log, key files and backups.
const OWN_FILES: usize = 64;
/// For a core's rings and the files of one shard.
const FILES_PER_CORE: usize = 48;
/// For the listeners and the worker thread of each core beyond the first.
const FILES_PER_FURTHER_CORE: usize = 12;
/// For each shard beyond a core's first.
pub(super) const FILES_PER_SHARD: usize = 32;
/// For the connections to an object store, to etcd and to other brokers.
const REMOTE_FILES: usize = 192;
pub const MAX_HTTP_CONNECTIONS: usize = 320;
const MAX_SPARE_CONNECTIONS: usize = 64;
/// The minimum for each kind of connection, however low the file limit is.
const MIN_CONNECTIONS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptors {
    /// Clients of the binary protocols that have logged in.
    pub connections: usize,
    /// This many further connections are accepted, so that their clients can identify themselves.
    pub spare_connections: usize,
    pub http_connections: usize,
}

impl Descriptors {
    pub fn divide(max_files: usize, cores: usize, has_remote_ends: bool) -> Self {
        let of_cores = FILES_PER_CORE * cores + FILES_PER_FURTHER_CORE * (cores - 1);
        let storage = OWN_FILES + of_cores + if has_remote_ends { REMOTE_FILES } else { 0 };
        let for_clients = max_files.saturating_sub(storage);
        let connections = for_clients
            .saturating_sub(MAX_HTTP_CONNECTIONS + MAX_SPARE_CONNECTIONS)
            .max((max_files / 4).min(for_clients / 2));
        let rest = for_clients - connections;
        let spare_connections = (rest / 6).max(MIN_CONNECTIONS);
        Self {
            connections: connections.max(MIN_CONNECTIONS),
            spare_connections,
            http_connections: rest.saturating_sub(spare_connections).max(MIN_CONNECTIONS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_of_all_kinds_together_leave_storage_its_files() {
        for (max_files, cores) in (200..2000).flat_map(|files| [(files, 1), (files, 2)]) {
            let divided = Descriptors::divide(max_files, cores, false);
            let clients =
                divided.connections + divided.spare_connections + divided.http_connections;
            assert!(clients + OWN_FILES + FILES_PER_CORE * cores <= max_files, "{divided:?}");
            assert!(divided.http_connections <= MAX_HTTP_CONNECTIONS);
        }
        let ample = Descriptors { connections: 528, spare_connections: 64, http_connections: 320 };
        assert_eq!(Descriptors::divide(1024, 1, false), ample);
    }
}
