//! A core's executor, which is pinned to a CPU and runs one task, and the ticker thread that drives
//! its deadlines.
//!
//! glommio 0.9.0 can park an executor whose task is runnable. This happens when a completion with
//! no waiter lands on the latency ring just after a poll, which a short preempt timer often causes.
//! So the preempt timer stays long, the task yields to the reactor explicitly, and the ticker
//! thread wakes any task that has been runnable for a whole tick without running.

use std::future::{Future, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use glommio::timer::Timer;
use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};

use super::local_disk::FILE_THREADS;
use super::{clock, epoll, host, lent_buffer, sysfs};
use crate::types::lock;

/// The resolution of every deadline on a core, and the longest that a lost wake-up goes unnoticed.
const TICK: Duration = Duration::from_millis(10);

/// Forwards every wake-up to the glommio task. glommio panics when a task has over 32,767 wakers or
/// queued wakes, and this indirection leaves it only one.
#[derive(Default)]
struct Signal {
    task: AtomicWaker,
    /// A copy of the task's waker, used when `task` has been consumed and the executor slept
    /// anyway.
    spare: Mutex<Option<Waker>>,
    runnable: AtomicBool,
    /// The task has yielded, and the reactor has not had its turn yet.
    yielding: AtomicBool,
    /// Odd while the task runs.
    polls: AtomicU64,
    deadline_ms: AtomicU64,
    rescues: AtomicU64,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.runnable.swap(true, Ordering::AcqRel) {
            self.task.wake();
        }
    }
}

/// A waker that only the reactor wakes, which shows that the reactor has run.
struct ReactorTurn(Arc<Signal>);

impl Wake for ReactorTurn {
    fn wake(self: Arc<Self>) {
        self.0.yielding.store(false, Ordering::Relaxed);
        self.0.wake_by_ref();
    }
}

impl Signal {
    fn set_spare(&self, waker: Option<Waker>) {
        *lock(&self.spare) = waker;
    }

    /// `stuck_at` is the poll count at which the last tick saw the task waiting to run.
    fn tick(self: &Arc<Self>, stuck_at: &mut Option<u64>, now_ms: u64) {
        let polls = self.polls.load(Ordering::Acquire);
        let waiting = polls.is_multiple_of(2) && self.runnable.load(Ordering::Acquire);
        if waiting && *stuck_at == Some(polls) {
            self.rescues.fetch_add(1, Ordering::Relaxed);
            if let Some(waker) = &*lock(&self.spare) {
                waker.wake_by_ref();
            }
            *stuck_at = None;
        } else {
            *stuck_at = waiting.then_some(polls);
        }
        if self.deadline_ms.load(Ordering::Relaxed) <= now_ms {
            self.wake_by_ref();
        }
    }
}

/// How the cores wait for their sockets and their disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Uring,
    /// epoll, and helper threads for the files.
    Portable,
}

