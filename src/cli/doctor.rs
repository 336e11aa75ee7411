//! `geminga doctor`: what stands between this machine and a healthy broker, and the fix for each. It changes nothing.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::config::{self, Flags, Machine, Settings};
use super::output::{Report, counted, table, waiting};
use super::{Failure, join, placement};
use crate::admin::Security;
use crate::runtime::probe::{self, Scratch};
use crate::runtime::sysfs::{self, FileAccess};
use crate::runtime::topology::Topology;
use crate::runtime::{Io, cgroup, clock, host};
use crate::server::Config;
use crate::types::units::{MIB, format_size, format_span, format_time};

const FEW_CONNECTIONS: usize = 4096;
const SLOW_SYNC: Duration = Duration::from_millis(10);
const SOON_S: i64 = 30 * 86_400;

/// Check this machine and the broker's settings, and say how to fix what is wrong
///
/// Run this command as the broker's user, with the broker's settings. It changes nothing, and may
/// run beside the broker. It exits with 1 if the broker would not start, or could lose data. It
/// contacts neither etcd nor an object store.
#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    found: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let (machine, mut all, spinner) =
        (Machine::find().map_err(Failure::failed)?, Findings::default(), waiting("checking"));
    match config::load(&arguments.flags, &machine) {
        Ok(settings) => all.check(&settings, &machine),
        Err(problem) => {
            all.add("settings", Status::Fail, problem, "correct that, and run this again")
        }
    }
    drop(spinner);
    let rows = all.0.iter().flat_map(|Finding { check, status, found, fix }| {
        let first =
            vec![["ok", "WARN", "FAIL"][*status as usize].into(), check.to_string(), found.clone()];
        [
            Some(first),
            fix.as_ref().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]),
        ]
    });
    Report { text: table(&rows.flatten().collect::<Vec<_>>()), json: json!({ "checks": all.0 }) }
        .print(arguments.json)?;
    match all.0.iter().filter(|one| one.status == Status::Fail).count() as u64 {
        0 => Ok(()),
        failed => Err(Failure::failed(format!("{} failed", counted(failed, "check")))),
    }
}

impl Findings {
    fn ok(&mut self, check: &'static str, found: impl Into<String>) {
        self.0.push(Finding { check, status: Status::Ok, found: found.into(), fix: None });
    }

    fn add(
        &mut self,
        check: &'static str,
        status: Status,
        found: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.0.push(Finding { check, status, found: found.into(), fix: Some(fix.into()) });
    }

    fn check(&mut self, settings: &Settings, machine: &Machine) {
        let config = &settings.site.config;
        let untried = match (settings.stateless(), &settings.store) {
            (Some(_), _) => "; etcd and the object store have not been tried",
            (None, Some(_)) => "; the object store has not been tried",
            (None, None) => "",
        };
        self.ok("settings", format!("they are valid{untried}"));
        for mistake in config::mistakes::all(settings) {
            let status = if mistake.is_serious { Status::Fail } else { Status::Warn };
            self.add(mistake.check, status, mistake.found, mistake.fix);
        }
        self.io_uring(settings.io);
        self.spin(settings);
        self.limits(config, machine);
        self.placement(config, machine);
        match settings.stateless().and(settings.store.as_ref()) {
            Some(store) => self.cache(&config.data_dir, store.cache_bytes),
            None => self.disks(settings),
        }
        self.keys(&settings.site.security);
        if let Some(Err(problem)) = settings.cluster.as_ref().map(|cluster| cluster.load_keys()) {
            self.add("cluster", Status::Fail, problem, "correct the file, or the setting");
        }
    }

    fn disks(&mut self, settings: &Settings) {
        let config = &settings.site.config;
        let mut directories: Vec<_> = crate::server::data_dir::pools_in(&config.data_dir)
            .filter_map(|pool| std::fs::read_link(pool).ok())
            .chain(settings.pool_dirs.iter().map(|(_, path)| path.clone()))
            .collect();
        directories.sort();
        directories.dedup();
        self.disk(&config.data_dir, settings);
        for directory in directories {
            if directory.is_dir() {
                self.disk(&directory, settings)
            } else {
                self.add(
                    "directory",
                    Status::Fail,
                    format!("the pool at {} is missing", directory.display()),
                    "mount its device",
                )
            }
        }
    }

