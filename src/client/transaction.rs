//! Transactions: sends and acks that take effect together.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use rangemap::RangeSet;
use tokio::runtime::Handle;

use super::connection::Connection;
use super::operations::Operations;
use super::pool::{ConnectionKey, Pool};
use super::{Consumer, Error, ErrorCode, Message, Outgoing, PendingSend, Producer, lock};
use crate::protocol::native::client::{Outbound, Reply};
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{Offset, PartitionId};

/// Sends and acks that take effect together or not at all, on any persistent topics and routers.
///
/// No consumer gets the messages before the commit, and they hold back the later messages of their partitions until
/// then. After an abort, the acked messages are delivered again, as after [`Consumer::nack`]. Dropping a transaction
/// aborts it.
///
/// ```
/// use std::time::Duration;
/// use geminga::client::{Client, Outgoing};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/broker.rs"));
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), geminga::client::Error> {
/// # let broker = Broker::start();
/// # let client = Client::connect(&broker.url).await?;
/// let orders = client.consumer("orders", "billing", Default::default()).await?;
/// let invoices = client.producer("invoices", Default::default()).await?;
/// # client.producer("orders", Default::default()).await?.send(Outgoing::new("pizza")).await?;
///
/// let order = orders.receive(Duration::from_secs(10)).await?.expect("an order");
/// let transaction = client.transaction(Duration::from_secs(60)).await?;
/// transaction.enqueue(&invoices, Outgoing::new("12 euros")).await?;
/// transaction.ack(&orders, &order);
/// transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a transaction is aborted unless it is committed"]
pub struct Transaction {
    pool: Arc<Pool>,
    operations: Arc<Operations>,
    /// What has been acked, by the subscription's partition and generation. The broker cannot tell a second ack from a resend.
    acked: Mutex<HashMap<(PartitionId, u64), RangeSet<Offset>>>,
    is_ended: bool,
}

/// Any broker passes these requests on to the coordinator, and they are safe to repeat.
async fn ask(pool: &Pool, outbound: impl Fn() -> Outbound) -> Result<Reply, Error> {
    let call = |connection: Arc<Connection>| {
        let outbound = outbound();
        async move { connection.call(outbound).await }
    };
    pool.retry(|| pool.on_shard(ConnectionKey::default(), &call)).await
}

async fn end(pool: &Pool, id: TransactionId, outcome: Outcome) -> Result<(), Error> {
    ask(pool, || Outbound::EndTransaction(id, outcome)).await.map(drop)
}

impl Transaction {
    pub(super) async fn begin(pool: Arc<Pool>, timeout: Duration) -> Result<Self, Error> {
        let timeout_ms = timeout.as_millis().try_into().unwrap_or(u64::MAX);
        match ask(&pool, || Outbound::BeginTransaction { timeout_ms }).await? {
            Reply::TransactionBegun(id) => Ok(Self {
                pool,
                operations: Operations::new(id),
                acked: Mutex::default(),
                is_ended: false,
            }),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// The id that the broker shows, and that `geminga transactions abort` takes.
    pub fn id(&self) -> String {
        self.operations.id.to_string()
    }

    /// Like [`Producer::enqueue`], but as part of the transaction. The result need not be awaited, because the commit
    /// fails if the send does.
    pub async fn enqueue(
        &self,
        producer: &Producer,
        message: Outgoing<'_>,
    ) -> Result<PendingSend, Error> {
        let queued = producer.enqueue_in(message, Some(&self.operations)).await;
        queued.inspect_err(|error| self.operations.fail(error.clone()))
    }

    /// Acks a message as part of the transaction, without waiting. If the message has been acked before, for good or
    /// in any open transaction, the commit fails with [`ErrorCode::TransactionConflict`]. A message that is
    /// delivered twice therefore takes effect once.
    pub fn ack(&self, consumer: &Consumer, message: &Message) {
        let mut acked = lock(&self.acked);
        let own = acked.entry((message.origin.id, message.origin.generation)).or_default();
        let offset = message.offset();
        if own.contains(&offset) {
            let text = "a message is acked twice in one transaction, perhaps because it was delivered twice";
            self.operations.fail(Error::new(ErrorCode::TransactionConflict, text));
        }
        own.insert(offset..offset + 1);
        if consumer.ack_in(message, &self.operations).is_none() {
            let text = "the message is from another consumer, or its subscription was moved after it was delivered";
            self.operations.fail(Error::new(ErrorCode::Superseded, text));
        }
    }

    /// Waits for every send and ack, and commits. After any error but [`ErrorCode::OutcomeUnknown`], the transaction
    /// has had no effect, and its work can be done again in another.
    pub async fn commit(mut self) -> Result<(), Error> {
        let id = self.operations.id;
        let finished =
            self.pool.within_deadline(ErrorCode::Unavailable, self.operations.finish()).await;
        if let Err(error) = finished {
            // Whether a send was stored no longer matters.
            let code = Some(error.code()).filter(|code| *code != ErrorCode::OutcomeUnknown);
            let text = format!("transaction {id} is aborted: {error}");
            return Err(Error::new(code.unwrap_or(ErrorCode::Unavailable), text));
        }
        let outcome = end(&self.pool, id, Outcome::Commit).await;
        self.is_ended = outcome.is_ok();
        outcome.map_err(|error| match error.code() {
            ErrorCode::TransactionClosed => error,
            _ => Error::new(
                ErrorCode::OutcomeUnknown,
                format!("{error}; transaction {id} may or may not be committed"),
            ),
        })
    }

    /// Aborts the transaction. If this fails, the transaction's timeout aborts it.
    pub async fn abort(mut self) -> Result<(), Error> {
        let outcome = end(&self.pool, self.operations.id, Outcome::Abort).await;
        self.is_ended = true;
        outcome
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if let Some(runtime) = Handle::try_current().ok().filter(|_| !self.is_ended) {
            let (pool, id) = (self.pool.clone(), self.operations.id);
            // The transaction's timeout makes up for a failure.
            runtime.spawn(async move { end(&pool, id, Outcome::Abort).await });
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.id()).finish_non_exhaustive()
    }
}
