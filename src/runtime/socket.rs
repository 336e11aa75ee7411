//! A core's connections, with or without TLS: accepting them, and moving one to another core.

use std::future::Future;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use glommio::net::TcpListener;

use super::epoll::{self, Direction, Watched};
use super::tcp::Tcp;
use super::tls::Tls;
use super::{IoFuture, Stream};

/// Limits unsent data. The kernel would otherwise buffer 4 MiB for each client that has stopped
/// reading, outside every memory budget.
const MAX_UNSENT_BYTES: libc::c_int = 512 << 10;

/// How much of an incomplete record a TLS session can hold before it can decrypt the record.
const TLS_RECORD_BYTES: usize = 17 << 10;
/// The kernel calls a socket readable once its buffer is nearly full, so the buffer is made this
/// much larger.
const GATHERING_SLACK_BYTES: usize = 256 << 10;

/// Sets a tuning option and ignores failure, which costs only memory or time.
fn tune(socket: RawFd, level: libc::c_int, option: libc::c_int, value: libc::c_int) {
    let size = size_of::<libc::c_int>() as libc::socklen_t;
    // SAFETY: each of those options takes an int, and `value` outlives the call.
    unsafe { libc::setsockopt(socket, level, option, (&raw const value).cast(), size) };
}

/// Limits unsent bytes only. Bytes in flight are not limited, so a high-latency link can still be
/// filled.
fn limit_unsent(socket: RawFd) {
    tune(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES);
}

/// What the kernel says of a socket that is not being read.
#[derive(Clone, Copy)]
pub struct SocketState {
    /// Whether the socket has the bytes that [`Stream::gather`] asked for, or its buffer is full.
    pub is_readable: bool,
    /// The peer has closed or reset the connection.
    pub has_hung_up: bool,
}

pub struct Listener(Accepting);

enum Accepting {
    Uring(Rc<TcpListener>, Option<IoFuture<Tcp>>),
    Epoll(Watched<std::net::TcpListener>),
}

impl Listener {
    /// Takes a listener bound elsewhere: glommio's own `bind` would let two brokers share a port.
    pub fn adopt(listener: std::net::TcpListener) -> io::Result<Self> {
        if epoll::is_current() {
            listener.set_nonblocking(true)?;
            return Ok(Self(Accepting::Epoll(Watched::new(listener)?)));
        }
        // SAFETY: the descriptor is an open listening socket, and its ownership moves here.
        let listener = unsafe { TcpListener::from_raw_fd(listener.into_raw_fd()) };
        Ok(Self(Accepting::Uring(Rc::new(listener), None)))
    }

    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        let tcp = match &mut self.0 {
            Accepting::Epoll(watched) => {
                let (stream, _) =
                    ready!(watched.or_wait(Direction::Read, cx, watched.socket.accept()))?;
                stream.set_nodelay(true)?;
                Tcp::adopt(stream.into())?
            }
            Accepting::Uring(listener, pending) => {
                let accepting = pending.get_or_insert_with(|| {
                    let listener = listener.clone();
                    Box::pin(async move {
                        let stream = listener.accept().await?;
                        stream.set_nodelay(true)?;
                        Ok(Tcp::Uring(stream))
                    })
                });
                let accepted = ready!(Pin::new(accepting).poll(cx));
                *pending = None;
                accepted?
            }
        };
        limit_unsent(tcp.as_raw_fd());
        Poll::Ready(Ok(Socket { tcp, tls: None }))
    }
}

/// A socket that is being handed to a core.
pub struct Detached {
    socket: OwnedFd,
    tls: Option<Box<Tls>>,
}

impl Detached {
    /// Wraps a socket whose TLS handshake has just completed.
    pub fn secured(socket: std::net::TcpStream, session: impl Into<rustls::Connection>) -> Self {
        limit_unsent(socket.as_raw_fd());
        Self { socket: socket.into(), tls: Some(Tls::new(session.into())) }
    }
}

pub struct Socket {
    tcp: Tcp,
    tls: Option<Box<Tls>>,
}