    /// Checks a cluster broker's cache directory. Such a broker keeps no log on its disk, so no ack
    /// waits for that disk and no message is lost with it.
    fn cache(&mut self, data_dir: &Path, cache_bytes: u64) {
        if let Err([found, fix]) = join::check_cluster_directory(data_dir) {
            return self.add("directory", Status::Fail, found, fix);
        }
        let Some(place) = self.directory(data_dir) else { return };
        self.ok("file system", "any will do, since a cluster keeps no log on it");
        let Some(space) = self.read_space(&place) else { return };
        let found =
            format!("{} of {}", format_size(space.free_bytes), format_size(space.total_bytes));
        if space.free_bytes < cache_bytes {
            self.add(
                "free space",
                Status::Warn,
                format!("{found}, and the cache may take {}", format_size(cache_bytes)),
                "add space, or lower `object_cache_size`",
            );
        } else {
            self.ok("free space", found);
        }
    }

    fn io_uring(&mut self, wanted: Option<Io>) {
        match (host::check_io_uring(), wanted) {
            (_, Some(Io::Portable)) => {
                self.ok("io_uring", "it is not needed, since `io` is portable")
            }
            (Ok(()), _) => {
                self.ok("io_uring", "it is allowed, and has the locked memory that it needs")
            }
            (Err(problem), _) => {
                let (found, fix) = problem.split_once("; ").unwrap_or((&problem, "allow it"));
                match wanted {
                    None => self.add(
                        "io_uring",
                        Status::Warn,
                        format!("{found}, so the portable runtime will run"),
                        fix,
                    ),
                    Some(_) => self.add(
                        "io_uring",
                        Status::Fail,
                        found,
                        format!("{fix}; or set `io` to auto"),
                    ),
                }
            }
        }
    }

    fn spin(&mut self, settings: &Settings) {
        let mut spinning = settings.site.config.cores.iter().filter(|core| !core.spin.is_zero());
        if let Some(core) = spinning.find(|core| !sysfs::describes_cpu(core.cpu))
            && uses_io_uring(settings)
        {
            let found =
                format!("`spin` has no effect, since /sys does not describe CPU {}", core.cpu);
            self.add("io_uring", Status::Warn, found, "mount /sys, or set `io` to portable");
        }
    }

    fn limits(&mut self, config: &Config, machine: &Machine) {
        let found = format!(
            "the limit of {} leaves room for {} connections",
            machine.max_files, config.descriptors.connections
        );
        if config.descriptors.connections < FEW_CONNECTIONS {
            self.add("open files", Status::Warn, found, "raise the hard limit: `ulimit -n 65536`, LimitNOFILE under systemd, or --ulimit nofile under Docker");
        } else {
            self.ok("open files", found);
        }
        let quota = machine
            .cgroup
            .cpus
            .map_or("no cgroup quota".into(), |quota| format!("a cgroup quota of {quota}"));
        match machine.lack_of_cpu(config.cores.len()) {
            Some([found, fix]) => self.add("cpu", Status::Warn, found, fix),
            None => self.ok(
                "cpu",
                format!(
                    "{} on {}, with {quota}",
                    counted(config.cores.len() as u64, "core"),
                    counted(machine.cpus.len() as u64, "CPU")
                ),
            ),
        }
        let limit = machine.cgroup.memory_bytes.map_or("no cgroup limit".into(), |bytes| {
            format!("a cgroup limit of {}", format_size(bytes))
        });
        match machine.lack_of_memory(config.memory_bytes()) {
            Some([found, fix]) => self.add("memory", Status::Warn, found, fix),
            None => self.ok(
                "memory",
                format!("a budget of {}, with {limit}", format_size(config.memory_bytes())),
            ),
        }
    }

    fn placement(&mut self, config: &Config, machine: &Machine) {
        let used = Vec::from_iter(config.cores.iter().map(|core| core.cpu));
        let topology = Topology::read("/".as_ref(), &machine.cpus);
        for remark in placement::review(&topology, &used, &machine.cpus) {
            match remark.fix {
                Some(fix) => self.add(remark.check, Status::Warn, remark.found, fix),
                None => self.ok(remark.check, remark.found),
            }
        }
    }

