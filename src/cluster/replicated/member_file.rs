//! The file that ties a data directory to its cluster: a line of JSON, and a line with its CRC-32C.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::recovery::heir::CatalogInheritance;
use crate::runtime::files::FileIdentity;
use crate::runtime::replace_file;
use crate::server::data_dir::MEMBER;
use crate::types::{ReplicaId, ShardId, crc32c};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberFile {
    /// The random ids of the directory and of the cluster.
    pub directory: String,
    pub cluster: String,
    pub number: u32,
    /// Present until the directory has been made the first member of the cluster.
    pub founding: Option<Founding>,
    /// Present while a recovery converts this broker's replica of the catalog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inheritance: Option<CatalogInheritance>,
    /// The last replica of each group that this directory has run. Such a replica may have voted,
    /// so it is never made again, whatever becomes of its files.
    pub started: BTreeMap<ShardId, ReplicaId>,
    /// The directory in which the file was written. A copy may have missed votes and entries.
    pub home: Option<FileIdentity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Founding {
    /// How many brokers found the cluster together.
    pub founders: u32,
    pub replicas: u32,
    /// The term in which the directory's shards start.
    pub term: u64,
    /// Whether the directory is all that is left of an earlier cluster.
    pub is_recovery: bool,
}

pub fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

impl MemberFile {
    /// The file of the first member of a new cluster.
    pub fn of_founder(directory: String, founding: Founding) -> Self {
        Self {
            directory,
            cluster: random_id(),
            number: 1,
            founding: Some(founding),
            ..Self::default()
        }
    }

    /// A damaged file counts as missing. Its broker then joins as a new one.
    pub fn read(data_dir: &Path) -> Result<Option<Self>, String> {
        let path = data_dir.join(MEMBER);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        };
        let json = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let file = serde_json::from_slice(json).ok().filter(|_| bytes == with_checksum(json));
        if file.is_none() {
            tracing::error!(
                "{} is damaged, so this broker must join its cluster as a new one",
                path.display()
            );
        }
        Ok(file)
    }

    pub fn write(&mut self, data_dir: &Path) -> Result<(), String> {
        let failed = |error| format!("cannot write {}: {error}", data_dir.join(MEMBER).display());
        self.home = Some(FileIdentity::of(&fs::metadata(data_dir).map_err(failed)?));
        let json = serde_json::to_vec(self).expect("it is plain data");
        replace_file(data_dir, MEMBER, &with_checksum(&json)).map_err(failed)
    }

    /// Refuses a copy of the directory, which could outvote the brokers that have what it has missed.
    pub fn check_home(&self, data_dir: &Path) -> Result<(), String> {
        if self
            .home
            .as_ref()
            .is_none_or(|home| fs::metadata(data_dir).is_ok_and(|own| home.matches(&own)))
        {
            return Ok(());
        }
        Err(format!(
            "{0} is a copy of the data directory of broker {1}. If that broker has run since the copy was made, empty {0}, and the cluster rebuilds it. \
         If it has not, and never will again, run `geminga adopt --data-dir {0}`",
            data_dir.display(),
            self.number
        ))
    }
}

fn with_checksum(json: &[u8]) -> Vec<u8> {
    [json, format!("\n{:08x}\n", crc32c(json)).as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_makes_the_file_count_as_missing() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = MemberFile::of_founder(
            random_id(),
            Founding { founders: 3, replicas: 3, term: 1, is_recovery: false },
        );
        file.started.insert(ShardId::CATALOG, ReplicaId::new(7, 1));
        file.write(directory.path()).unwrap();
        assert_eq!(MemberFile::read(directory.path()), Ok(Some(file)));

        let path = directory.path().join(MEMBER);
        let good = fs::read(&path).unwrap();
        for place in 0..good.len() {
            let mut bad = good.clone();
            bad[place] ^= 1;
            fs::write(&path, bad).unwrap();
            assert_eq!(MemberFile::read(directory.path()), Ok(None), "byte {place}");
        }
    }
}
