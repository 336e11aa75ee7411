//! Tunes the C library's allocator, and decides when it returns freed memory to the system.

use std::io;
use std::time::{Duration, Instant};

use super::host::{allowed_cpus, process_time};

/// Keeps freed buffers in the process. By default glibc maps and unmaps each large one, and the
/// page faults then cost more than the copying.
///
/// Also makes sure that each core gets an arena of its own. A core is pinned before it allocates, so
/// its arena's pages come from its NUMA node. Some versions of glibc would derive their limit on
/// arenas from the one CPU that a pinned thread may use.
pub fn tune() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` only sets parameters.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
        let cpus = allowed_cpus().map_or(1, |cpus| cpus.len());
        libc::mallopt(libc::M_ARENA_MAX, 8 * cpus as libc::c_int);
    }
}

/// Returns freed memory to the system. This can stall a core for milliseconds.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

struct Idleness {
    since: Instant,
    cpu_time: Duration,
}

impl Idleness {
    /// Returns true at most once a second, if the process has used under 3% of a CPU in that time.
    fn has_lasted(&mut self) -> bool {
        let span = self.since.elapsed();
        if span < Duration::from_secs(1) {
            return false;
        }
        let before =
            std::mem::replace(self, Self { since: Instant::now(), cpu_time: process_time() });
        (self.cpu_time - before.cpu_time) * 33 < span
    }
}

/// Starts a thread that gives back freed memory whenever the process has grown past its budget, and once when
/// it falls idle after growing.
///
/// The allocator carves small, long-lived objects out of large freed buffers. The remainder of each
/// buffer is too small for the next buffer and stays resident, so without this thread the process
/// can grow without bound.
pub fn keep_resident_near(budget_bytes: usize) -> io::Result<()> {
    const LOOK_EVERY: Duration = Duration::from_millis(50);
    const RETRY_AFTER: Duration = Duration::from_secs(5);
    let Ok(sizes) = std::fs::File::open("/proc/self/statm") else { return Ok(()) };
    // SAFETY: `sysconf` has no preconditions.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let resident_bytes = move || {
        let mut text = [0; 128];
        let size = std::os::unix::fs::FileExt::read_at(&sizes, &mut text, 0).ok()?;
        Some(
            str::from_utf8(&text[..size]).ok()?.split(' ').nth(1)?.parse::<usize>().ok()?
                * page_bytes,
        )
    };
    let watch = move || {
        let (mut limit_bytes, mut released) = (budget_bytes, Instant::now());
        let mut idleness = Idleness { since: released, cpu_time: process_time() };
        let mut settled_bytes = resident_bytes().unwrap_or(0);
        while let Some(now_bytes) = resident_bytes() {
            if (now_bytes > settled_bytes + settled_bytes / 8 && idleness.has_lasted())
                || now_bytes > limit_bytes
                || (now_bytes > budget_bytes && released.elapsed() > RETRY_AFTER)
            {
                release_free_memory();
                released = Instant::now();
                // Live memory may itself exceed the budget, and then an immediate retry would only
                // waste time.
                settled_bytes = resident_bytes().unwrap_or(now_bytes);
                limit_bytes = budget_bytes.max(settled_bytes / 4 * 5);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    };
    std::thread::Builder::new().name("memory".into()).spawn(watch).map(drop)
}