    /// Returns `wanted` or its nearest existing ancestor, if that directory is writable.
    fn directory(&mut self, wanted: &Path) -> Option<PathBuf> {
        let place = probe::nearest_existing(wanted);
        let writable = if place.is_dir() {
            host::check_writable(&place)
        } else {
            Err(std::io::ErrorKind::NotADirectory.into())
        };
        if let Err(error) = writable {
            self.add(
                "directory",
                Status::Fail,
                format!("this user cannot write in {}: {error}", place.display()),
                "give it to the broker's user with chown, or choose another `data_dir`",
            );
            return None;
        }
        self.ok(
            "directory",
            format!(
                "{} {}",
                wanted.display(),
                if wanted.exists() { "can be written" } else { "can be created" }
            ),
        );
        Some(place)
    }

    fn disk(&mut self, wanted: &Path, settings: &Settings) {
        let Some(place) = self.directory(wanted) else { return };
        let scratch = Scratch::new(&place, 0);
        self.file_system(&place, scratch.as_ref().map_or(true, Scratch::is_direct));
        if uses_io_uring(settings)
            && let FileAccess::Threads(why) = FileAccess::of(&place)
        {
            let found = format!("files will use helper threads, which take more CPU, since {why}");
            self.add("io_uring", Status::Warn, found, "let the broker's user read /sys");
        }
        self.space(&place, settings);
        match scratch.and_then(|scratch| scratch.sync_times(Duration::from_millis(500))) {
            Err(error) => self.add(
                "sync latency",
                Status::Fail,
                format!("a synced write has failed: {error}"),
                "free some space, or look for the disk's errors in `dmesg`",
            ),
            Ok(times) => {
                let [median, high] = [50, 99].map(|percent| times[times.len() * percent / 100]);
                let found = format!(
                    "{} at the median and {} at p99; no ack can be quicker",
                    format_span(median.as_secs_f64()),
                    format_span(high.as_secs_f64())
                );
                if median > SLOW_SYNC || high > 10 * SLOW_SYNC {
                    self.add(
                        "sync latency",
                        Status::Warn,
                        found,
                        "use a local SSD with power-loss protection, and move other writers off it",
                    );
                } else {
                    self.ok("sync latency", found);
                }
            }
        }
    }

    fn file_system(&mut self, place: &Path, is_direct: bool) {
        let mounts = cgroup::mounts("/".as_ref());
        let Some(mount) = mounts
            .iter()
            .filter(|one| place.starts_with(&one.point))
            .max_by_key(|one| one.point.as_os_str().len())
        else {
            return self.add(
                "file system",
                Status::Warn,
                "its kind is not known, since /proc cannot be read",
                "mount /proc",
            );
        };
        let here = format!("{} at {}", mount.kind, mount.point.display());
        match judge(&mount.kind, &mount.options, is_direct) {
            Some((status, problem, fix)) => {
                self.add("file system", status, format!("{here} {problem}"), fix)
            }
            None => self.ok("file system", format!("{here}, with direct I/O")),
        }
    }

    fn read_space(&mut self, place: &Path) -> Option<host::Space> {
        let space = File::open(place).and_then(|directory| host::space_of(&directory));
        if let Err(error) = &space {
            self.add(
                "free space",
                Status::Warn,
                format!("it cannot be read: {error}"),
                "let the broker's user read the directory",
            );
        }
        space.ok()
    }

    fn space(&mut self, place: &Path, settings: &Settings) {
        let Some(space) = self.read_space(place) else { return };
        let config = &settings.site.config;
        let fix = "add space, or see `geminga du` and shorten retention";
        let segment_bytes = if settings.may_shrink_segments {
            config.segment_bytes.min(space.total_bytes / 16 / config.cores.len() as u64)
        } else {
            config.segment_bytes
        };
        let least_bytes = (segment_bytes * 3 / 2).max(3 * MIB as u64) * config.cores.len() as u64;
        let found =
            format!("{} of {}", format_size(space.free_bytes), format_size(space.total_bytes));
        if space.free_bytes < least_bytes {
            self.add(
                "free space",
                Status::Fail,
                format!("{found}, and taking messages needs {}", format_size(least_bytes)),
                fix,
            );
        } else if space.free_bytes < space.total_bytes / 10 {
            self.add("free space", Status::Warn, format!("{found}, which is under a tenth"), fix);
        } else {
            self.ok("free space", found);
        }
    }

