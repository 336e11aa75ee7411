//! Connections between the brokers of a cluster. Many questions share one, each with its number.
//!
//! Whoever connects proves that it has the cluster's secret, which does not cross the wire. Nothing is encrypted.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::{hmac, rand};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::budgets::Ledger;
use super::{decode, encode};
use crate::control::Admin;
use crate::model::roster::{Member, PEER, Roster};
use crate::model::{ErrorCode, Refusal, lock};

const GREETING_TIME: Duration = Duration::from_secs(2);
const ANSWER_TIME: Duration = Duration::from_secs(20);
const MAX_STRANGERS: usize = 64;
/// On one connection.
const MAX_QUESTIONS: usize = 4096;
const MAX_FRAME_BYTES: u32 = 1 << 30;

/// `tag` is the asker's revision of the catalog, and in an answer 1 for a refusal.
struct Frame {
    number: u64,
    tag: u64,
    body: Vec<u8>,
}

#[derive(Default)]
struct Waiting {
    last_number: u64,
    replies: HashMap<u64, oneshot::Sender<Frame>>,
}

struct Link {
    out: mpsc::Sender<Frame>,
    waiting: Arc<Mutex<Waiting>>,
    task: JoinHandle<()>,
}

type Slot = tokio::sync::Mutex<Option<Arc<Link>>>;

pub struct Peers {
    listener: TcpListener,
    key: hmac::Key,
    /// By member.
    links: Mutex<HashMap<u32, Arc<Slot>>>,
    pub(super) following: tokio::sync::Mutex<()>,
    pub(super) ledger: Ledger,
}

async fn read_frame(socket: &mut BufReader<OwnedReadHalf>) -> io::Result<Frame> {
    let (size_bytes, number, tag) =
        (socket.read_u32_le().await?, socket.read_u64_le().await?, socket.read_u64_le().await?);
    if size_bytes > MAX_FRAME_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; size_bytes as usize];
    socket.read_exact(&mut body).await.map(|_| Frame { number, tag, body })
}

async fn write_frames(socket: OwnedWriteHalf, mut frames: mpsc::Receiver<Frame>) -> io::Result<()> {
    let mut socket = tokio::io::BufWriter::new(socket);
    while let Some(Frame { number, tag, body }) = frames.recv().await {
        socket.write_u32_le(body.len() as u32).await?;
        socket.write_u64_le(number).await?;
        socket.write_u64_le(tag).await?;
        socket.write_all(&body).await?;
        if frames.is_empty() {
            socket.flush().await?;
        }
    }
    Ok(())
}

/// With the member's number, so that a proof is good for no other broker.
fn challenge(nonce: &[u8; 32], member: u32) -> Vec<u8> {
    [&nonce[..], &member.to_le_bytes()].concat()
}

impl Link {
    fn start(socket: TcpStream) -> Self {
        let ((reader, writer), (out, frames)) = (socket.into_split(), mpsc::channel(MAX_QUESTIONS));
        let waiting = Arc::<Mutex<Waiting>>::default();
        let theirs = waiting.clone();
        let task = tokio::spawn(async move {
            let read = async {
                let mut reader = BufReader::new(reader);
                while let Ok(frame) = read_frame(&mut reader).await {
                    _ = lock(&theirs).replies.remove(&frame.number).map(|reply| reply.send(frame));
                }
            };
            tokio::select! { () = read => {}, _ = write_frames(writer, frames) => {} }
            lock(&theirs).replies.clear();
        });
        Self { out, waiting, task }
    }

    fn cut(&self) {
        self.task.abort();
        lock(&self.waiting).replies.clear();
    }
}

impl Peers {
    pub fn new(listener: TcpListener, secret: &[u8]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        Self {
            listener,
            key,
            links: Mutex::default(),
            following: Default::default(),
            ledger: Ledger::default(),
        }
    }

