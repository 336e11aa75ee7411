//! The channels between one replica's openraft tasks, which all run on one thread. tokio's queue
//! and watch would take locks for every entry, and its watch wakes receivers in a random order.

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use openraft::async_runtime::{self as rt, RecvError, SendError, TryRecvError};
use tokio::sync::oneshot;

#[derive(Default)]
struct Waiters(RefCell<Vec<Waker>>);

impl Waiters {
    fn wait<T>(&self, cx: &Context<'_>) -> Poll<T> {
        let mut all = self.0.borrow_mut();
        if !all.iter().any(|known| known.will_wake(cx.waker())) {
            all.push(cx.waker().clone());
        }
        Poll::Pending
    }

    fn wake(&self) {
        self.0.borrow_mut().drain(..).for_each(Waker::wake);
    }
}

fn add(count: &Cell<usize>, change: isize) -> usize {
    count.set(count.get().wrapping_add_signed(change));
    count.get()
}

struct Queue<T> {
    items: RefCell<VecDeque<T>>,
    capacity: usize,
    senders: Cell<usize>,
    has_receiver: Cell<bool>,
    for_item: Waiters,
    for_room: Waiters,
}

pub struct Queues;
pub struct QueueSender<T>(Rc<Queue<T>>);
pub struct WeakQueueSender<T>(Rc<Queue<T>>);
pub struct QueueReceiver<T>(Rc<Queue<T>>);

impl rt::Mpsc for Queues {
    type Sender<T> = QueueSender<T>;
    type Receiver<T> = QueueReceiver<T>;
    type WeakSender<T> = WeakQueueSender<T>;

    fn channel<T>(capacity: usize) -> (QueueSender<T>, QueueReceiver<T>) {
        let queue = Rc::new(Queue {
            items: RefCell::default(),
            capacity: capacity.max(1),
            senders: 0.into(),
            has_receiver: true.into(),
            for_item: Waiters::default(),
            for_room: Waiters::default(),
        });
        (QueueSender::new(&queue), QueueReceiver(queue))
    }
}

impl<T> QueueSender<T> {
    fn new(queue: &Rc<Queue<T>>) -> Self {
        add(&queue.senders, 1);
        Self(queue.clone())
    }
}

impl<T> Clone for QueueSender<T> {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl<T> Drop for QueueSender<T> {
    fn drop(&mut self) {
        if add(&self.0.senders, -1) == 0 {
            self.0.for_item.wake();
        }
    }
}

impl<T> rt::MpscSender<Queues, T> for QueueSender<T> {
    async fn send(&self, item: T) -> Result<(), SendError<T>> {
        let queue = &self.0;
        let is_full = || queue.items.borrow().len() >= queue.capacity;
        poll_fn(|cx| if is_full() { queue.for_room.wait(cx) } else { Poll::Ready(()) }).await;
        if !queue.has_receiver.get() {
            return Err(SendError(item));
        }
        queue.items.borrow_mut().push_back(item);
        queue.for_item.wake();
        Ok(())
    }

    fn downgrade(&self) -> WeakQueueSender<T> {
        WeakQueueSender(self.0.clone())
    }
}

impl<T> Clone for WeakQueueSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> rt::MpscWeakSender<Queues, T> for WeakQueueSender<T> {
    fn upgrade(&self) -> Option<QueueSender<T>> {
        (self.0.senders.get() > 0).then(|| QueueSender::new(&self.0))
    }
}

impl<T> rt::MpscReceiver<T> for QueueReceiver<T> {
    fn recv(&mut self) -> impl Future<Output = Option<T>> {
        poll_fn(|cx| match self.try_recv() {
            Err(TryRecvError::Empty) => self.0.for_item.wait(cx),
            outcome => Poll::Ready(outcome.ok()),
        })
    }