impl Socket {
    /// The kernel's limit on the slices of one write.
    pub const MAX_SLICES: usize = 1024;

    pub fn adopt(Detached { socket, tls }: Detached) -> io::Result<Self> {
        Ok(Self { tcp: Tcp::adopt(socket)?, tls })
    }

    pub fn detach(self) -> io::Result<Detached> {
        // SAFETY: the stream keeps the descriptor open until this function returns.
        let socket =
            unsafe { BorrowedFd::borrow_raw(self.tcp.as_raw_fd()) }.try_clone_to_owned()?;
        Ok(Detached { socket, tls: self.tls })
    }

    fn set_low_water_mark(&self, size_bytes: usize) {
        tune(self.tcp.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, size_bytes as libc::c_int);
    }

    /// Returns each socket's state without waiting. If the call fails, every flag is false.
    pub fn states<'a>(sockets: impl Iterator<Item = &'a Self>) -> Vec<SocketState> {
        let events = libc::POLLIN | libc::POLLRDHUP;
        let request =
            |socket: &Self| libc::pollfd { fd: socket.tcp.as_raw_fd(), events, revents: 0 };
        let mut requests = Vec::from_iter(sockets.map(request));
        if !requests.is_empty() {
            // SAFETY: the call is given that many valid `pollfd`s.
            unsafe { libc::poll(requests.as_mut_ptr(), requests.len() as libc::nfds_t, 0) };
        }
        let state = |request: &libc::pollfd| SocketState {
            is_readable: request.revents & libc::POLLIN != 0,
            has_hung_up: request.revents & (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) != 0,
        };
        requests.iter().map(state).collect()
    }
}

impl Stream for Socket {
    fn peer(&self) -> Option<SocketAddr> {
        self.tcp.peer_address()
    }

    fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    fn reached(&self) -> Option<(String, u16)> {
        let own = self.tcp.own_address()?;
        let name = self.tls.as_ref().and_then(|tls| tls.server_name());
        Some((name.map_or_else(|| own.ip().to_canonical().to_string(), str::to_owned), own.port()))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        match &mut self.tls {
            None => self.tcp.poll_read(cx, buffer),
            Some(tls) => tls.poll_read(&mut self.tcp, cx, buffer),
        }
    }

    fn waiting_bytes(&self) -> usize {
        let mut count: libc::c_int = 0;
        // SAFETY: the request writes one int. If it fails, the count stays zero.
        unsafe { libc::ioctl(self.tcp.as_raw_fd(), libc::FIONREAD, &raw mut count) };
        count as usize
    }

    fn missing_on_wire(&mut self, wanted_bytes: usize) -> usize {
        let held_bytes = self.tls.as_mut().map_or(0, |tls| tls.unread_bytes() + TLS_RECORD_BYTES);
        wanted_bytes.saturating_sub(held_bytes)
    }

    fn gather(&self, size_bytes: usize) {
        self.set_low_water_mark(size_bytes + GATHERING_SLACK_BYTES);
        self.set_low_water_mark(size_bytes);
        // Only a read makes the kernel advertise the larger window to the peer.
        let (mut byte, flags) = (0u8, libc::MSG_PEEK | libc::MSG_DONTWAIT);
        // SAFETY: the call writes no more than the one byte.
        unsafe { libc::recv(self.tcp.as_raw_fd(), (&raw mut byte).cast(), 1, flags) };
    }

    fn end_gathering(&self) {
        self.set_low_water_mark(1);
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match &mut self.tls {
            None => self.tcp.poll_write(cx, slices),
            Some(tls) => tls.poll_write(&mut self.tcp, cx, slices),
        }
    }

    fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tls.as_mut().map_or(Poll::Ready(Ok(())), |tls| tls.poll_flush(&mut self.tcp, cx))
    }

    fn finish_writing(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tls.iter_mut().for_each(|tls| tls.say_goodbye());
        ready!(self.poll_flush(cx))?;
        self.tcp.finish_writing(cx)
    }
}