    fn keys(&mut self, security: &Security) {
        match security.load_authenticator() {
            Err(problem) => self.add(
                "keys",
                Status::Fail,
                problem,
                "correct the file, and let the broker's user read it",
            ),
            Ok(_) if security.authenticates() => {
                self.ok("keys", "the keys and passwords can be read")
            }
            Ok(_) => self.ok("keys", "there is no authentication"),
        }
        match security.load_tls() {
            Err(problem) => {
                return self.add(
                    "certificates",
                    Status::Fail,
                    problem,
                    "give `tls_cert` a PEM chain, and `tls_key` the key of its first certificate",
                );
            }
            Ok(None) => self.ok("certificates", "there is no TLS"),
            Ok(Some(_)) => {}
        }
        let now_s = (clock::now().unix_ms / 1000) as i64;
        let renew = "renew it; the broker takes the new file without a restart";
        for (_, path, validity) in security.validities() {
            let says = |verb: &str, time_s: i64| {
                format!(
                    "{} {verb} {}",
                    path.display(),
                    &format_time(time_s.max(0) as u64 * 1000)[..10]
                )
            };
            match validity {
                Err(problem) => self.add("certificates", Status::Fail, problem, renew),
                Ok(span) if span.end < now_s => {
                    self.add("certificates", Status::Fail, says("expired on", span.end), renew)
                }
                Ok(span) if span.start > now_s => self.add(
                    "certificates",
                    Status::Fail,
                    says("is not valid until", span.start),
                    "set this machine's clock, or wait",
                ),
                Ok(span) if span.end < now_s + SOON_S => {
                    self.add("certificates", Status::Warn, says("expires on", span.end), renew)
                }
                Ok(span) => self.ok("certificates", says("is valid until", span.end)),
            }
        }
    }
}

fn uses_io_uring(settings: &Settings) -> bool {
    settings.io != Some(Io::Portable) && host::check_io_uring().is_ok()
}

/// What is wrong with keeping a log on this kind of file system, and the fix.
fn judge(
    kind: &str,
    options: &[String],
    is_direct: bool,
) -> Option<(Status, &'static str, &'static str)> {
    const MOVE: &str = "put `data_dir` on a local ext4 or XFS file system";
    let has = |unsafe_options: &[&str]| {
        options.iter().any(|option| unsafe_options.contains(&option.as_str()))
    };
    Some(match kind {
        "tmpfs" | "ramfs" => (Status::Fail, "is in memory, so nothing outlasts a reboot", MOVE),
        _ if has(&["nobarrier", "barrier=0", "volatile", "fsync=volatile"]) => (
            Status::Fail,
            "is mounted so that a sync may not reach the disk",
            "mount it without nobarrier or volatile",
        ),
        "overlay" => (Status::Warn, "goes when its container does", "put `data_dir` on a volume"),
        "btrfs" | "zfs" => (
            Status::Warn,
            "copies on write, so syncs are slow, and a full disk stops the broker",
            MOVE,
        ),
        _ if ["nfs", "cifs", "smb", "fuse", "9p", "ceph"]
            .iter()
            .any(|start| kind.starts_with(start)) =>
        {
            (Status::Warn, "is not a local disk, so a sync is only as good as its server", MOVE)
        }
        _ if !is_direct => {
            (Status::Warn, "has no direct I/O, so only the portable runtime can use it", MOVE)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_needs_only_room_for_its_cache_and_no_single_brokers_data() {
        let directory = tempfile::tempdir().unwrap();
        let faults = |cache_bytes| {
            let mut all = Findings::default();
            all.cache(directory.path(), cache_bytes);
            Vec::from_iter(
                all.0
                    .iter()
                    .filter(|one| one.status != Status::Ok)
                    .map(|one| (one.check, one.status)),
            )
        };
        assert!(faults(0).is_empty());
        assert!(faults(u64::MAX / 2) == [("free space", Status::Warn)]);
        File::create(directory.path().join(crate::catalog::FileStore::NAME)).unwrap();
        assert!(faults(0) == [("directory", Status::Fail)]);
    }

    #[test]
    fn a_file_system_that_can_lose_a_synced_write_fails() {
        let status = |kind, option: &str, is_direct| {
            judge(kind, &[option.into()], is_direct).map_or(Status::Ok, |(status, ..)| status) as u8
        };
        assert_eq!(
            [
                status("xfs", "rw", true),
                status("ext4", "rw", false),
                status("nfs4", "rw", true),
                status("ext4", "nobarrier", true),
                status("tmpfs", "rw", true)
            ],
            [0, 1, 1, 2, 2]
        );
    }
}
