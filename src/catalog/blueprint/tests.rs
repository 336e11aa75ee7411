use std::sync::Arc;

use super::*;
use crate::auth::{Author, Principal};
use crate::catalog::{Catalog, Change, FileStore, Grant, Right, Scope, Use};

const FILE: &str = include_str!("../../../tests/fixtures/setup.toml");

struct Rig(Catalog, tempfile::TempDir);

fn open(directory: &tempfile::TempDir) -> Catalog {
    Catalog::open(Box::new(FileStore::open(directory.path()).unwrap()), "standalone").unwrap()
}

impl Rig {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let rig = Self(open(&directory), directory);
        rig.0.submit_and_wait(Change::AddShards(2)).unwrap();
        rig.apply(FILE).unwrap();
        rig
    }

    fn apply(&self, text: &str) -> Result<(), String> {
        let change = Change::Apply(
            Arc::new(Blueprint::read(text.as_bytes())?),
            Author::of(&Principal::default()),
            0,
        );
        self.0.submit_and_wait(change).map(drop).map_err(|refusal| refusal.message)
    }

    fn export(&self) -> String {
        Blueprint::of(&self.0.snapshot()).to_string()
    }
}

#[test]
fn what_is_applied_is_exported_as_it_was_also_after_a_restart() {
    let rig = Rig::new();
    assert_eq!(rig.export(), FILE);
    assert_eq!(Blueprint::of(&open(&rig.1).snapshot()).to_string(), FILE);
}

#[test]
fn kafkas_settings_and_single_limits_of_retention_are_exported_and_applied() {
    use crate::catalog::topic_config::{Edit, Operation};
    let (rig, topic) = (Rig::new(), "shop/eu/orders".parse::<TopicName>().unwrap());
    let described = |rig: &Rig| {
        let found = rig.0.snapshot().topic(&topic).unwrap().clone();
        (found.policies, found.config.given().clone())
    };
    for (name, value) in [
        ("cleanup.policy", "compact,delete"),
        ("min.cleanable.dirty.ratio", "0.1"),
        ("retention.bytes", "0"),
        ("retention.ms", "-1"),
        ("retention.ms", "0"),
        ("retention.bytes", "5000"),
        ("retention.bytes", "-1"),
    ] {
        let edit = Edit::new(name, Operation::Set(value.into())).unwrap();
        rig.0.submit_and_wait(Change::ConfigureTopic(topic.clone(), vec![edit])).unwrap();
        let other = Rig::new();
        other.apply(&rig.export()).unwrap();
        assert_eq!(described(&other), described(&rig), "{name}={value}");
    }
}

#[test]
fn the_forms_that_people_save_make_no_difference() {
    let now = Rig::new().0.snapshot();
    let typed = FILE
        .replace("10G, then hold", "10 gib THEN Hold")
        .replace("7d", "168H")
        .replace("admin-roles", "admin_roles")
        .replace("weight = 3", "weight = \"3\"");
    for text in
        [FILE, &typed, &format!("\u{feff}{}", FILE.replace('\n', "\r\n").replace(" = ", "\t=\t"))]
    {
        let differences = Blueprint::read(text.as_bytes()).unwrap().differences(&now, &[].into());
        assert!(differences.is_empty(), "{differences:?}");
    }
}

#[test]
fn a_section_is_the_whole_truth_and_other_objects_stay() {
    let rig = Rig::new();
    let text = "[routers.\"shop/eu/events\"]\ntype = \"topic\"\nbindings = [{ topic = \"shop/eu/orders\", key = \"orders.#\" }]";
    let [difference] =
        &Blueprint::read(text.as_bytes()).unwrap().differences(&rig.0.snapshot(), &[].into())[..]
    else {
        panic!()
    };
    assert_eq!(
        (difference.removed.len(), difference.added.len(), difference.is_new),
        (2, 0, false)
    );
    rig.apply(text).unwrap();
    let kept = FILE.lines().filter(|line| !line.contains("refunds") && !line.contains("alternate"));
    assert_eq!(Vec::from_iter(rig.export().lines()), Vec::from_iter(kept));
}