    fn try_recv(&mut self) -> Result<T, TryRecvError> {
        let item = self.0.items.borrow_mut().pop_front();
        match item {
            Some(item) => {
                self.0.for_room.wake();
                Ok(item)
            }
            None if self.0.senders.get() == 0 => Err(TryRecvError::Disconnected),
            None => Err(TryRecvError::Empty),
        }
    }
}

impl<T> Drop for QueueReceiver<T> {
    fn drop(&mut self) {
        self.0.has_receiver.set(false);
        drop(self.0.items.take());
        self.0.for_room.wake();
    }
}

struct Watched<T> {
    value: RefCell<T>,
    version: Cell<u64>,
    senders: Cell<usize>,
    waiters: Waiters,
}

pub struct Watches;
pub struct WatchSender<T>(Rc<Watched<T>>);

pub struct WatchReceiver<T> {
    watched: Rc<Watched<T>>,
    seen: u64,
}

impl rt::Watch for Watches {
    type Sender<T> = WatchSender<T>;
    type Receiver<T> = WatchReceiver<T>;
    type Ref<'a, T: 'a> = Ref<'a, T>;

    fn channel<T>(value: T) -> (WatchSender<T>, WatchReceiver<T>) {
        let (value, waiters) = (value.into(), Waiters::default());
        let watched = Rc::new(Watched { value, version: 0.into(), senders: 1.into(), waiters });
        (WatchSender(watched.clone()), WatchReceiver { watched, seen: 0 })
    }
}

impl<T> Clone for WatchSender<T> {
    fn clone(&self) -> Self {
        add(&self.0.senders, 1);
        Self(self.0.clone())
    }
}

impl<T> Drop for WatchSender<T> {
    fn drop(&mut self) {
        if add(&self.0.senders, -1) == 0 {
            self.0.waiters.wake();
        }
    }
}

impl<T> rt::WatchSender<Watches, T> for WatchSender<T> {
    fn send(&self, value: T) -> Result<(), rt::watch::SendError<T>> {
        if Rc::strong_count(&self.0) == self.0.senders.get() {
            return Err(rt::watch::SendError(value));
        }
        self.send_if_modified(|current| {
            *current = value;
            true
        });
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        let is_modified = modify(&mut self.0.value.borrow_mut());
        if is_modified {
            self.0.version.set(self.0.version.get() + 1);
            self.0.waiters.wake();
        }
        is_modified
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.0.value.borrow()
    }

    fn subscribe(&self) -> WatchReceiver<T> {
        WatchReceiver { watched: self.0.clone(), seen: self.0.version.get() }
    }
}

impl<T> Clone for WatchReceiver<T> {
    fn clone(&self) -> Self {
        Self { watched: self.watched.clone(), seen: self.seen }
    }
}

impl<T> rt::WatchReceiver<Watches, T> for WatchReceiver<T> {
    fn changed(&mut self) -> impl Future<Output = Result<(), RecvError>> {
        poll_fn(|cx| {
            let watched = &self.watched;
            if std::mem::replace(&mut self.seen, watched.version.get()) != self.seen {
                Poll::Ready(Ok(()))
            } else if watched.senders.get() == 0 {
                Poll::Ready(Err(RecvError(())))
            } else {
                watched.waiters.wait(cx)
            }
        })
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.watched.value.borrow()
    }

    fn borrow_and_update(&mut self) -> Ref<'_, T> {
        self.seen = self.watched.version.get();
        self.watched.value.borrow()
    }
}

pub struct Oneshots;
pub struct OneshotSender<T>(oneshot::Sender<T>);

impl rt::Oneshot for Oneshots {
    type Sender<T> = OneshotSender<T>;
    type Receiver<T> = oneshot::Receiver<T>;
    type ReceiverError = oneshot::error::RecvError;

    fn channel<T>() -> (OneshotSender<T>, oneshot::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        (OneshotSender(sender), receiver)
    }
}

impl<T> rt::OneshotSender<T> for OneshotSender<T> {
    fn send(self, value: T) -> Result<(), T> {
        self.0.send(value)
    }
}

pub struct Mutex<T>(futures_util::lock::Mutex<T>);

impl<T: 'static> rt::Mutex<T> for Mutex<T> {
    type Guard<'a> = futures_util::lock::MutexGuard<'a, T>;

    fn new(value: T) -> Self {
        Self(value.into())
    }

    fn lock(&self) -> impl Future<Output = Self::Guard<'_>> {
        self.0.lock()
    }
}
