//! TCP on a core: accepting, reading into spare capacity, vectored writes, and moving a socket to
//! another core.

use std::future::Future;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::net::{TcpListener, TcpStream};

use super::IoFuture;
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

pub struct Listener {
    listener: Rc<TcpListener>,
    accepting: Option<IoFuture<Socket>>,
}

impl Listener {
    /// Takes a listener bound elsewhere: glommio's own `bind` would let two brokers share a port.
    pub fn adopt(listener: std::net::TcpListener) -> Self {
        // SAFETY: the descriptor is an open listening socket, and its ownership moves here.
        let listener = unsafe { TcpListener::from_raw_fd(listener.into_raw_fd()) };
        Self { listener: Rc::new(listener), accepting: None }
    }

    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        let accepting = self.accepting.get_or_insert_with(|| {
            let listener = self.listener.clone();
            Box::pin(async move {
                let stream = listener.accept().await?;
                stream.set_nodelay(true)?;
                limit_unsent(stream.as_raw_fd());
                Ok(Socket { tcp: Tcp { stream }, tls: None })
            })
        });
        let socket = ready!(Pin::new(accepting).poll(cx));
        self.accepting = None;
        Poll::Ready(socket)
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

    pub fn adopt(Detached { socket, tls }: Detached) -> Self {
        // SAFETY: the descriptor is an open stream socket, and its ownership moves here.
        Self { tcp: Tcp { stream: unsafe { TcpStream::from_raw_fd(socket.into_raw_fd()) } }, tls }
    }

    pub fn detach(self) -> io::Result<Detached> {
        // SAFETY: the stream keeps the descriptor open until this function returns.
        let socket =
            unsafe { BorrowedFd::borrow_raw(self.tcp.stream.as_raw_fd()) }.try_clone_to_owned()?;
        Ok(Detached { socket, tls: self.tls })
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.tcp.stream.peer_addr().ok()
    }

    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    /// The host and the port that the client has dialled. The host is a name only if it has given one for TLS.
    pub fn reached(&self) -> Option<(String, u16)> {
        let (own, name) = (
            self.tcp.stream.local_addr().ok()?,
            self.tls.as_ref().and_then(|tls| tls.server_name()),
        );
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
        Pin::new(&mut self.tcp.stream).poll_close(cx)
    }
}

pub(super) struct Tcp {
    stream: TcpStream,
}

impl Tcp {
    /// Appends to `buffer`, within its capacity, which must have room. Zero means the end.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        let spare = buffer.spare_capacity_mut();
        assert!(!spare.is_empty(), "a read of nothing looks like the end of the stream");
        // SAFETY: the slice is the vector's own allocation. An unbuffered glommio stream passes it
        // to recv(2) and never looks at its contents, so they need not be initialised.
        let spare =
            unsafe { std::slice::from_raw_parts_mut(spare.as_mut_ptr().cast(), spare.len()) };
        let size = ready!(Pin::new(&mut self.stream).poll_read(cx, spare))?;
        // SAFETY: the kernel has just written that many bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + size) };
        Poll::Ready(Ok(size))
    }

    /// Writes as much of `slices` as the socket takes. None of them may be empty.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // SAFETY: all zeros is a valid `msghdr`.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = slices.as_ptr().cast_mut().cast();
        message.msg_iovlen = slices.len().min(Socket::MAX_SLICES) as _;
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: `IoSlice` has the layout of `iovec`, and the slices outlive the call, which only
        // reads them.
        let sent = unsafe { libc::sendmsg(self.stream.as_raw_fd(), &message, flags) };
        if let Ok(sent) = usize::try_from(sent) {
            return Poll::Ready(Ok(sent));
        }
        match io::Error::last_os_error() {
            // glommio writes only one slice at a time, but it is what arms the wait.
            error if error.kind() == io::ErrorKind::WouldBlock => {
                Pin::new(&mut self.stream).poll_write(cx, &slices[0])
            }
            error => Poll::Ready(Err(error)),
        }
    }
}
