//! Who may use, see and abort a transaction.

use geminga::client::Outgoing;

use super::*;
use crate::harness::DEADLINE;
use crate::harness::pulsar::{Body, Code, Pulsar, wire};

#[tokio::test]
async fn a_transaction_belongs_to_its_role_and_to_the_admins_of_its_topics() {
    let mut broker = start_secured(2);
    add_tenant(&broker, "--admin-roles a-admin", "");
    broker.ok("tenants create b --admin-roles b-admin");
    broker.ok("namespaces create b/n");
    broker.ok("topics create b/n/t");
    broker.ok("namespaces grant a/n --role writer --actions produce");
    broker.ok("namespaces grant a/n --role reader --actions consume");
    let client = client_as(&broker, "writer").await;
    let (producer, transaction) = (
        client.producer("a/n/t", Default::default()).await.unwrap(),
        client.transaction(DEADLINE).await.unwrap(),
    );
    transaction.enqueue(&producer, Outgoing::new("1")).await.unwrap().receipt().await.unwrap();
    let id = transaction.id();

    let mut stranger = Pulsar::logged_in(&broker, &token(&broker, "b-admin"));
    let topic = Some("persistent://pulsar/system/transaction_coordinator_assign".into());
    let count = stranger.call(Body::CountPartitions(wire::CountPartitions {
        topic,
        request: Some(1),
        may_create: None,
    }));
    assert!(matches!(count, Body::PartitionCount(count) if count.partitions == Some(16)));
    let (high, low) = id.split_once(':').unwrap();
    let end = wire::EndTransaction {
        request: Some(2),
        transaction_high: high.parse().ok(),
        transaction_low: low.parse().ok(),
        action: Some(1),
    };
    let answer = stranger.call(Body::EndTransaction(end));
    assert!(
        matches!(answer, Body::TransactionEnded(ended) if ended.code() == Code::TransactionNotFound)
    );

    broker.token = Some(token(&broker, "b-admin"));
    assert_says(
        &broker.refused(&format!("transactions abort {id} --topic b/n/t")),
        &["not open on"],
    );
    assert_says(&broker.refused("transactions list"), &["super-user"]);
    for (role, owner) in
        [("reader", Value::Null), ("writer", "writer".into()), ("a-admin", "writer".into())]
    {
        broker.token = Some(token(&broker, role));
        assert_eq!(
            broker.json("transactions list a/n/t")["transactions"][0]["role"],
            owner,
            "{role}"
        );
    }
    broker.ok(&format!("transactions abort {id} --topic a/n/t"));
    assert!(transaction.commit().await.is_err());
}
