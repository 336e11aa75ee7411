use serde_json::json;

use super::*;
use crate::catalog::Change;

const USER: QueueUser = QueueUser { host: Host { member: 0, started_ms: 1 }, connection: Some(7) };

fn after(catalog: &Snapshot, change: QueueChange) -> Result<Snapshot, Refusal> {
    catalog.after(Change::Queues(change.into()))
}

fn declare(
    catalog: &Snapshot,
    declaration: QueueDeclaration,
    user: QueueUser,
) -> Result<Snapshot, Refusal> {
    after(
        catalog,
        QueueChange::DeclareQueue(
            NamespaceName::public_default(),
            declaration,
            user,
            Default::default(),
        ),
    )
}

fn named(name: &str) -> QueueDeclaration {
    QueueDeclaration { name: name.into(), ..Default::default() }
}

fn empty() -> Snapshot {
    Snapshot::default().after(Change::Initialize(1)).unwrap()
}

#[test]
fn deleting_a_queue_deletes_a_chain_of_auto_delete_exchanges() {
    let namespace = NamespaceName::public_default();
    let mut catalog = declare(&empty(), named("q"), USER).unwrap();
    let mut to = names::queue_topic(&namespace, "q");
    for (name, is_auto_delete) in [("inner", true), ("middle", true), ("outer", false)] {
        let record = ExchangeRecord { is_auto_delete, ..ExchangeRecord::plain(name, "fanout") };
        catalog = after(
            &catalog,
            QueueChange::DeclareExchange(namespace.clone(), record, Default::default()),
        )
        .unwrap();
        let (exchange, key, arguments, by) =
            (name.into(), "k".into(), Arguments::new(), Some(Default::default()));
        catalog = after(
            &catalog,
            QueueChange::Bind { namespace: namespace.clone(), exchange, to, key, arguments, by },
        )
        .unwrap();
        to = names::exchange_router(&namespace, name);
    }
    let queue = catalog.queue(&namespace, "q", USER.host).unwrap().partition.id;
    catalog = after(&catalog, QueueChange::Delete(vec![queue])).unwrap();
    assert_eq!(Vec::from_iter(catalog.all_topics().map(|(name, _)| name)), [&to]);
    assert!(catalog.router(&to).unwrap().bindings.is_empty());
}

#[test]
fn an_exclusive_queue_is_locked_until_its_broker_restarts() {
    let exclusive = QueueDeclaration { is_exclusive: true, ..named("q") };
    let catalog = declare(&empty(), exclusive.clone(), USER).unwrap();
    let other = QueueUser { connection: Some(8), ..USER };
    assert_eq!(declare(&catalog, exclusive.clone(), other).err().unwrap().code, ErrorCode::InUse);
    let later = QueueUser { host: Host { member: 0, started_ms: 2 }, ..other };
    let catalog = declare(&catalog, exclusive, later).unwrap();
    assert_eq!(
        Vec::from_iter(catalog.temporary_queues().map(|(_, record)| record.owner)),
        [Some(8)]
    );
}

#[test]
fn a_stored_queue_keeps_its_keys() {
    let stored = json!({
        "name": "q", "is_durable": true, "is_auto_delete": true, "arguments": { "x-expires": 5 }, "owner": 1, "policy": "p",
        "host": { "member": 2, "started_ms": 3 }, "kind": "quorum", "overflow": "reject-publish-dlx", "expires_ms": 5,
        "consumer_timeout_ms": 6,
    });
    assert_eq!(json!(serde_json::from_value::<QueueRecord>(stored.clone()).unwrap()), stored);
    let stored = json!({
        "name": "x", "type": "topic", "is_durable": true, "is_auto_delete": true, "is_internal": true, "arguments": {},
    });
    assert_eq!(json!(serde_json::from_value::<ExchangeRecord>(stored.clone()).unwrap()), stored);
}