#[test]
fn a_tenant_and_its_namespace_change_cluster_together() {
    let moved =
        FILE.replace("[\"standalone\", ", "[").replace("[\"standalone\"]", "[\"us-east1\"]");
    let rig = Rig::new();
    rig.apply(&moved).unwrap();
    assert_eq!(rig.export(), moved);
}

#[test]
fn a_fault_names_its_line_and_changes_nothing() {
    let rig = Rig::new();
    for (text, line, words) in [
        ("[tenant.x]", 2, "not a section"),
        ("[tenants.x]\nadmin-role = []", 3, "unknown key"),
        ("[tenants.x]\nadmin-roles = \"a,b\"", 3, "as a list"),
        ("[tenants.x]\nweight = 1\nWeight = 2", 3, "twice"),
        ("[tenants.x]\nmax-storage = 10G", 3, "in quotes"),
        ("[tenants.x]\nmax-storage = \"1,5G\"", 3, "not a size"),
        ("[tenants.x]\nallowed-clusters = [\"mars\"]", 2, "clusters create mars"),
        ("[tenants.shop]\nallowed-clusters = [\"us-east1\"]", 2, "must allow"),
        ("[namespaces.x/y]", 2, "slash"),
        ("[namespaces.\"x/y\"]", 2, "tenant \"x\" does not exist"),
        ("[namespaces.\"shop/eu\"]\npool = \"fast\"", 2, "stays in the pool"),
        ("[namespaces.\"shop/eu\"]\ngrants.a.b = [\"consume\"]", 3, "a role with a dot"),
        (
            "[namespaces.\"shop/eu\"]\nretention-time = 0\nretention-size = \"1G\"",
            2,
            "keeps nothing",
        ),
        ("[topics.\"shop/eu/orders\"]", 2, "partitions = 2"),
        ("[topics.\"shop/eu/orders\"]\npartitions = 1", 2, "only get more"),
        ("[topics.\"shop/eu/events\"]", 2, "exists already"),
        ("[topics.t]\nweight = 2", 3, "only a tenant"),
        ("[topics.t]\n[topics.\"public/default/t\"]", 2, "also on line"),
        ("[routers.\"shop/eu/events\"]\ntype = \"fanout\"", 2, "cannot be changed"),
        ("[routers.r]\ntype = \"direct\"\nbindings = [{ topic = \"t\" }]", 2, "needs a key"),
    ] {
        let error = rig.apply(&format!("[tenants.first]\n{text}")).unwrap_err();
        assert!(
            error.contains(&format!("line {line}")) && error.contains(words),
            "{text}: {error}"
        );
    }
    assert_eq!(rig.export(), FILE);
}

#[test]
fn a_stored_wildcard_stays_literal_and_can_be_applied_again_and_revoked() {
    let items = r#"{"broker": {"shards": 1, "first_partition": 0, "next_partition": 0, "moves": 0},
        "tenants/a": {"admin_roles": ["ops.*"], "allowed_clusters": []},
        "namespaces/a/n": {"grants": {"svc.*": {"produce": true, "consume": false}}}}"#;
    let stored = Snapshot::of(serde_json::from_str(items).unwrap()).unwrap();
    let namespace = "a/n".parse().unwrap();
    for role in ["svc.web", "ops.eve"] {
        let mut who = Principal::default();
        who.role = role.into();
        assert!(stored.authorize(&who, Right::Namespace(&namespace, Use::Produce)).is_err());
    }
    let apply = |text: String| {
        let blueprint = Blueprint::read(text.as_bytes()).unwrap();
        Change::Apply(blueprint.into(), Author::of(&Principal::default()), 0).check(&stored)
    };
    let exported = Blueprint::of(&stored).to_string();
    apply(exported.replace("[tenants.a]", "[tenants.a]\nmax-topics = 5") + "message-ttl = \"1h\"")
        .unwrap();
    assert!(apply(exported.replace("produce", "consume")).is_err());
    let revoke = Change::SetGrant(Scope::Namespace(namespace), "svc.*".into(), Grant::default());
    revoke.check(&stored).unwrap();
}
