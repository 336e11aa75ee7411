//! A broker's way to another cluster.

use std::sync::Arc;

use super::connection::Connection;
use super::pool::{Line, Pool};
use super::{ClientOptions, Error};
use crate::model::replica::Shipment;
use crate::protocol::native::client::Outbound;

pub struct Replicator(Pool);

impl Replicator {
    /// It connects when it is first used.
    pub fn new(url: &str, token: Option<&str>) -> Result<Self, Error> {
        let options = token.into_iter().fold(ClientOptions::default(), ClientOptions::token);
        Pool::new(url, options).map(Self)
    }

    /// One try. Each tenant has a connection of its own, so that none waits for another's memory there.
    pub async fn ship(&self, tenant: &str, shipment: &Shipment) -> Result<(), Error> {
        let call = async |connection: Arc<Connection>| {
            connection.call(Outbound::Replicate(shipment.clone())).await
        };
        self.0
            .on_shard(Line { shard: None, produces_for: Some(tenant.into()) }, call)
            .await
            .map(drop)
    }
}
