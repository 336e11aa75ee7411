//! The files in which Kerberos authenticators that are dated ahead of the broker's clock outlast a restart.
//!
//! A record matters for at most the allowed clock skew. Time is cut into periods of that length, each period has a file, and
//! a file is deleted when the period after the next begins. As with MIT's replay cache, nothing is synced.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::auth::kerberos::{Fingerprint, MAX_SKEW_MS, ReplayJournal};

pub(super) const DIRECTORY: &str = "kerberos-replays";
/// A time in 8 big-endian bytes, and then a hash.
const RECORD_BYTES: usize = 24;

pub struct JournalFiles {
    directory: PathBuf,
    /// The file that is being written, and its period.
    open: Option<(u64, File)>,
}

impl JournalFiles {
    /// Also returns what the files hold.
    pub fn open(data_dir: &Path) -> io::Result<(Self, BTreeSet<Fingerprint>)> {
        let (directory, mut records) = (data_dir.join(DIRECTORY), BTreeSet::new());
        fs::create_dir_all(&directory)?;
        for entry in fs::read_dir(&directory)? {
            for record in fs::read(entry?.path())?.as_chunks::<RECORD_BYTES>().0 {
                let time_ms = u64::from_be_bytes(*record.first_chunk().expect("it has 24 bytes"));
                records.insert((time_ms, *record.last_chunk().expect("it has 24 bytes")));
            }
        }
        Ok((Self { directory, open: None }, records))
    }

    fn begin(&self, period: u64) -> io::Result<File> {
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let own = entry.file_name().to_str().and_then(|name| name.parse::<u64>().ok());
            if own.is_some_and(|own| own + 1 < period) {
                fs::remove_file(entry.path())?;
            }
        }
        let file = File::options()
            .create(true)
            .append(true)
            .open(self.directory.join(period.to_string()))?;
        // A full disk may have cut the last record short.
        let size_bytes = file.metadata()?.len();
        file.set_len(size_bytes - size_bytes % RECORD_BYTES as u64)?;
        Ok(file)
    }

    fn append(&mut self, (time_ms, hash): Fingerprint, period: u64) -> io::Result<()> {
        let mut file = match self.open.take() {
            Some((own, file)) if own == period => file,
            _ => self.begin(period)?,
        };
        file.write_all(&[&time_ms.to_be_bytes()[..], &hash].concat())?;
        self.open = Some((period, file));
        Ok(())
    }
}

impl ReplayJournal for JournalFiles {
    fn record(&mut self, authenticator: Fingerprint, now_ms: u64) -> Result<(), String> {
        self.append(authenticator, now_ms / MAX_SKEW_MS)
            .map_err(|error| format!("the broker cannot write its Kerberos replay cache: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::auth::kerberos::examples::{Login, NOW_MS, keytab, request};
    use crate::auth::kerberos::{Acceptor, Rules};

    #[test]
    fn the_login_of_a_client_whose_clock_is_ahead_cannot_be_replayed_after_a_restart() {
        let [ticket, authenticator] = Login::VALID.parts();
        let (data_dir, message) = (tempfile::tempdir().unwrap(), request(&ticket, &authenticator));
        let start = |now_ms| {
            let acceptor = Acceptor::new(&keytab(), Rules::default(), now_ms).unwrap();
            let (files, earlier) = JournalFiles::open(data_dir.path()).unwrap();
            acceptor.set_journal(Box::new(files), earlier);
            acceptor.accept(&message, now_ms).err().map(|refusal| refusal.message)
        };
        assert_eq!(start(NOW_MS - 60_000), None);
        assert!(start(NOW_MS - 30_000).unwrap().contains("replay"));
    }

    #[test]
    fn a_record_is_kept_for_the_allowed_skew_and_later_deleted() {
        let data_dir = tempfile::tempdir().unwrap();
        let (mut files, _) = JournalFiles::open(data_dir.path()).unwrap();
        for period in 1..=4 {
            files.record((period, [0; 16]), period * MAX_SKEW_MS).unwrap();
        }
        let (_, kept) = JournalFiles::open(data_dir.path()).unwrap();
        assert_eq!(Vec::from_iter(kept.iter().map(|(time_ms, _)| *time_ms)), [3, 4]);
    }
}
