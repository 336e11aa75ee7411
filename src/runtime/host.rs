//! Checks and settings of the host that the broker needs before it starts. Each failure is reported
//! as one sentence that includes the fix.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

/// glommio refuses to start with less.
const MIN_LOCKED_BYTES: libc::rlim_t = 512 << 10;

/// The CPUs that this process may run on.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    // SAFETY: all zeros is an empty `cpu_set_t`.
    let mut set: libc::cpu_set_t = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes no more than the size that it is given.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&set), &mut set) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: every index is inside the set.
    Ok((0..libc::CPU_SETSIZE as usize)
        .filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) })
        .collect())
}

/// Keeps the calling thread, and those that it starts, on one CPU.
pub fn pin_to(cpu: usize) -> io::Result<()> {
    // SAFETY: all zeros is an empty set, `CPU_SET` checks its index, and the call reads no more
    // than the set.
    let result = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The CPU that the calling thread is running on.
pub fn current_cpu() -> Option<usize> {
    // SAFETY: the call touches no memory.
    usize::try_from(unsafe { libc::sched_getcpu() }).ok()
}

/// The CPU time that the calling thread has had.
pub fn thread_time() -> Duration {
    cpu_time(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// The CPU time that all threads of the process have used.
pub(super) fn process_time() -> Duration {
    cpu_time(libc::CLOCK_PROCESS_CPUTIME_ID)
}

fn cpu_time(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`. It cannot fail for these clocks.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Reads a size from a kernel file that has lines like `MemTotal: 1024 kB`.
fn kernel_size(path: &str, field: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    let kib = text.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}

pub fn physical_bytes() -> Option<u64> {
    kernel_size("/proc/meminfo", "MemTotal:")
}

pub fn resident_bytes() -> Option<u64> {
    kernel_size("/proc/self/status", "VmRSS:")
}

/// Whether this user may create files in the directory.
pub fn check_writable(directory: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(directory.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path ends in a zero, and outlives the call.
    let result = unsafe { libc::access(path.as_ptr(), libc::W_OK | libc::X_OK) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Raises a soft limit to its hard limit, and returns the limit then in force.
macro_rules! raise_limit {
    ($resource:expr) => {{
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls are given a valid `rlimit`.
        unsafe {
            libc::getrlimit($resource, &mut limit);
            let raised = libc::rlimit { rlim_cur: limit.rlim_max, ..limit };
            if libc::setrlimit($resource, &raised) == 0 { raised.rlim_cur } else { limit.rlim_cur }
        }
    }};
}

/// Raises the limit on open files as far as allowed, and returns the new limit.
pub fn raise_file_limit() -> usize {
    raise_limit!(libc::RLIMIT_NOFILE).try_into().unwrap_or(usize::MAX)
}

/// Exits after a failure that leaves the state of the disk unknown. Recovery at the next startup
/// resolves it, whereas a retry here could acknowledge data that was never stored.
pub fn exit_fatally(error: impl std::fmt::Display) -> ! {
    tracing::error!("{error}; stopping, and the next start will recover what is on disk");
    std::process::exit(1)
}

/// Checks what glommio would otherwise panic over.
pub fn check_io_uring() -> Result<(), String> {
    let locked_bytes = raise_limit!(libc::RLIMIT_MEMLOCK);
    if locked_bytes < MIN_LOCKED_BYTES {
        return Err(format!(
            "the locked-memory limit is {} KiB and io_uring needs at least {} KiB; raise it with \
             `ulimit -l 8192`, LimitMEMLOCK=8M under systemd or `--ulimit memlock=8388608` under Docker",
            locked_bytes >> 10,
            MIN_LOCKED_BYTES >> 10,
        ));
    }
    probe_io_uring().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOMEM) => format!(
            "io_uring has no locked memory left under the limit of {} KiB; raise it with `ulimit -l`",
            locked_bytes >> 10
        ),
        _ => format!(
            "io_uring is blocked or missing here ({error}); use Linux 5.8 or later, set the sysctl \
             kernel.io_uring_disabled to 0, and under Docker use a seccomp profile that allows it"
        ),
    })
}

fn probe_io_uring() -> io::Result<()> {
    const REGISTER_PROBE: libc::c_uint = 8;
    let checked = |result: libc::c_long| {
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    };
    let mut parameters = [0u64; 15];
    let mut probe = [0u64; 2];
    // SAFETY: the two arrays have the size of `io_uring_params` and of an `io_uring_probe` with no
    // operations, and the descriptor is owned by nothing else.
    unsafe {
        let ring = checked(libc::syscall(libc::SYS_io_uring_setup, 2, parameters.as_mut_ptr()))?;
        let ring = OwnedFd::from_raw_fd(ring as libc::c_int);
        let fd = ring.as_raw_fd();
        checked(libc::syscall(
            libc::SYS_io_uring_register,
            fd,
            REGISTER_PROBE,
            probe.as_mut_ptr(),
            0,
        ))?;
        checked(libc::syscall(libc::SYS_io_uring_enter, fd, 0, 0, 0, 0usize, 0usize))?;
    }
    // The first byte is the highest opcode that the kernel supports. Linux 5.8 added this opcode.
    const TEE: u8 = 33;
    if probe[0].to_ne_bytes()[0] < TEE { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
}

/// Retries for up to two seconds while the resource is taken: io_uring keeps the sockets and files
/// of a killed process open for a moment after it has gone.
pub fn retry_for_a_moment<T>(attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    retry_for(MOMENT, attempt)
}

pub const MOMENT: Duration = Duration::from_secs(2);

fn retry_for<T>(patience: Duration, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::WouldBlock)
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// Returns `count` sockets that listen on one port, among which the kernel spreads new connections.
/// The first socket allows sharing only once it listens, so that a second broker cannot join in,
/// even if both start at the same moment.
pub fn listen(
    address: SocketAddr,
    count: usize,
    patience: Duration,
) -> io::Result<Vec<TcpListener>> {
    let bind = |address: SocketAddr, is_shared| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(is_shared)?;
        socket.bind(&address.into())?;
        socket.listen(libc::c_int::MAX)?;
        socket.set_reuse_port(count > 1)?;
        Ok(TcpListener::from(socket))
    };
    let first = retry_for(patience, || bind(address, false))?;
    let address = first.local_addr()?;
    [Ok(first)].into_iter().chain((1..count).map(|_| bind(address, true))).collect()
}

fn file_system_of(file: &File) -> io::Result<libc::statfs> {
    // SAFETY: all zeros is a valid `statfs`, and the call writes nothing beyond it.
    unsafe {
        let mut stats: libc::statfs = std::mem::zeroed();
        if libc::fstatfs(file.as_raw_fd(), &mut stats) == 0 {
            Ok(stats)
        } else {
            Err(io::Error::last_os_error())
        }
    }
}

/// Whether the directory is on tmpfs, where a sync keeps nothing through a reboot.
pub fn is_in_memory(path: &Path) -> io::Result<bool> {
    Ok(i128::from(file_system_of(&File::open(path)?)?.f_type) == i128::from(libc::TMPFS_MAGIC))
}

pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl Space {
    /// Blocks are counted in `f_frsize`. `f_bsize` is only the best size for a transfer, and can be
    /// far larger.
    fn of(stats: &libc::statfs) -> Self {
        let bytes = |blocks: u64| {
            if stats.f_blocks == 0 {
                u64::MAX
            } else {
                blocks.saturating_mul(stats.f_frsize as u64)
            }
        };
        Self { total_bytes: bytes(stats.f_blocks), free_bytes: bytes(stats.f_bavail) }
    }
}

/// The total and free space of the file's file system. A file system that reports no size counts as
/// unlimited.
pub fn space_of(file: &File) -> io::Result<Space> {
    file_system_of(file).map(|stats| Space::of(&stats))
}

/// Waits until a write of up to 4 KiB will not block, or would fail. False means that time ran out.
pub fn wait_until_writable(file: &File, timeout: Duration) -> bool {
    poll(file, libc::POLLOUT, timeout.as_millis() as libc::c_int)
}

/// Waits until the reader closes the other end. Never returns for a regular file.
pub fn wait_for_hangup(file: &File) {
    while !poll(file, 0, -1) {}
}

fn poll(file: &File, events: libc::c_short, timeout_ms: libc::c_int) -> bool {
    let mut request = libc::pollfd { fd: file.as_raw_fd(), events, revents: 0 };
    // SAFETY: the call is given one valid `pollfd`.
    unsafe { libc::poll(&mut request, 1, timeout_ms) > 0 }
}

/// Lowers the calling thread's priority, so that a core on the same CPU runs first.
pub fn lower_own_priority() {
    // SAFETY: the call touches no memory. On Linux it is the thread's own priority that changes.
    if unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 10) } != 0 {
        tracing::debug!("cannot lower a thread's priority: {}", io::Error::last_os_error());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_several_cores_listen_on_is_not_shared_with_another_broker() {
        let own = listen("127.0.0.1:0".parse().unwrap(), 3, MOMENT).unwrap();
        let address = own[0].local_addr().unwrap();
        assert!(own.len() == 3 && own.iter().all(|one| one.local_addr().unwrap() == address));
        assert_eq!(
            listen(address, 3, Duration::ZERO).unwrap_err().kind(),
            io::ErrorKind::AddrInUse
        );
    }

    #[test]
    fn space_is_counted_in_fragments_and_not_in_the_transfer_size() {
        let mut stats = file_system_of(&File::open("/").unwrap()).unwrap();
        assert!(stats.f_frsize > 0);
        stats.f_bsize = 1 << 20;
        stats.f_frsize = 4096;
        stats.f_blocks = 100;
        stats.f_bavail = 25;
        let space = Space::of(&stats);
        assert_eq!((space.total_bytes, space.free_bytes), (409_600, 102_400));
    }
}
