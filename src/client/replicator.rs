//! The client that a broker uses for geo-replication to another cluster.

use std::sync::Arc;

use super::connection::Connection;
use super::pool::{ConnectionKey, Pool};
use super::{Client, ClientOptions, Error};
use crate::protocol::native::client::{Outbound, Reply};
use crate::protocol::native::shipment::{Progress, Shipment};

pub struct Replicator(Arc<Pool>);

impl Replicator {
    /// Creates a replicator, which connects on first use.
    pub fn new(url: &str, token: Option<&str>) -> Result<Self, Error> {
        let options = token.into_iter().fold(ClientOptions::default(), ClientOptions::token);
        Pool::new(url, options).map(|pool| Self(pool.into()))
    }

    /// Uses the connections of a client.
    pub fn of(client: &Client) -> Self {
        Self(client.pool.clone())
    }

    /// Sends a shipment, without retrying. Each tenant has its own connection, so that no tenant
    /// waits for another tenant's memory on the remote broker. A broker of format 1 reports no progress.
    pub async fn ship(&self, tenant: &str, shipment: &Shipment) -> Result<Option<Progress>, Error> {
        let call = async |connection: Arc<Connection>| {
            connection.call(Outbound::Replicate(shipment.clone())).await
        };
        self.0
            .on_shard(ConnectionKey { shard: None, produces_for: Some(tenant.into()) }, call)
            .await
            .map(
                |reply| if let Reply::Replicated(progress) = reply { Some(progress) } else { None },
            )
    }
}
