//! Runs one replica's openraft tasks, inside the poll of whoever owns the replica.
//!
//! A leader has about a dozen tasks, and glommio must see none of them. They run in the order in
//! which they were woken, and their time and random numbers come from the owner, so a seed repeats
//! exactly. Dropping the executor ends them all.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use crossbeam_queue::SegQueue;
use futures_util::future::{Either, LocalBoxFuture, Map, Select, select};
use futures_util::{FutureExt, task::noop_waker_ref};
use openraft::AsyncRuntime;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use slab::Slab;
use tokio::sync::oneshot;

use super::channels;

/// openraft sleeps for a microsecond to gather I/O completions. The clock stands still during a
/// poll, so it is moved forward for a sleep this short.
const SHORT_SLEEP_US: u64 = 2;
const LONG_SLEEP_US: u64 = 90_000;

thread_local! {
    static CURRENT: RefCell<Option<Rc<State>>> = const { RefCell::new(None) };
    static NOW_US: Cell<u64> = const { Cell::new(0) };
}

/// The tasks that have been woken. A helper thread that ends a disk operation may add one.
#[derive(Default)]
struct Ready {
    tasks: SegQueue<usize>,
    /// While this is set, the owner is bound to run the tasks, and so need not be woken.
    is_entered: AtomicBool,
    owner: AtomicWaker,
}

struct TaskWaker {
    task: usize,
    is_ready: AtomicBool,
    ready: Arc<Ready>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_ready.swap(true, Ordering::AcqRel) {
            self.ready.tasks.push(self.task);
            if !self.ready.is_entered.load(Ordering::SeqCst) {
                self.ready.owner.wake();
            }
        }
    }
}

struct Task {
    future: LocalBoxFuture<'static, ()>,
    state: Arc<TaskWaker>,
    waker: Waker,
}

struct State {
    /// A task's slot is empty while the task runs.
    tasks: RefCell<Slab<Option<Task>>>,
    ready: Arc<Ready>,
    /// By deadline, and then by a serial number. Each says whether it is for a long sleep.
    timers: RefCell<BTreeMap<(u64, u64), (Waker, bool)>>,
    timers_made: Cell<u64>,
    now_us: Cell<u64>,
    random: RefCell<fastrand::Rng>,
}

impl State {
    fn set_time(&self, now_us: u64) {
        self.now_us.set(self.now_us.get().max(now_us));
        NOW_US.set(self.now_us.get());
        while let Some(timer) = self
            .timers
            .borrow_mut()
            .first_entry()
            .filter(|timer| timer.key().0 <= self.now_us.get())
        {
            timer.remove().0.wake();
        }
    }

    fn deadline_us(&self) -> Option<u64> {
        self.timers.borrow().first_key_value().map(|((at_us, _), _)| *at_us)
    }
}

fn with_current<T>(work: impl FnOnce(&Rc<State>) -> T) -> T {
    CURRENT.with_borrow(|current| work(current.as_ref().expect("an executor has been entered")))
}

pub struct Executor(Rc<State>);

/// While this lives, the executor is the one that [`spawn`] and [`sleep`] use.
pub struct Entered {
    state: Rc<State>,
    previous: Option<Rc<State>>,
}

impl Executor {
    pub fn new(seed: u64) -> Self {
        Self(Rc::new(State {
            tasks: RefCell::default(),
            ready: Arc::default(),
            timers: RefCell::default(),
            timers_made: 0.into(),
            now_us: 0.into(),
            random: fastrand::Rng::with_seed(seed).into(),
        }))
    }

    /// Moves the clock to `now_us`. `owner` is woken when a task next becomes ready.
    pub fn enter(&self, owner: &Waker, now_us: u64) -> Entered {
        self.0.ready.is_entered.store(true, Ordering::SeqCst);
        self.0.ready.owner.register(owner);
        self.0.set_time(now_us);
        Entered { state: self.0.clone(), previous: CURRENT.replace(Some(self.0.clone())) }
    }

    /// Long sleeps are timeouts that nearly always turn out to be void. They may last until `slack_until_ms`,
    /// so that an idle core is not woken for each.
    pub fn deadline_ms(&self, slack_until_ms: u64) -> Option<u64> {
        let timers = self.0.timers.borrow();
        let first = |is_long| {
            timers
                .iter()
                .find(|(_, timer)| timer.1 == is_long)
                .map(|((at_us, _), _)| at_us.div_ceil(1000))
        };
        first(true).map(|at_ms| at_ms.max(slack_until_ms)).into_iter().chain(first(false)).min()
    }

