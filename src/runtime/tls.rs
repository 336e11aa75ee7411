//! TLS on a core's socket, once the handshake has been made elsewhere.

use std::io::{self, BufRead, IoSlice, Write};
use std::task::{Context, Poll, ready};

use rustls::Connection;

use super::tcp::Tcp;

/// rustls asks for 4 KiB at a time, so it is fed from a larger read.
const READ_BYTES: usize = 64 << 10;

pub struct Tls {
    session: Connection,
    /// Bytes read from the socket. Those from `fed` on have not been passed to the session. The
    /// buffer is freed when the socket has no more data.
    incoming: Vec<u8>,
    fed: usize,
}

impl Tls {
    pub fn new(session: Connection) -> Box<Self> {
        Box::new(Self { session, incoming: Vec::new(), fed: 0 })
    }

    pub(super) fn poll_read(
        &mut self,
        tcp: &mut Tcp,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        let (before, room) = (buffer.len(), buffer.capacity() - buffer.len());
        while buffer.len() < buffer.capacity() {
            let mut reader = self.session.reader();
            match reader.fill_buf() {
                Ok([]) => break,
                Ok(plain) => {
                    let size = plain.len().min(buffer.capacity() - buffer.len());
                    buffer.extend_from_slice(&plain[..size]);
                    reader.consume(size);
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Poll::Ready(Err(error));
                }
                Err(_) if self.fed < self.incoming.len() => {
                    self.fed += self.session.read_tls(&mut &self.incoming[self.fed..])?;
                    self.session.process_new_packets().map_err(io::Error::other)?;
                }
                Err(_) if buffer.len() > before => break,
                Err(_) => {
                    self.incoming.clear();
                    self.incoming.reserve_exact(READ_BYTES.min(2 * room + 4096));
                    self.fed = 0;
                    let read = tcp.poll_read(cx, &mut self.incoming);
                    if read.is_pending() {
                        self.incoming = Vec::new();
                    }
                    // Frames carry their own lengths, so an EOF without `close_notify` cannot
                    // truncate a frame undetected.
                    if ready!(read)? == 0 {
                        break;
                    }
                }
            }
        }
        Poll::Ready(Ok(buffer.len() - before))
    }

    pub(super) fn poll_write(
        &mut self,
        tcp: &mut Tcp,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(tcp, cx))?;
        Poll::Ready(self.session.writer().write_vectored(slices))
    }

    /// The bytes read from the socket but not yet returned to the caller, excluding any partial
    /// record that the session holds.
    pub(super) fn unread_bytes(&mut self) -> usize {
        let decrypted = self.session.process_new_packets();
        self.incoming.len().saturating_sub(self.fed)
            + decrypted.map_or(0, |state| state.plaintext_bytes_to_read())
    }

    pub(super) fn server_name(&self) -> Option<&str> {
        if let Connection::Server(session) = &self.session { session.server_name() } else { None }
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.session.wants_write()
    }

    pub(super) fn poll_flush(
        &mut self,
        tcp: &mut Tcp,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.session.wants_write() {
            match self.session.write_tls(&mut Blocking(tcp, cx)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                written => _ = written?,
            }
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn say_goodbye(&mut self) {
        self.session.send_close_notify();
    }
}

/// Adapts the socket to the `Write` trait that rustls needs, turning `Pending` into `WouldBlock`.
struct Blocking<'a, 'b>(&'a mut Tcp, &'a mut Context<'b>);

impl Write for Blocking<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.0.poll_write(self.1, slices) {
            Poll::Ready(written) => written,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