impl Io {
    pub fn name(self) -> &'static str {
        ["uring", "portable"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct CoreOptions {
    pub io: Io,
    pub name: String,
    /// `None` leaves the thread unpinned.
    pub cpu: Option<usize>,
    /// How long to poll for more work before sleeping.
    pub spin: Duration,
}

/// What a core's task may ask of its executor.
pub struct CoreContext {
    signal: Arc<Signal>,
    /// The timer used to yield to the reactor, and its waker. Present only on io_uring.
    turn: Option<(Timer, Waker)>,
}

impl CoreContext {
    /// Schedules the next poll of the task for after queued I/O is submitted and completions are
    /// collected, and no sooner. A plain wake is not enough: glommio reruns a runnable task without
    /// checking its rings.
    pub fn yield_to_reactor(&mut self) {
        let Some((timer, reactor_turn)) = &mut self.turn else { return self.signal.wake_by_ref() };
        // A timer that is already due does not register its waker, so register first.
        timer.reset(Duration::from_secs(3600));
        let registered = Pin::new(&mut *timer).poll(&mut Context::from_waker(reactor_turn));
        assert!(registered.is_pending());
        timer.reset(Duration::ZERO);
        self.signal.yielding.store(true, Ordering::Relaxed);
    }

    /// Schedules a poll of the task at the first tick at or after `steady_ms`, replacing any
    /// earlier request.
    pub fn wake_at(&self, steady_ms: u64) {
        self.signal.deadline_ms.store(steady_ms, Ordering::Relaxed);
    }

    /// How often the task was found runnable for a whole tick. Each is a latency spike.
    pub fn rescues(&self) -> u64 {
        self.signal.rescues.load(Ordering::Relaxed)
    }
}

type Watched = Mutex<Vec<(Arc<Signal>, Option<u64>)>>;

/// Starts cores and wakes them at their deadlines. The ticker thread exits once the `Ticker` is
/// dropped and all its cores have exited.
pub struct Ticker {
    watched: Arc<Watched>,
}

impl Ticker {
    /// Starts the thread, unless the process has one already.
    pub fn start() -> io::Result<Self> {
        static RUNNING: Mutex<Weak<Watched>> = Mutex::new(Weak::new());
        let mut running = lock(&RUNNING);
        if let Some(watched) = running.upgrade() {
            return Ok(Self { watched });
        }
        let watched = Arc::new(Watched::default());
        *running = Arc::downgrade(&watched);
        let weak = running.clone();
        thread::Builder::new().name("ticker".into()).spawn(move || {
            while let Some(watched) = weak.upgrade() {
                let now_ms = clock::steady_ms();
                let mut cores = lock(&watched);
                cores.retain(|(signal, _)| Arc::strong_count(signal) > 1);
                cores.iter_mut().for_each(|(signal, stuck_at)| signal.tick(stuck_at, now_ms));
                drop(cores);
                thread::sleep(TICK);
            }
        })?;
        Ok(Self { watched })
    }

    /// Runs the future that `task` makes on a new executor, on a new thread pinned to one CPU.
    pub fn spawn_core<F: Future<Output = ()> + 'static>(
        &self,
        options: CoreOptions,
        task: impl FnOnce(CoreContext) -> F + Send + 'static,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        let signal = Arc::new(Signal { deadline_ms: u64::MAX.into(), ..Signal::default() });
        let watched = self.watched.clone();
        lock(&watched).push((signal.clone(), None));
        thread::Builder::new().name(options.name.clone()).spawn(move || {
            let _keeps_the_ticker_running = watched;
            options.cpu.map(host::pin_to).transpose()?;
            if options.io == Io::Portable {
                return epoll::run(options.spin, run_task(signal, task));
            }
            // The registered pool is kept at its minimum: it counts against the locked-memory
            // limit, three times over, and pinning pages for each write costs little.
            let executor = LocalExecutorBuilder::new(placement(&options))
                .io_memory(0)
                // These threads inherit the core's CPU.
                .blocking_thread_pool_placement(PoolPlacement::Unbound(FILE_THREADS))
                .spin_before_park(options.spin)
                .make()?;
            executor.run(run_task(signal, task));
            Ok(())
        })
    }
}

/// Chooses glommio's placement. The thread is already pinned, but glommio spins only if it pins the
/// thread itself, and for that it needs `/sys`.
fn placement(options: &CoreOptions) -> Placement {
    let Some(cpu) = options.cpu else { return Placement::Unbound };
    if sysfs::describes_cpu(cpu) {
        return Placement::Fixed(cpu);
    }
    if !options.spin.is_zero() {
        tracing::warn!(
            "`spin` has no effect, since /sys does not describe CPU {cpu}; mount /sys, or use --io portable"
        );
    }
    Placement::Unbound
}

async fn run_task<F: Future<Output = ()>>(
    signal: Arc<Signal>,
    task: impl FnOnce(CoreContext) -> F,
) {
    let turn = || (Timer::new(Duration::ZERO), Arc::new(ReactorTurn(signal.clone())).into());
    let context = CoreContext { signal: signal.clone(), turn: (!epoll::is_current()).then(turn) };
    let mut task = pin!(task(context));
    let waker = Waker::from(signal.clone());
    signal.set_spare(Some(poll_fn(|cx| cx.waker().clone().into()).await));
    poll_fn(|cx| {
        signal.polls.fetch_add(1, Ordering::AcqRel);
        signal.task.register(cx.waker());
        signal.runnable.swap(false, Ordering::AcqRel);
        lent_buffer::free_returned();
        let poll = match signal.yielding.load(Ordering::Relaxed) {
            true => Poll::Pending,
            false => task.as_mut().poll(&mut Context::from_waker(&waker)),
        };
        signal.polls.fetch_add(1, Ordering::AcqRel);
        poll
    })
    .await;
    // glommio's wakers must not outlive their executor.
    signal.set_spare(None);
    signal.task.take();
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::runtime::{Inbox, host};

    fn options(io: Io) -> CoreOptions {
        CoreOptions {
            io,
            name: "test".into(),
            cpu: Some(host::allowed_cpus().unwrap()[0]),
            spin: Duration::ZERO,
        }
    }

    /// A wake-up gets lost when wake-ups from other threads race with the executor's own.
    #[test]
    fn no_wake_up_is_lost_under_stress() {
        [Io::Uring, Io::Portable].into_iter().for_each(pass_to_and_fro);
    }

    fn pass_to_and_fro(io: Io) {
        const ROUNDS: u32 = 100_000;
        let ticker = Ticker::start().unwrap();
        let inboxes = [(); 2].map(|()| Arc::new(Inbox::<u32>::default()));
        let (finished, done) = mpsc::channel();
        let cpus = host::allowed_cpus().unwrap();
        for side in 0..2 {
            let (mine, other) = (inboxes[side].clone(), inboxes[1 - side].clone());
            let finished = finished.clone();
            let options = CoreOptions { cpu: Some(cpus[side % cpus.len()]), ..options(io) };
            let task = move |mut core: CoreContext| {
                poll_fn(move |cx| {
                    mine.register(cx.waker());
                    while let Some(round) = mine.pop() {
                        other.push(round + 1);
                        if round >= ROUNDS {
                            finished.send(()).unwrap();
                            return Poll::Ready(());
                        }
                        if round % 3 == 0 {
                            core.yield_to_reactor();
                        }
                    }
                    Poll::Pending
                })
            };
            ticker.spawn_core(options, task).unwrap();
        }
        inboxes[0].push(0);
        for _ in 0..2 {
            done.recv_timeout(Duration::from_secs(120)).expect("a core slept for good");
        }
    }

    #[test]
    fn a_task_that_was_woken_in_vain_is_rescued_and_counted() {
        let ticker = Ticker::start().unwrap();
        let (report, rescues) = mpsc::channel();
        let task = move |core: CoreContext| {
            let mut slept = false;
            poll_fn(move |_| {
                if std::mem::replace(&mut slept, true) {
                    report.send(core.rescues()).unwrap();
                    return Poll::Ready(());
                }
                // The state that the fault leaves behind: marked runnable, and never scheduled.
                core.signal.runnable.store(true, Ordering::Release);
                Poll::Pending
            })
        };
        ticker.spawn_core(options(Io::Uring), task).unwrap();
        assert!(rescues.recv_timeout(Duration::from_secs(30)).unwrap() >= 1);
    }
}