    /// Drops every task.
    pub fn clear(&self) {
        let _entered = self.enter(noop_waker_ref(), 0);
        while !self.0.tasks.borrow().is_empty() {
            drop(self.0.tasks.take());
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Entered {
    /// Runs tasks until none is ready. Returns whether any has run.
    pub fn run(&self) -> bool {
        let (state, mut has_run) = (&self.state, false);
        loop {
            while let Some(key) = state.ready.tasks.pop() {
                let taken = state.tasks.borrow_mut().get_mut(key).and_then(Option::take);
                let Some(mut task) = taken else { continue };
                task.state.is_ready.swap(false, Ordering::AcqRel);
                match task.future.poll_unpin(&mut Context::from_waker(&task.waker)) {
                    Poll::Ready(()) => _ = state.tasks.borrow_mut().remove(key),
                    Poll::Pending => state.tasks.borrow_mut()[key] = Some(task),
                }
                has_run = true;
            }
            match state.deadline_us() {
                Some(at_us) if at_us <= state.now_us.get() + SHORT_SLEEP_US => {
                    state.set_time(at_us)
                }
                _ => return has_run,
            }
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.previous.take());
        let ready = &self.state.ready;
        ready.is_entered.store(false, Ordering::SeqCst);
        if !ready.tasks.is_empty() {
            ready.owner.wake();
        }
    }
}

pub fn spawn(future: impl Future<Output = ()> + 'static) {
    with_current(|state| {
        let mut tasks = state.tasks.borrow_mut();
        let (task, ready) = (tasks.vacant_key(), state.ready.clone());
        let state = Arc::new(TaskWaker { task, is_ready: false.into(), ready });
        state.wake_by_ref();
        tasks.insert(Some(Task { future: Box::pin(future), waker: state.clone().into(), state }));
    });
}

pub fn now_ms() -> u64 {
    NOW_US.get() / 1000
}

pub fn sleep(time_ms: u64) -> Sleep {
    Runtime::sleep(Duration::from_millis(time_ms))
}

/// A reading of the owner's steady clock, in microseconds. It is signed, because openraft subtracts
/// timeouts from the present, and the clock starts with the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(i64);

impl Instant {
    pub fn steady_ms(self) -> u64 {
        self.0.max(0) as u64 / 1000
    }
}

/// Rounds up. openraft adds a nanosecond to reach past a deadline, and would otherwise never find it passed.
fn micros(span: Duration) -> Option<i64> {
    span.as_nanos().div_ceil(1000).try_into().ok()
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(micros(span).unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(micros(span).unwrap_or(i64::MAX)))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, span: Duration) {
        *self = *self + span;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, span: Duration) {
        *self = *self - span;
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}

impl openraft::Instant for Instant {
    fn now() -> Self {
        Self(NOW_US.get() as i64)
    }

    fn checked_add(&self, span: Duration) -> Option<Self> {
        self.0.checked_add(micros(span)?).map(Self)
    }

    fn checked_sub(&self, span: Duration) -> Option<Self> {
        self.0.checked_sub(micros(span)?).map(Self)
    }
}

pub struct Sleep {
    at_us: u64,
    /// The executor that has the timer, and the timer's serial number.
    timer: Option<(Weak<State>, u64)>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if NOW_US.get() >= self.at_us {
            return Poll::Ready(());
        }
        with_current(|state| {
            let new =
                || (Rc::downgrade(state), state.timers_made.replace(state.timers_made.get() + 1));
            let serial = self.timer.get_or_insert_with(new).1;
            let mut timers = state.timers.borrow_mut();
            let is_long = self.at_us - NOW_US.get() > LONG_SLEEP_US;
            let (waker, _) =
                timers.entry((self.at_us, serial)).or_insert_with(|| (cx.waker().clone(), is_long));
            waker.clone_from(cx.waker());
        });
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some((state, serial)) = &self.timer
            && let Some(state) = state.upgrade()
        {
            state.timers.borrow_mut().remove(&(self.at_us, *serial));
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the time has run out")]
pub struct Elapsed;

type Race<F> = Select<Pin<Box<F>>, Sleep>;

/// The [`AsyncRuntime`] that openraft is built with. It uses the executor that has been entered.
#[derive(Debug)]
pub struct Runtime;

impl AsyncRuntime for Runtime {
    type JoinError = oneshot::error::RecvError;
    type JoinHandle<T: 'static> = oneshot::Receiver<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = Elapsed;
    type Timeout<R, F: Future<Output = R>> =
        Map<Race<F>, fn(<Race<F> as Future>::Output) -> Result<R, Elapsed>>;
    type ThreadLocalRng = SmallRng;
    type Mpsc = channels::Queues;
    type Watch = channels::Watches;
    type Oneshot = channels::Oneshots;
    type Mutex<T: 'static> = channels::Mutex<T>;

    fn spawn<T: Future + 'static>(future: T) -> Self::JoinHandle<T::Output> {
        let (sender, receiver) = oneshot::channel();
        spawn(future.map(|output| _ = sender.send(output)));
        receiver
    }

    fn sleep(span: Duration) -> Sleep {
        Self::sleep_until(<Instant as openraft::Instant>::now() + span)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        Sleep { at_us: deadline.0.max(0) as u64, timer: None }
    }

    fn timeout<R, F: Future<Output = R>>(span: Duration, future: F) -> Self::Timeout<R, F> {
        Self::timeout_at(<Instant as openraft::Instant>::now() + span, future)
    }

    fn timeout_at<R, F: Future<Output = R>>(deadline: Instant, future: F) -> Self::Timeout<R, F> {
        select(Box::pin(future), Self::sleep_until(deadline)).map(|first| match first {
            Either::Left((output, _)) => Ok(output),
            Either::Right(_) => Err(Elapsed),
        })
    }

    /// A panic is never caught: it ends the process.
    fn is_panic(_: &Self::JoinError) -> bool {
        false
    }

    fn thread_rng() -> SmallRng {
        SmallRng::seed_from_u64(with_current(|state| state.random.borrow_mut().u64(..)))
    }

    fn new(_threads: usize) -> Self {
        Self
    }

    /// Runs on an executor of its own, whose clock jumps to each deadline.
    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        let (executor, mut future) = (Executor::new(0), pin!(future));
        let entered = executor.enter(noop_waker_ref(), 0);
        loop {
            if let Poll::Ready(output) =
                future.poll_unpin(&mut Context::from_waker(noop_waker_ref()))
            {
                return output;
            }
            if !entered.run() {
                executor
                    .0
                    .set_time(executor.0.deadline_us().expect("the future waits for something"));
            }
        }
    }
}
