//! A core's connections, with or without TLS: accepting them, and moving one to another core.

use std::future::Future;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use glommio::net::TcpListener;

use super::IoFuture;
use super::epoll::{self, Direction, Watched};
use super::tcp::Tcp;
use super::tls::Tls;

/// The kernel would otherwise take 4 MiB for each client that has stopped reading, outside every budget.
const MAX_UNSENT_BYTES: libc::c_int = 512 << 10;

/// What is in flight is not limited, so a long path still fills. A failure costs only memory.
fn limit_unsent(socket: RawFd) {
    let (value, size) = (MAX_UNSENT_BYTES, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the option takes an int, and `value` outlives the call.
    unsafe {
        libc::setsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const value).cast(),
            size,
        )
    };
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

/// A socket on its way to a core.
pub struct Detached {
    socket: OwnedFd,
    tls: Option<Box<Tls>>,
}

impl Detached {
    /// For one whose handshake has just ended.
    pub fn secured(socket: std::net::TcpStream, session: rustls::ServerConnection) -> Self {
        limit_unsent(socket.as_raw_fd());
        Self { socket: socket.into(), tls: Some(Tls::new(session)) }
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

    pub fn peer(&self) -> Option<SocketAddr> {
        self.tcp.peer_address()
    }

    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    /// The host and the port that the client has dialled. The host is a name only if it has given one for TLS.
    pub fn reached(&self) -> Option<(String, u16)> {
        let (own, name) =
            (self.tcp.own_address()?, self.tls.as_ref().and_then(|tls| tls.server_name()));
        Some((name.map_or_else(|| own.ip().to_canonical().to_string(), str::to_owned), own.port()))
    }

    /// Appends to `buffer`, within its capacity, which must have room. Zero means the end.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        match &mut self.tls {
            None => self.tcp.poll_read(cx, buffer),
            Some(tls) => tls.poll_read(&mut self.tcp, cx, buffer),
        }
    }

    /// Takes as much of `slices` as it can. None of them may be empty. Follow it with [`Socket::poll_flush`].
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match &mut self.tls {
            None => self.tcp.poll_write(cx, slices),
            Some(tls) => tls.poll_write(&mut self.tcp, cx, slices),
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tls.as_mut().map_or(Poll::Ready(Ok(())), |tls| tls.poll_flush(&mut self.tcp, cx))
    }

    /// Tells the peer that nothing more will come, while still reading what it sends.
    pub fn finish_writing(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tls.iter_mut().for_each(|tls| tls.say_goodbye());
        ready!(self.poll_flush(cx))?;
        self.tcp.finish_writing(cx)
    }
}
