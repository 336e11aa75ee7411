//! How a connection between brokers begins. After the TLS handshake, the connecting broker says
//! who it is and what the connection is for, and the listening broker answers.

use std::convert::Infallible;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::keys::{Connection, PeerKeys};
use super::replicated::messages::{Enrolled, Enrollment, Probe};
use crate::raft::Lane;
use crate::types::wire::{Wire, to_bytes};

/// The versions of `schema/peer.schema` and `schema/raft.schema` that this broker speaks. For a rolling
/// upgrade, they must include the previous release's latest version.
const VERSIONS: RangeInclusive<u16> = 1..=1;
const GREETING_TIME: Duration = Duration::from_secs(2);
/// An enrollment waits for the catalog.
const ENROLLMENT_TIME: Duration = Duration::from_secs(15);
/// When more handshakes than this are under way, the oldest is dropped. Connections that say
/// nothing therefore cannot keep a broker out.
const MAX_STRANGERS: usize = 128;
const MAX_VALUE_BYTES: u32 = 64 << 20;

pub struct Hello {
    pub versions: RangeInclusive<u16>,
    /// The cluster's id, which is empty until the sender has joined one.
    pub cluster: String,
    /// The sender's number and address, in a replicated cluster.
    pub from: u32,
    pub address: String,
    /// The number of the broker that the sender expects, or zero for any.
    pub to: u32,
    pub purpose: Purpose,
}

pub enum Purpose {
    /// The connection will carry [`PeerRequest`](super::PeerRequest)s.
    Requests,
    /// The listening broker will send its status whenever that changes.
    Status,
    /// The connection will carry Raft messages between two threads.
    Raft {
        from_core: u32,
        to_core: u32,
        lane: Lane,
    },
    Probe,
    Enroll(Enrollment),
}

pub enum Welcome {
    /// Has the number of the listening broker's cores.
    Accepted(u32),
    /// A later try may work.
    Refused(String),
    /// The connecting broker's settings do not fit the cluster.
    Rejected(String),
    /// The connecting broker has been removed from the cluster.
    Removed,
    Probed(Probe),
    Enrolled(Enrolled),
}

impl Hello {
    pub fn new(cluster: &str, to: u32, purpose: Purpose) -> Self {
        Self {
            versions: VERSIONS,
            cluster: cluster.into(),
            from: 0,
            address: String::new(),
            to,
            purpose,
        }
    }

    /// Checks that the sender has reached the broker that it wants.
    pub fn check_meant_for(&self, cluster: &str, number: u32) -> Result<(), String> {
        match self {
            _ if self.cluster != cluster => {
                Err("it belongs to another cluster, or has yet to join one".into())
            }
            Self { to, .. } if ![0, number].contains(to) => {
                Err(format!("it is broker {number}, and not broker {to}"))
            }
            _ => Ok(()),
        }
    }
}

impl Welcome {
    /// The error for an answer that the connecting broker cannot go on with.
    pub fn into_error(self) -> io::Error {
        io::Error::other(match self {
            Self::Refused(why) | Self::Rejected(why) => why,
            Self::Removed => "this broker has been removed from the cluster".into(),
            _ => "its answer does not fit the question".into(),
        })
    }
}

pub async fn send(connection: &mut Connection, value: &impl Wire) -> io::Result<()> {
    let bytes = to_bytes(value);
    connection.write_all(&[&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat()).await?;
    connection.flush().await
}

pub async fn receive<T: Wire>(connection: &mut Connection) -> io::Result<T> {
    let size_bytes = connection.read_u32_le().await?;
    if size_bytes > MAX_VALUE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; size_bytes as usize];
    connection.read_exact(&mut bytes).await?;
    T::take(&bytes)
        .ok_or_else(|| io::Error::other("it has sent what only a newer Geminga can read"))
}

pub async fn dial(
    keys: &PeerKeys,
    address: &str,
    hello: &Hello,
) -> io::Result<(Connection, Welcome)> {
    let patience =
        if matches!(hello.purpose, Purpose::Enroll(_)) { ENROLLMENT_TIME } else { GREETING_TIME };
    let mut connection = timeout(GREETING_TIME, keys.connect(address)).await??;
    send(&mut connection, hello).await?;
    let welcome = timeout(patience, receive(&mut connection)).await??;
    Ok((connection, welcome))
}

fn check_versions(theirs: &RangeInclusive<u16>) -> Result<(), String> {
    if VERSIONS.clone().any(|version| theirs.contains(&version)) {
        return Ok(());
    }
    Err(format!(
        "it speaks versions {VERSIONS:?} of the peer protocol, and this broker {theirs:?}; upgrade one release at a time"
    ))
}

async fn read_hello(
    keys: &PeerKeys,
    socket: tokio::net::TcpStream,
) -> io::Result<(Hello, Connection)> {
    let mut connection = keys.accept(socket).await?;
    let hello: Hello = receive(&mut connection).await?;
    if let Err(why) = check_versions(&hello.versions) {
        send(&mut connection, &Welcome::Refused(why)).await?;
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok((hello, connection))
}

/// Accepts other brokers. `serve` must send a [`Welcome`].
pub async fn listen<F>(
    listener: std::net::TcpListener,
    keys: Arc<PeerKeys>,
    serve: impl Fn(Hello, Connection) -> F + Clone + Send + 'static,
) -> Infallible
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
    let listener = listener.unwrap_or_else(|error| crate::runtime::host::exit_fatally(error));
    let mut strangers = std::collections::VecDeque::<AbortHandle>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        strangers.retain(|handshake| !handshake.is_finished());
        if strangers.len() >= MAX_STRANGERS
            && let Some(oldest) = strangers.pop_front()
        {
            oldest.abort();
        }
        let (keys, serve) = (keys.clone(), serve.clone());
        let handshake = tokio::spawn(async move {
            if let Ok(Ok((hello, connection))) =
                timeout(GREETING_TIME, read_hello(&keys, socket)).await
            {
                tokio::spawn(serve(hello, connection));
            }
        });
        strangers.push_back(handshake.abort_handle());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brokers_need_one_version_in_common() {
        let latest = *VERSIONS.end();
        assert_eq!(check_versions(&(latest..=latest + 1)), Ok(()));
        assert!(
            check_versions(&(latest + 1..=latest + 2))
                .unwrap_err()
                .contains("upgrade one release at a time")
        );
    }
}
