//! Requests between the brokers of a cluster. Numbered requests share one connection.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::budgets::PeerUsage;
use super::greeting::{self, Hello, Purpose, Welcome};
use super::keys::{Connection, PeerKeys};
use super::messages::{PeerRequest, decode, encode};
use crate::catalog::Catalog;
use crate::catalog::members::{Member, OwnerTable, PEER};
use crate::types::wire::Wire;
use crate::types::{ErrorCode, Refusal, lock};

const CONNECT_TIME: Duration = Duration::from_secs(2);
const ANSWER_TIME: Duration = Duration::from_secs(20);

/// The maximum number of requests in flight on one connection.
const MAX_QUESTIONS: usize = 4096;
const MAX_FRAME_BYTES: u32 = 1 << 30;

/// A request or a response. In a request, `tag` is the sender's catalog revision. In a response,
/// `tag` is 1 for a refusal and 0 otherwise.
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

/// This broker's connections to other brokers, and theirs to it.
pub struct Peers {
    keys: Arc<PeerKeys>,
    cluster: String,
    /// The connections that other brokers have made, once they have been welcomed.
    accepted: tokio::sync::Mutex<mpsc::UnboundedReceiver<Connection>>,
    pub(super) catalog: Catalog,
    /// The connection to each member, by member number.
    links: Mutex<HashMap<u32, Arc<Slot>>>,
    pub following: tokio::sync::Mutex<()>,
    pub ledger: PeerUsage,
}

async fn read_frame(socket: &mut ReadHalf<Connection>) -> io::Result<Frame> {
    let (size_bytes, number, tag) =
        (socket.read_u32_le().await?, socket.read_u64_le().await?, socket.read_u64_le().await?);
    if size_bytes > MAX_FRAME_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; size_bytes as usize];
    socket.read_exact(&mut body).await.map(|_| Frame { number, tag, body })
}

async fn write_frames(
    socket: WriteHalf<Connection>,
    mut frames: mpsc::Receiver<Frame>,
) -> io::Result<()> {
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

impl Link {
    fn start(socket: Connection) -> Self {
        let ((mut reader, writer), (out, frames)) =
            (tokio::io::split(socket), mpsc::channel(MAX_QUESTIONS));
        let waiting = Arc::<Mutex<Waiting>>::default();
        let theirs = waiting.clone();
        let task = tokio::spawn(async move {
            let read = async {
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
    pub(super) fn new(
        keys: Arc<PeerKeys>,
        cluster: String,
        catalog: Catalog,
        accepted: mpsc::UnboundedReceiver<Connection>,
    ) -> Self {
        Self {
            keys,
            cluster,
            accepted: accepted.into(),
            catalog,
            links: Mutex::default(),
            following: Default::default(),
            ledger: PeerUsage::default(),
        }
    }

    async fn connect(&self, member: &Member) -> io::Result<Arc<Link>> {
        let slot = lock(&self.links).entry(member.number).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| !link.out.is_closed()) {
            return Ok(link.clone());
        }
        let address = member.addresses.get(PEER).ok_or(io::ErrorKind::NotFound)?;
        match greeting::dial(
            &self.keys,
            address,
            &Hello::new(&self.cluster, member.number, Purpose::Requests),
        )
        .await?
        {
            (socket, Welcome::Accepted(_)) => Ok(slot.insert(Link::start(socket).into()).clone()),
            (_, other) => Err(other.into_error()),
        }
    }

    /// Sends a request, and returns the answer that `schema/peer.schema` gives for it.
    pub async fn ask<T: Wire>(&self, member: &Member, request: &PeerRequest) -> Result<T, Refusal> {
        decode(&self.exchange(member, self.catalog.revision(), encode(request)?).await?)
    }

    async fn exchange(
        &self,
        member: &Member,
        revision: u64,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, Refusal> {
        let address = member.addresses.get(PEER).map_or("", String::as_str);
        let connected = timeout(CONNECT_TIME, self.connect(member))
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

    /// Closes connections to brokers that have left, so that no request waits for them, and forgets
    /// their usage.
    pub fn forget_strangers(&self, owner_table: &OwnerTable) {
        for (_, slot) in lock(&self.links)
            .extract_if(|number, _| !owner_table.others().any(|other| other.number == *number))
        {
            slot.try_lock().iter().flat_map(|slot| slot.iter()).for_each(|link| link.cut());
        }
        self.ledger.forget_strangers(owner_table);
    }

    /// Serves other brokers. `respond` answers each request, given the sender's catalog revision.
    pub async fn listen<F>(
        &self,
        respond: impl Fn(u64, Vec<u8>) -> F + Clone + Send + Sync + 'static,
    ) -> Infallible
    where
        F: Future<Output = Result<Vec<u8>, Refusal>> + Send + 'static,
    {
        while let Some(socket) = self.accepted.lock().await.recv().await {
            tokio::spawn(Self::answer_all(socket, respond.clone()));
        }
        std::future::pending().await
    }

    async fn answer_all<F>(socket: Connection, respond: impl Fn(u64, Vec<u8>) -> F)
    where
        F: Future<Output = Result<Vec<u8>, Refusal>> + Send + 'static,
    {
        let ((mut reader, writer), (out, frames)) =
            (tokio::io::split(socket), mpsc::channel(MAX_QUESTIONS));
        let read = async {
            // A member reports every few seconds, so a silent connection means a dead broker.
            while let Ok(room) = out.clone().reserve_owned().await
                && let Ok(Ok(frame)) = timeout(3 * ANSWER_TIME, read_frame(&mut reader)).await
            {
                let (number, answer) = (frame.number, respond(frame.tag, frame.body));
                tokio::spawn(async move {
                    room.send(match answer.await {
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