    async fn connect(&self, member: &Member) -> io::Result<Arc<Link>> {
        let slot = lock(&self.links).entry(member.number).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| !link.out.is_closed()) {
            return Ok(link.clone());
        }
        let mut socket =
            TcpStream::connect(member.addresses.get(PEER).ok_or(io::ErrorKind::NotFound)?).await?;
        let mut nonce = [0; 32];
        socket.set_nodelay(true)?;
        socket.read_exact(&mut nonce).await?;
        socket.write_all(hmac::sign(&self.key, &challenge(&nonce, member.number)).as_ref()).await?;
        socket.read_u8().await?;
        Ok(slot.insert(Link::start(socket).into()).clone())
    }

    pub(super) async fn ask(
        &self,
        member: &Member,
        revision: u64,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, Refusal> {
        let address = member.addresses.get(PEER).map_or("", String::as_str);
        let connected = timeout(GREETING_TIME, self.connect(member))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let link = connected.map_err(|error| {
            Refusal::new(
                ErrorCode::Unavailable,
                format!("cannot reach the broker at {address}: {error}; try again"),
            )
        })?;

        let (reply, answer) = oneshot::channel();
        let number = {
            let Waiting { last_number, replies } = &mut *lock(&link.waiting);
            if replies.len() == replies.capacity() {
                replies.retain(|_, reply| !reply.is_closed());
            }
            *last_number += 1;
            replies.insert(*last_number, reply);
            *last_number
        };
        let exchange = async {
            link.out.send(Frame { number, tag: revision, body }).await.ok()?;
            answer.await.ok()
        };
        match timeout(ANSWER_TIME, exchange).await {
            Ok(Some(Frame { tag: 0, body, .. })) => Ok(body),
            Ok(Some(Frame { body, .. })) => Err(decode(&body)?),
            _ => {
                link.cut();
                Err(Refusal::new(
                    ErrorCode::OutcomeUnknown,
                    format!(
                        "the broker at {address} has not answered, and may or may not have acted"
                    ),
                ))
            }
        }
    }

    /// Nobody waits for a broker that has left.
    pub(super) fn forget_strangers(&self, roster: &Roster) {
        for (_, slot) in lock(&self.links)
            .extract_if(|number, _| !roster.others().any(|other| other.number == *number))
        {
            slot.try_lock().iter().flat_map(|slot| slot.iter()).for_each(|link| link.cut());
        }
        self.ledger.forget_strangers(roster);
    }

    pub(super) async fn listen(self: &Arc<Self>, admin: &Admin) -> Infallible {
        let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
        loop {
            let turn = strangers.clone().acquire_owned().await.expect("it is never closed");
            let Ok((mut socket, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (this, admin) = (self.clone(), admin.clone());
            tokio::spawn(async move {
                let me = admin.catalog.snapshot().roster().unwrap_or_default().me;
                if let Ok(Ok(())) = timeout(GREETING_TIME, this.admit(&mut socket, me)).await {
                    drop(turn);
                    this.answer_all(socket, admin).await;
                }
            });
        }
    }

    async fn admit(&self, socket: &mut TcpStream, me: u32) -> io::Result<()> {
        let (mut nonce, mut proof) = ([0; 32], [0; 32]);
        rand::fill(&mut nonce).map_err(io::Error::other)?;
        socket.set_nodelay(true)?;
        socket.write_all(&nonce).await?;
        socket.read_exact(&mut proof).await?;
        hmac::verify(&self.key, &challenge(&nonce, me), &proof).map_err(io::Error::other)?;
        socket.write_u8(1).await
    }

    async fn answer_all(self: Arc<Self>, socket: TcpStream, admin: Admin) {
        let ((reader, writer), (out, frames)) = (socket.into_split(), mpsc::channel(MAX_QUESTIONS));
        let read = async {
            let mut reader = BufReader::new(reader);
            // A member reports every few seconds, so a silent connection is a dead broker's.
            while let Ok(room) = out.clone().reserve_owned().await
                && let Ok(Ok(frame)) = timeout(3 * ANSWER_TIME, read_frame(&mut reader)).await
            {
                let (this, admin, number) = (self.clone(), admin.clone(), frame.number);
                tokio::spawn(async move {
                    room.send(match admin.answer_peer(&this, frame.tag, &frame.body).await {
                        Ok(body) => Frame { number, tag: 0, body },
                        Err(refusal) => Frame {
                            number,
                            tag: 1,
                            body: encode(&refusal).expect("it is plain data"),
                        },
                    });
                });
            }
        };
        tokio::select! { () = read => {}, _ = write_frames(writer, frames) => {} }
    }
}
