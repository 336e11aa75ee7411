//! Every role against every route and every command of each protocol. One that is added without a row here fails.

mod mechanisms;

use std::collections::BTreeSet;

use super::{start_secured, token};
use crate::harness::Broker;
use crate::harness::kafka::{self, ApiKey, Fields, Kafka};
use crate::harness::pulsar::{self, Body, Code, Pulsar, wire};
use crate::harness::wire::schema::{self, Command};
use crate::harness::wire::{Wire, frame};

/// Each role, and what it has on the topic `a/n/t`. The tenant allows only the domain `a.example`.
const ROLES: [(&str, &str); 11] = [
    ("admin", "SuperUser TenantAdmin List See Produce Consume"),
    ("a-admin --domain a.example", "TenantAdmin List See Produce Consume"),
    ("writer --domain a.example", "List See Produce"),
    ("reader@a.example", "List See Consume"),
    ("topic-writer --domain a.example", "See Produce"),
    ("topic-reader --domain a.example", "See Consume"),
    ("other-topic --domain a.example", "SeeOther ProduceOther"),
    ("b-admin --domain a.example", ""),
    ("nobody --domain a.example", ""),
    ("a-admin --domain b.example", ""),
    ("writer", ""),
];

/// It can be run again, after a call that has deleted some of it.
fn set_up(broker: &Broker) {
    for (method, path, body) in [
        ("PUT", "tenants/a", r#"{"adminRoles": ["a-admin"], "allowedDomains": ["a.example"]}"#),
        ("PUT", "tenants/b", r#"{"adminRoles": ["b-admin"]}"#),
        ("PUT", "namespaces/a/n", ""),
        ("PUT", "persistent/a/n/t", ""),
        ("PUT", "persistent/a/n/u", ""),
        ("POST", "namespaces/a/n/permissions/writer", r#"["produce"]"#),
        ("POST", "namespaces/a/n/permissions/reader@a.example", r#"["consume"]"#),
        ("POST", "persistent/a/n/t/permissions/topic-writer", r#"["produce"]"#),
        ("POST", "persistent/a/n/t/permissions/topic-reader", r#"["consume"]"#),
        ("POST", "persistent/a/n/u/permissions/other-topic", r#"["produce", "consume"]"#),
    ] {
        assert!(matches!(broker.http(method, path, body).0, 204 | 409), "{path}");
    }
}

fn start() -> (Broker, Vec<(&'static str, String, &'static str)>) {
    let broker = start_secured(2);
    set_up(&broker);
    let roles = ROLES.map(|(role, has)| (role, token(&broker, role), has)).into();
    (broker, roles)
}

/// A need lists the rights of which any one is enough.
fn allows(has: &str, need: &str) -> bool {
    ["Nothing", "Login"].contains(&need)
        || has.split(' ').any(|one| need.split(' ').any(|right| right == one))
}

/// It has no grant of any kind in the tenant, so it must not be able to tell that the tenant exists.
fn is_stranger(role: &str) -> bool {
    role.starts_with("b-admin") || role.starts_with("nobody")
}

fn fill(path: &str, tenant: &str) -> String {
    let part = |part: &'_ str| match part {
        "{domain}" => "persistent".to_owned(),
        "{tenant}" => tenant.into(),
        "{namespace}" => "n".into(),
        "{vhost}" => format!("{tenant}%2Fn"),
        "{topic}" => "t".into(),
        _ if part.starts_with('{') => "1".into(),
        _ => part.into(),
    };
    path.split('/').map(part).collect::<Vec<_>>().join("/")
}

#[test]
fn every_route_lets_in_exactly_the_roles_of_its_rule() {
    let (broker, roles) = start();
    for line in include_str!("routes.txt").lines() {
        let (pattern, rules) = line.split_once(' ').unwrap();
        let has_tenant = pattern.contains("{tenant}") || pattern.contains("{vhost}");
        for (method, need) in rules.split(' ').map(|rule| rule.split_once('=').unwrap()) {
            let (path, missing) = (fill(pattern, "a"), fill(pattern, "zz"));
            assert_eq!(
                broker.http_with(&[], method, &path, "").0 == 401,
                need != "Nothing",
                "{method} {path}"
            );
            assert!(has_tenant || ["Nothing", "Login", "SuperUser"].contains(&need), "{line}");
            assert!(!has_tenant || !["Nothing", "Login"].contains(&need), "{line}");
            for (role, token, has) in &roles {
                let has = if role.starts_with("topic-") && !pattern.contains("{topic}") {
                    ""
                } else {
                    has
                };
                let call = |path| {
                    broker.http_with(
                        &[("authorization", &format!("Bearer {token}"))],
                        method,
                        path,
                        "",
                    )
                };
                let (status, answer) = call(&path);
                assert_eq!(
                    status == 403,
                    !allows(has, need),
                    "{role}: {method} {path}: {status} {answer}"
                );
                assert!(
                    status != 401 && status != 500,
                    "{role}: {method} {path}: {status} {answer}"
                );
                if is_stranger(role) && status == 403 {
                    let (status, other) = call(&missing);
                    assert_eq!(
                        (status, other.to_string().replace("zz", "a")),
                        (403, answer.to_string())
                    );
                } else if method == "DELETE" && status < 300 && pattern.ends_with('}') {
                    set_up(&broker);
                }
            }
        }
    }
}

/// The frame that tries the command on a partition, and what it needs. `None` if it names nothing of a tenant's.
fn native_trial(command: Command, topic: &str, partition: u64) -> Option<(Vec<u8>, &'static str)> {
    Some(match command {
        Command::Lookup => {
            let lookup = frame(1, 0, command, &[], |builder| {
                let topic = Some(builder.create_string(topic));
                schema::Lookup::create(builder, &schema::LookupArgs { topic, auto_create: true })
            });
            (lookup, "See")
        }
        Command::OpenProducer => {
            let arguments = schema::OpenProducerArgs { partition, id_high: 1, id_low: 1 };
            (
                frame(1, 1, command, &[], |builder| {
                    schema::OpenProducer::create(builder, &arguments)
                }),
                "Produce",
            )
        }
        Command::Subscribe => {
            let arguments = schema::SubscribeArgs { partition, ..Default::default() };
            (
                frame(1, 1, command, &[], |builder| schema::Subscribe::create(builder, &arguments)),
                "Consume",
            )
        }
        Command::Locate => {
            let arguments = schema::LocateArgs { partition, time_ms: 0 };
            (
                frame(1, 0, command, &[], |builder| schema::Locate::create(builder, &arguments)),
                "Consume",
            )
        }
        Command::Fetch => {
            let arguments = schema::FetchArgs { partition, max_messages: 1, ..Default::default() };
            (
                frame(1, 0, command, &[], |builder| schema::Fetch::create(builder, &arguments)),
                "Consume",
            )
        }
        Command::Replicate => {
            let copy = frame(1, 0, command, &[], |builder| {
                let [topic, origin, destination] =
                    [topic, "far", "standalone"].map(|text| Some(builder.create_string(text)));
                let entries = Some(builder.create_vector::<schema::Replica>(&[]));
                schema::Replicate::create(
                    builder,
                    &schema::ReplicateArgs {
                        topic,
                        origin,
                        destination,
                        entries,
                        ..Default::default()
                    },
                )
            });
            (copy, "TenantAdmin")
        }
        // They go by a handle, which one of the above has opened.
        Command::Send
        | Command::Flow
        | Command::Ack
        | Command::Nack
        | Command::Seek
        | Command::Unsubscribe
        | Command::Close => return None,
        Command::NONE | Command::Hello | Command::Ping => return None,
        // They reach only the role's own transactions, and have a test of their own.
        Command::BeginTransaction | Command::EndTransaction => return None,
        // Only the broker sends these.
        Command::TransactionBegun | Command::Replicated => return None,
        _ if (Command::Welcome..=Command::Throttled).contains(&command) => return None,
        other => panic!("{other:?} has no rule"),
    })
}

#[test]
fn every_native_command_lets_in_exactly_the_roles_of_its_rule() {
    let (broker, roles) = start();
    // Nothing is sent to it, since the topic has no message.
    broker.ok("clusters create far --url geminga://127.0.0.1:1");
    broker.ok("namespaces update a/n --replication-clusters standalone,far");
    let partition = Wire::greeted(&broker).lookup("a/n/t")[0];
    for command in Command::ENUM_VALUES {
        for (role, token, has) in &roles {
            let refusal = |topic, partition| {
                let (trial, need) = native_trial(*command, topic, partition)?;
                let mut wire = Wire::logged_in(&broker, Some(token));
                wire.write(&trial);
                let reply = wire.read().unwrap();
                Some((
                    reply
                        .frame()
                        .command_as_error()
                        .map(|error| (error.code(), error.message().to_owned())),
                    need,
                ))
            };
            let Some((answer, need)) = refusal("a/n/t", partition) else { continue };
            assert_eq!(
                answer.as_ref().map(|(code, _)| *code),
                (!allows(has, need)).then_some(schema::Code::Forbidden),
                "{role}: {command:?}"
            );
            if is_stranger(role) {
                let (code, message) = refusal("zz/n/t", u64::MAX).unwrap().0.unwrap();
                assert_eq!(
                    Some((
                        code,
                        message
                            .replace("zz", "a")
                            .replace(&u64::MAX.to_string(), &partition.to_string())
                    )),
                    answer
                );
            }
        }
    }
}

fn pulsar_trials(command: &str, tenant: &str) -> Vec<(Body, &'static str)> {
    let (topic, request) = (Some(format!("persistent://{tenant}/n/t")), Some(1));
    let open = || wire::OpenProducer {
        topic: topic.clone(),
        producer: Some(1),
        request,
        ..Default::default()
    };
    match command {
        "lookup" => {
            vec![(Body::Lookup(wire::Lookup { topic, request, ..Default::default() }), "See")]
        }
        "count_partitions" => vec![(
            Body::CountPartitions(wire::CountPartitions { topic, request, may_create: None }),
            "See",
        )],
        "get_schema" => {
            vec![(Body::GetSchema(wire::GetSchema { topic, request, version: None }), "See")]
        }
        "list_topics" => vec![(
            Body::ListTopics(wire::ListTopics {
                namespace: Some(format!("{tenant}/n")),
                request,
                ..Default::default()
            }),
            "List",
        )],
        "watch_topics" => vec![(crate::watchers::watch(1, &format!("{tenant}/n"), ".*"), "List")],
        "add_schema" => vec![(
            Body::AddSchema(wire::AddSchema { topic, request, schema: Some(Default::default()) }),
            "Produce",
        )],
        "subscribe" => vec![(Body::Subscribe(pulsar::subscription(&topic.unwrap(), 1)), "Consume")],
        "open_producer" => vec![
            (Body::OpenProducer(open()), "Produce"),
            (
                Body::OpenProducer(wire::OpenProducer {
                    initial_subscription: Some("first".into()),
                    ..open()
                }),
                "TenantAdmin",
            ),
        ],
        other => panic!("{other} has no rule"),
    }
}

/// Those that name nothing of a tenant's: they go by a handle or a role's own transaction, or only the broker sends them.
const PULSAR_WITHOUT_NAMES: &str = "connect response ping pong \
    send ack flow redeliver unsubscribe seek close_producer close_consumer get_stats get_last_id \
    new_transaction add_partition add_subscription end_transaction connect_coordinator unwatch_topics \
    connected challenge receipt send_error deliver success error producer_opened partition_count location stats \
    end_of_topic last_id active_change topic_list schema_found ack_result schema_added transaction_begun \
    partition_added subscription_added transaction_ended coordinator_connected topics_watched topics_changed";

#[test]
fn every_pulsar_command_lets_in_exactly_the_roles_of_its_rule() {
    let (broker, roles) = start();
    let (_, bodies) =
        include_str!("../../../schema/pulsar.proto").split_once("oneof body {").unwrap();
    let fields = bodies
        .split_once('}')
        .unwrap()
        .0
        .lines()
        .filter(|line| line.contains('=') && !line.trim().starts_with("//"));
    let commands: BTreeSet<_> =
        fields.map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    let named: Vec<_> =
        commands.difference(&PULSAR_WITHOUT_NAMES.split(' ').collect()).copied().collect();
    assert_eq!(named.len(), 8);
    for command in named {
        for (role, token, has) in &roles {
            let refusal = |body| match Pulsar::logged_in(&broker, token).call(body) {
                Body::Error(error) => (error.code(), error.message),
                Body::Location(answer) => (answer.code(), answer.message().into()),
                Body::PartitionCount(answer) => (answer.code(), answer.message().into()),
                Body::SchemaFound(answer) => (answer.code(), answer.message().into()),
                Body::SchemaAdded(answer) => (answer.code(), answer.message().into()),
                _ => (Code::Unknown, String::new()),
            };
            for ((trial, need), (on_missing, _)) in
                pulsar_trials(command, "a").into_iter().zip(pulsar_trials(command, "zz"))
            {
                let answer = refusal(trial);
                assert_eq!(
                    answer.0 == Code::Authorization,
                    !allows(has, need),
                    "{role}: {command}: {answer:?}"
                );
                if is_stranger(role) {
                    let (code, message) = refusal(on_missing);
                    assert_eq!((code, message.replace("zz", "a")), answer);
                }
            }
        }
    }
}

const ANY_ACL: &[u8] = &[1, 0xff, 0xff, 1, 0xff, 0xff, 0xff, 0xff, 1, 1];

/// The request that tries an API on the topic `t`, and what it needs. `None` if it names nothing of a tenant's.
fn kafka_trial(api: ApiKey) -> Option<(Vec<u8>, &'static str)> {
    let (none, topic) = (Fields::default(), Fields::default().topic("t"));
    let setting = none.clone().int(4, 1).int(1, 2).text("t");
    Some(match api {
        ApiKey::Produce => (kafka::produce("t", 0, &[]), "Produce"),
        ApiKey::Fetch => (kafka::fetch("t", &[(0, 0)], 0), "Consume"),
        ApiKey::ListOffsets => (none.int(4, -1).partition("t", 0).int(8, -1).frame(api, 1), "See"),
        ApiKey::Metadata => (topic.frame(api, 0), "See"),
        ApiKey::DescribeConfigs => (setting.int(4, -1).int(1, 0).frame(api, 1), "See"),
        ApiKey::OffsetCommit => (kafka::commit("g", "t", 0), "Consume"),
        ApiKey::OffsetFetch => (kafka::committed("g", "t"), "Consume"),
        ApiKey::JoinGroup => (join("other", 4), "Consume"),
        ApiKey::DescribeGroups => (none.topic("g").frame(api, 0), "Consume"),
        ApiKey::DeleteGroups => (none.topic("g").frame(api, 0), "Consume"),
        ApiKey::OffsetDelete => (none.text("g").partition("t", 0).frame(api, 0), "Consume"),
        // They go by a member's id, and have a test of their own.
        ApiKey::Heartbeat | ApiKey::SyncGroup | ApiKey::LeaveGroup => return None,
        ApiKey::CreateTopics => {
            (topic.int(4, 1).int(2, 1).int(8, 0).int(5, 0).frame(api, 2), "TenantAdmin")
        }
        ApiKey::CreatePartitions => {
            (topic.int(4, 1).int(4, -1).int(5, 0).frame(api, 0), "TenantAdmin")
        }
        ApiKey::DeleteTopics => (none.topic("absent").int(4, 0).frame(api, 1), "TenantAdmin"),
        ApiKey::DeleteRecords => {
            (none.partition("t", 0).int(8, 0).int(4, 0).frame(api, 0), "TenantAdmin")
        }
        ApiKey::AlterConfigs | ApiKey::IncrementalAlterConfigs => {
            (setting.int(5, 0).frame(api, 0), "TenantAdmin")
        }
        // It lists what the role may see, which is tested below.
        ApiKey::ListGroups => return None,
        // The timeout is refused after the role has been checked, so no role comes to own the id.
        ApiKey::InitProducerId => (none.text("id").int(4, 0).frame(api, 0), "Produce ProduceOther"),
        ApiKey::AddPartitionsToTxn => {
            (none.text("id").int(8, 0).int(2, 0).partition("t", 0).frame(api, 0), "Produce")
        }
        ApiKey::TxnOffsetCommit => (
            none.text("id")
                .text("g")
                .int(8, 0)
                .int(2, 0)
                .partition("t", 0)
                .int(8, 0)
                .text("")
                .frame(api, 0),
            "Consume",
        ),
        // They reach only the ids of the role, or of a namespace on which it has a grant, and have tests of their own.
        ApiKey::AddOffsetsToTxn | ApiKey::EndTxn | ApiKey::ListTransactions => return None,
        ApiKey::DescribeTransactions => {
            (none.raw(&[0, 2, 2, b'x', 0]).frame(api, 0), "See SeeOther")
        }
        ApiKey::DescribeProducers => {
            (none.raw(&[0, 2, 2, b't', 2, 0, 0, 0, 0, 0, 0]).frame(api, 0), "Consume")
        }
        ApiKey::ConsumerGroupHeartbeat => {
            // A member `m` joins the group `c` for the topic `t`.
            let member = none.raw(&[0, 2, b'c', 2, b'm']).int(4, 0).raw(&[0, 0]).int(4, 9000);
            (member.raw(&[2, 2, b't', 0, 0, 1, 0]).frame(api, 1), "Consume")
        }
        ApiKey::ShareGroupHeartbeat => (
            none.raw(&[0, 2, b's', 2, b'm']).int(4, 0).raw(&[0, 2, 2, b't', 0]).frame(api, 1),
            "Consume",
        ),
        ApiKey::ConsumerGroupDescribe | ApiKey::ShareGroupDescribe => {
            (none.raw(&[0, 2, 2, b'g', 0, 0]).frame(api, 1), "Consume")
        }
        ApiKey::DescribeShareGroupOffsets => {
            (none.raw(&[0, 2, 2, b'g', 0, 0, 0]).frame(api, 0), "Consume")
        }
        ApiKey::AlterShareGroupOffsets | ApiKey::DeleteShareGroupOffsets => {
            (none.raw(&[0, 2, b'g', 1, 0]).frame(api, 0), "Consume")
        }
        ApiKey::DescribeTopicPartitions => {
            (none.raw(&[0, 2, 2, b't', 0]).int(4, 9).raw(&[0xff, 0]).frame(api, 0), "See")
        }
        ApiKey::DescribeAcls => (none.raw(ANY_ACL).frame(api, 1), "TenantAdmin"),
        // The ACL is refused, and the filter matches nothing, after the role has been checked.
        ApiKey::CreateAcls | ApiKey::DeleteAcls => {
            (none.int(4, 1).raw(&[2, 0, 0, 3, 0, 0, 0, 0, 3, 3]).frame(api, 1), "TenantAdmin")
        }
        ApiKey::DescribeClientQuotas => (none.int(5, 0).frame(api, 0), "TenantAdmin"),
        ApiKey::AlterClientQuotas => {
            (none.int(4, 1).int(8, 0).int(1, 0).frame(api, 0), "TenantAdmin")
        }
        // They name topics by their ids, and have a test of their own.
        ApiKey::ShareFetch | ApiKey::ShareAcknowledge => return None,
        // They list the topics that a Metadata response would.
        ApiKey::DescribeLogDirs
        | ApiKey::ListPartitionReassignments
        | ApiKey::ListConfigResources => return None,
        ApiKey::DescribeUserScramCredentials => (none.raw(&[0, 0, 0]).frame(api, 0), "SuperUser"),
        ApiKey::AlterUserScramCredentials => {
            (none.raw(&[0, 2, 2, b'u', 1, 0, 1, 0]).frame(api, 0), "SuperUser")
        }
        ApiKey::ApiVersions
        | ApiKey::SaslHandshake
        | ApiKey::SaslAuthenticate
        | ApiKey::DescribeCluster
        | ApiKey::FindCoordinator => return None,
        other => panic!("{other:?} has no rule"),
    })
}

/// Opens a share session on the topic's first partition, and does not wait.
fn share_fetch(topic_id: &[u8]) -> Vec<u8> {
    let limits = Fields::default()
        .raw(&[0, 2, b's', 2, b'm'])
        .raw(&[0; 12])
        .int(4, 9000)
        .int(4, 9)
        .int(4, 9);
    limits.raw(&[2]).raw(topic_id).raw(&[2, 0, 0, 0, 0, 1, 0, 0, 1, 0]).frame(ApiKey::ShareFetch, 1)
}

/// If the trial was a heartbeat, its member leaves, so that the next role finds no group of this role's.
fn undo_join(owner: &mut Kafka, trial: &[u8]) {
    if let Some(place) = trial.windows(6).position(|bytes| bytes == b"\x02m\0\0\0\0") {
        owner.call(&[&trial[..place + 2], &[0xff; 4], &trial[place + 6..]].concat());
    }
}

/// Where an answer that allows has a code, it has nothing else that looks like these.
fn is_denial(api: ApiKey, answer: &[u8]) -> bool {
    let start = if api == ApiKey::Metadata { answer.len() - 9 } else { 0 };
    answer[start..].windows(2).take(28).any(|pair| matches!(pair, [0, 29 | 30 | 31 | 53]))
}

/// As a consumer of `t`.
fn join(group: &str, version: i64) -> Vec<u8> {
    let member =
        Fields::default().text(group).int(4, 600_000).int(4, 600_000).text("").text("consumer");
    member
        .topic("range")
        .blob(&Fields::default().int(2, 0).topic("t").0)
        .frame(ApiKey::JoinGroup, version)
}

#[test]
fn every_kafka_request_lets_in_exactly_the_roles_of_its_rule() {
    let (broker, roles) = start();
    let mut owner = Kafka::logged_in(&broker, "a/n", broker.token.as_ref().unwrap());

    let versions = owner.call(&Fields::default().frame(ApiKey::ApiVersions, 0));
    for key in versions[6..].chunks(6).map(|row| i16::from_be_bytes([row[0], row[1]])) {
        let api = ApiKey::try_from(key).unwrap();
        let Some((trial, need)) = kafka_trial(api) else { continue };
        let mut nameless = Kafka::connect(&broker);
        nameless.write(&trial);
        assert!(nameless.read().is_none(), "{api:?}");
        for (role, token, has) in &roles {
            owner.call(&kafka::commit("g", "t", 0));
            let answer = |namespace| Kafka::logged_in(&broker, namespace, token).call(&trial);
            let own = answer("a/n");
            undo_join(&mut owner, &trial);
            assert_eq!(is_denial(api, &own), !allows(has, need), "{role}: {api:?}: {own:?}");
            if is_stranger(role) {
                let blanked =
                    |answer: &[u8], tenant| String::from_utf8_lossy(answer).replace(tenant, "?");
                assert_eq!(
                    blanked(&answer("z/n"), ['a', 'z']),
                    blanked(&own, ['a', 'z']),
                    "{api:?}"
                );
            }
        }
    }
    owner.call(&kafka::commit("g", "t", 0));
    let described = owner.call(&kafka_trial(ApiKey::DescribeTopicPartitions).unwrap().0);
    let topic_id = described[described.windows(7).position(|bytes| bytes == b"geminga").unwrap()..]
        [..16]
        .to_vec();
    for (role, token, has) in &roles {
        let mut kafka = Kafka::logged_in(&broker, "a/n", token);
        let lists = |answer: &[u8], name: &[u8; 3]| answer.windows(3).any(|found| found == name);
        let groups = kafka.call(&Fields::default().frame(ApiKey::ListGroups, 0));
        let topics = kafka.call(&Fields::default().int(4, 0).frame(ApiKey::Metadata, 0));
        let sizes = kafka.call(&Fields::default().int(4, -1).frame(ApiKey::DescribeLogDirs, 1));
        let settings =
            kafka.call(&Fields::default().raw(&[0, 2, 2, 0]).frame(ApiKey::ListConfigResources, 1));
        let shared = kafka.call(&share_fetch(&topic_id));
        assert_eq!(
            [
                lists(&groups, b"\0\x01g"),
                lists(&topics, b"\0\x01t"),
                lists(&sizes, b"\0\x01t"),
                lists(&settings, b"\x02t\x02")
            ],
            ["Consume", "See", "See", "See"].map(|need| allows(has, need)),
            "{role}"
        );
        // The code follows the topic's id, the count of its partitions and the partition's index.
        let code =
            shared.windows(16).position(|bytes| bytes == topic_id).map(|place| shared[place + 22]);
        assert_eq!(code, Some(if allows(has, "Consume") { 0 } else { 29 }), "{role}");
    }
}

#[test]
fn only_a_role_that_may_consume_the_namespace_acts_for_anothers_member() {
    let (broker, roles) = start();
    let mut owner = Kafka::logged_in(&broker, "a/n", broker.token.as_ref().unwrap());
    for (number, (role, token, has)) in roles.iter().enumerate() {
        let group = format!("live-{number}");
        let joined = owner.call(&join(&group, 1));
        // The leader's id comes behind the code, the generation and the protocol.
        let leader = str::from_utf8(&joined[15..][..joined[14].into()]).unwrap();
        let codes = |namespace, id| {
            let named = Fields::default().text(&group);
            let member = named.clone().int(4, 1).text(id);
            let mut kafka = Kafka::logged_in(&broker, namespace, token);
            [
                member.clone().frame(ApiKey::Heartbeat, 0),
                member.int(4, 0).frame(ApiKey::SyncGroup, 0),
                named.text(id).frame(ApiKey::LeaveGroup, 0),
            ]
            .map(|trial| kafka.call(&trial)[1])
        };
        assert_eq!([codes("a/n", "unknown"), codes("z/n", "unknown")], [[25; 3]; 2], "{role}");
        let may = allows(has, "Consume") && allows(has, "List");
        assert_eq!(codes("a/n", leader), [if may { 0 } else { 30 }; 3], "{role}");
    }
}

#[test]
fn listings_and_metrics_name_no_other_tenant() {
    let (mut broker, _) = start();
    broker.ok("namespaces create b/own --max-producers 5");
    broker.ok("broker update --max-topics 100");
    broker.token = Some(token(&broker, "b-admin"));
    assert_eq!(
        (broker.ok("tenants list"), broker.ok("namespaces list")),
        ("b\n".into(), "b/own\n".into())
    );
    let (metrics, overview) = (
        broker.http("GET", "/metrics?detail=topics", "").1,
        broker.http("GET", "overview?by=tenant", "").1,
    );
    assert!(metrics.as_str().unwrap().contains("b/own"));
    assert!(
        metrics
            .as_str()
            .unwrap()
            .lines()
            .all(|line| line.starts_with('#') || line.contains("=\"b/own")),
        "{metrics}"
    );
    assert_eq!(
        (&overview["matched"], &overview["rows"][0]["name"], &overview["total"]["topics"]),
        (&1.into(), &"b".into(), &0.into())
    );
    let one_topic = format!("Bearer {}", token(&broker, "topic-reader --domain a.example"));
    let seen = |path| broker.http_with(&[("authorization", &one_topic)], "GET", path, "").1;
    assert!(
        seen("/metrics?detail=topics")
            .as_str()
            .unwrap()
            .lines()
            .all(|line| line.starts_with('#') || line.contains("a/n/t\""))
    );
    assert_eq!(
        (&seen("overview")["matched"], &seen("overview")["counters"]),
        (&1.into(), &serde_json::Value::Null)
    );
    let limits = broker.json("namespaces describe b/own")["limits"].take();
    let used = |level: &str| {
        limits.as_array().unwrap().iter().find(|row| row["level"] == level).unwrap()["used"]
            .as_u64()
    };
    assert_eq!((used("namespace"), used("broker")), (Some(0), None));
    assert!(broker.refused("namespaces create b/fast --pool mine").contains("super-user"));
}
