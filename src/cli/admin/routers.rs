//! `geminga routers`.

use std::collections::BTreeMap;

use clap::{Args, Subcommand, ValueEnum};
use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::consent::Consent;
use super::existing::Existing;
use super::http::{Api, segment};
use super::{Report, facts};
use crate::cli::Failure;
use crate::cli::output::{counted, table};
use crate::cli::produce::{KEY_HASH_HELP, parse_property};
use crate::types::error::quoted;
use crate::types::{KeyHash, NamespaceName, TopicName};

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A binding matches the messages that have exactly the binding's key
    Direct,
    /// Every binding matches every message
    Fanout,
    /// A binding's key is a pattern of words between dots, where * is one word and # is any number
    Topic,
    /// A binding matches the messages that have the binding's properties
    Headers,
    /// Each message takes one binding, by a hash of its key. A binding's key is its weight
    #[value(aliases = ["consistent_hash", "x-consistent-hash"])]
    ConsistentHash,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Fate {
    Drop,
    Refuse,
    Alternate,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Match {
    All,
    Any,
}

#[derive(Args)]
pub struct Settings {
    /// What happens to a message that matches no binding. The message is counted in every case [default: drop]
    #[arg(long, value_name = "ACTION")]
    unroutable: Option<Fate>,
    /// Send messages that match no binding to this topic. A short name is in the router's namespace
    #[arg(long, value_name = "TOPIC", alias = "alternate")]
    alternate_topic: Option<String>,
    /// The hash that maps a key to one of a topic's partitions [default: murmur3]
    #[arg(long, value_name = "HASH", long_help = KEY_HASH_HELP)]
    key_hash: Option<KeyHash>,
}

#[derive(Args)]
pub struct Binding {
    #[arg(value_parser = router_name)]
    router: TopicName,
    /// The topic that gets the copies, which is created if it is new. A short name is in the router's namespace
    topic: String,
    /// For a direct router the key, and for a topic router a pattern such as 'orders.*.paid' or 'orders.#'
    #[arg(long, alias = "pattern", allow_hyphen_values = true)]
    key: Option<String>,
    /// For a headers router, a property that a message must have; may be repeated
    #[arg(long = "header", alias = "property", value_name = "NAME=VALUE", value_parser = parse_property)]
    headers: Vec<(String, String)>,
    /// Whether a message must have all of the binding's properties, or any of them
    #[arg(long = "match", value_name = "HOW", default_value = "all")]
    how: Match,
}

#[derive(Subcommand)]
pub enum Action {
    /// Create a router. Producers send to a router as they would to a topic
    Create {
        #[arg(value_parser = router_name)]
        router: TopicName,
        #[arg(long = "type", alias = "kind", value_name = "TYPE")]
        kind: Kind,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        existing: Existing,
    },
    /// Change what happens to unroutable messages, or the hash of keys
    Update {
        #[arg(value_parser = router_name)]
        router: TopicName,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        consent: Consent,
    },
    /// List a namespace's routers
    List {
        #[arg(default_value = "public/default")]
        namespace: NamespaceName,
    },
    /// Bind a topic, which then gets a copy of each message that matches
    Bind(Binding),
    /// Remove a binding. Give the same arguments that created the binding
    Unbind {
        #[command(flatten)]
        binding: Binding,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show a router's bindings and counts
    Describe {
        #[arg(value_parser = router_name)]
        router: TopicName,
    },
    /// List the topics that would get a copy of a message, without sending the message
    Test {
        #[arg(value_parser = router_name)]
        router: TopicName,
        /// The message's key
        #[arg(long, allow_hyphen_values = true)]
        key: Option<String>,
        /// A property of the message; may be repeated
        #[arg(long = "property", alias = "header", value_name = "NAME=VALUE", value_parser = parse_property)]
        properties: Vec<(String, String)>,
    },
    /// Delete a router with its bindings. The bound topics are not deleted
    Delete {
        #[arg(value_parser = router_name)]
        router: TopicName,
        /// Delete the router even if it has producers
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

fn router_name(text: &str) -> Result<TopicName, String> {
    let name = text.parse::<TopicName>().map_err(|refusal| refusal.message)?;
    Some(name)
        .filter(TopicName::is_persistent)
        .ok_or("a router has the name of a persistent topic".into())
}

pub(super) fn path(router: &TopicName) -> String {
    format!("routers/{}/{}", router.namespace(), segment(router.local()))
}

impl Settings {
    /// Resolves the alternate topic to its full name, relative to the router's namespace.
    fn beside(self, router: &TopicName) -> Result<Self, Failure> {
        let topic = self.alternate_topic.map(|name| router.neighbour(&name)).transpose();
        let alternate_topic = topic.map_err(Failure::usage)?.map(|topic| topic.to_string());
        Ok(Self { alternate_topic, ..self })
    }

    fn update(&self, api: &Api, router: &TopicName, consent: Consent) -> Result<Report, Failure> {
        let effects = || {
            let was_dropping = api.get(&path(router))?["unroutable"] == "drop";
            let effect = "messages that no binding takes are dropped from now on".to_owned();
            let drops = matches!(self.unroutable, Some(Fate::Drop));
            Ok(Vec::from_iter((drops && !was_dropping).then_some(effect)))
        };
        consent.guard(api, format!("update router {router}"), effects, || {
            api.call(Method::POST, &path(router), &self.body(None))?;
            Ok(Report::done("updated", "router", router))
        })
    }

    fn body(&self, kind: Option<Kind>) -> Value {
        json!({ "type": kind, "unroutable": self.unroutable, "alternateTopic": self.alternate_topic, "keyHash": self.key_hash })
    }

    fn fate(&self) -> String {
        match (&self.alternate_topic, self.unroutable) {
            (Some(topic), _) => format!("goes to {topic}"),
            (None, Some(Fate::Refuse)) => "is refused, and its send fails".into(),
            (None, _) => "is acknowledged, dropped and counted as unroutable; to keep or refuse such messages, give --alternate-topic or --unroutable refuse".into(),
        }
    }
}

impl Binding {
    fn topic(&self) -> Result<TopicName, Failure> {
        self.router.neighbour(&self.topic).map_err(Failure::usage)
    }

    fn unbind(&self, api: &Api, consent: Consent) -> Result<Report, Failure> {
        let (router, topic) = (&self.router, self.topic()?);
        let effect = format!("{topic} gets no more copies of the messages that the binding takes");
        consent.guard(
            api,
            format!("remove a binding of router {router}"),
            || api.get(&path(router)).map(|_| vec![effect]),
            || self.send(api, "unbind", "unbound"),
        )
    }

    fn send(&self, api: &Api, verb: &str, done: &str) -> Result<Report, Failure> {
        let headers: BTreeMap<_, _> = self.headers.iter().cloned().collect();
        if headers.len() < self.headers.len() {
            return Err(Failure::usage(
                "a binding has one value for each header; bind again for another",
            ));
        }
        let body = json!({ "topic": self.topic()?, "key": self.key, "headers": headers, "matchAny": self.how == Match::Any });
        api.call(Method::POST, &format!("{}/{verb}", path(&self.router)), &body)?;
        Ok(Report::done(done, "topic", self.topic()?))
    }
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        Action::Create { router, kind, settings, existing } => {
            let settings = settings.beside(&router)?;
            let is_router = || api.get(&path(&router)).is_ok();
            if !existing.create_unless(
                api,
                &path(&router),
                &settings.body(Some(kind)),
                is_router,
            )? {
                return Ok(Report::exists("router", router));
            }
            let mut report = Report::done("created", "router", router);
            report.text += &format!("\nA message that no binding takes {}.", settings.fate());
            report
        }
        Action::Update {
            settings: Settings { unroutable: None, alternate_topic: None, key_hash: None },
            ..
        } => {
            return Err(Failure::usage(
                "say what to change, with --unroutable, --alternate-topic or --key-hash",
            ));
        }
        Action::Update { router, settings, consent } => {
            settings.beside(&router)?.update(api, &router, consent)?
        }
        Action::List { namespace } => Report::list(api.names(&format!("routers/{namespace}"))?),
        Action::Bind(binding) => binding.send(api, "bind", "bound")?,
        Action::Unbind { binding, consent } => binding.unbind(api, consent)?,
        Action::Describe { router } => {
            let json = api.get(&path(&router))?;
            Report { text: describe(&json), json }
        }
        Action::Test { router, key, properties } => {
            let properties = json!(BTreeMap::from_iter(properties)).to_string();
            let key = key.map(|key| format!("&key={}", segment(&key))).unwrap_or_default();
            let json = api.get(&format!(
                "{}/test?properties={}{key}",
                path(&router),
                segment(&properties)
            ))?;
            let topics: Vec<_> =
                json["topics"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
            let text = match json["outcome"].as_str().unwrap_or_default() {
                "routed" => topics.join("\n"),
                "alternate" => format!("{} (the alternate topic)", topics.concat()),
                outcome => format!("unroutable: it would be {outcome}"),
            };
            Report { text, json }
        }
        Action::Delete { router, force, consent } => delete(api, &router, force, consent)?,
    })
}

fn delete(api: &Api, router: &TopicName, force: bool, consent: Consent) -> Result<Report, Failure> {
    let effects = || {
        let count = api.get(&path(router))?["bindings"].as_array().map_or(0, Vec::len);
        Ok(vec![format!(
            "it removes {}, whose topics get no more copies",
            counted(count as u64, "binding")
        )])
    };
    consent.guard(api, format!("delete router {router}"), effects, || {
        api.call(Method::DELETE, &format!("{}?force={force}", path(router)), &Value::Null)?;
        Ok(Report::done("deleted", "router", router))
    })
}

fn describe(json: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let counts = format!(
        "{} routed, as {} copies; {} unroutable",
        json["msgRouted"], json["msgCopies"], json["msgUnroutable"]
    );
    let unroutable = if json["alternateTopic"].is_null() {
        &json["unroutable"]
    } else {
        &json["alternateTopic"]
    };
    let head = facts(&[
        ("router", &json["name"]),
        ("type", &json["type"]),
        ("key hash", &json["keyHash"]),
        ("unroutable", unroutable),
        ("since the start", &counts.into()),
    ]);
    let mut rows = vec![["TOPIC", "TAKES", "BOUND BY", ""].map(String::from).to_vec()];
    for binding in json["bindings"].as_array().into_iter().flatten() {
        let headers = binding["headers"].as_object().into_iter().flatten();
        let headers = headers.map(|(name, value)| quoted(&format!("{name}={}", text(value))));
        let present = binding["present"].as_array().into_iter().flatten();
        let headers = Vec::from_iter(headers.chain(present.map(|name| quoted(&text(name)))));
        // An AMQP client gives every binding a key.
        let reads_key = json["type"] != "fanout" && json["type"] != "headers";
        let takes = match binding["key"].as_str().filter(|_| reads_key) {
            Some(key) => quoted(key),
            None if headers.is_empty() => "everything".into(),
            None => headers.join(if binding["matchAny"] == true { " or " } else { " and " }),
        };
        rows.push(vec![
            text(&binding["topic"]),
            takes,
            text(&binding["role"]),
            text(&binding["fault"]),
        ]);
    }
    format!("{head}\n\n{}", if rows.len() > 1 { table(&rows) } else { "no bindings".into() })
}
