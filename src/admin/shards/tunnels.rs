//! Carries a core's tunnel to the broker that has its shard.

use std::convert::Infallible;
use std::time::Duration;

use crate::admin::Admin;
use crate::catalog::members::between_brokers;
use crate::cluster::PeerRequest;
use crate::engine::Event;
use crate::server::{TunnelOrder, TunnelStep};
use crate::types::Refusal;

const MAX_INPUTS: usize = 4096;
/// How often to look whether the shard has another owner. The old one may never answer again.
const LOOK_EVERY: Duration = Duration::from_millis(200);

pub(super) async fn run(admin: &Admin, order: TunnelOrder) {
    let (core, shard, id) = (order.core, order.shard, order.id);
    if let Err(refusal) = carry(admin, order).await {
        tracing::debug!("a tunnel to shard {shard} has ended: {refusal}");
    }
    admin.cores.tunnelled(core, shard, id, None);
}

async fn carry(
    admin: &Admin,
    TunnelOrder { core, shard, id, mut inputs }: TunnelOrder,
) -> Result<(), Refusal> {
    let owner = admin.other_owner(shard)?.ok_or_else(|| between_brokers(shard))?;
    let take = async |step| {
        admin.ask::<Vec<(u64, Event)>>(&owner, &PeerRequest::Tunnel(shard, id, step)).await
    };
    let send = async {
        let mut batch = Vec::new();
        while inputs.recv_many(&mut batch, MAX_INPUTS).await > 0 {
            take(TunnelStep::Send(std::mem::take(&mut batch))).await?;
        }
        Ok(())
    };
    let poll = async {
        loop {
            admin.cores.tunnelled(core, shard, id, Some(take(TunnelStep::Poll).await?));
        }
    };
    let exchange = async {
        take(TunnelStep::Open).await?;
        tokio::select! {
            outcome = send => outcome,
            failed = poll => Result::<Infallible, _>::map(failed, |never| match never {}),
        }
    };
    let watch = async {
        while admin
            .other_owner(shard)
            .is_ok_and(|now| now.is_some_and(|now| now.number == owner.number))
        {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    };
    tokio::select! {
        outcome = exchange => outcome,
        () = watch => Err(between_brokers(shard)),
    }
}
