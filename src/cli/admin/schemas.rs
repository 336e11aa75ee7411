//! `geminga schemas`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::Report;
use super::consent::Consent;
use super::http::{Api, segment, topic_path};
use super::pages::{cell, table_of};
use crate::auth::pem;
use crate::cli::Failure;
use crate::cli::input::read_whole;
use crate::cli::output::{counted, table};
use crate::cli::produce::parse_property;
use crate::schema::{MAX_SCHEMA_BYTES, Schema, SchemaKind, native_protobuf_definition};
use crate::types::TopicName;
use crate::types::units::format_time;

#[derive(Subcommand)]
pub enum Action {
    /// List the versions of a topic's schema
    List { topic: TopicName },
    /// Show a version of a topic's schema
    #[command(alias = "get")]
    Describe {
        topic: TopicName,
        /// The version to show [default: the latest]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
        /// Print only the definition, as a file for `schemas upload`
        #[arg(long)]
        definition: bool,
    },
    /// Add a version to a topic's schema, unless the topic has that version already
    #[command(alias = "create")]
    Upload(Upload),
    /// Check that a schema is compatible with a topic's versions, and store nothing
    Check(Upload),
    /// Delete all versions of a topic's schema
    Delete {
        topic: TopicName,
        /// Also forget the versions' numbers, so that the next schema is version 0
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Upload {
    topic: TopicName,
    /// An Avro definition, a file for `pulsar-admin schemas upload`, or - for standard input. A primitive type needs none
    #[arg(required_unless_present = "kind")]
    file: Option<PathBuf>,
    /// The schema's type, such as avro, json, string, int64 or key-value [default: the type that the file names, or avro]
    #[arg(long = "type", value_name = "TYPE", value_parser = parse_kind)]
    kind: Option<SchemaKind>,
    /// For Protobuf, the full name of the message. FILE is then what `protoc --include_imports --descriptor_set_out` writes
    #[arg(long, value_name = "NAME", requires = "file", conflicts_with = "kind")]
    message: Option<String>,
    /// A property of the schema; may be repeated
    #[arg(long = "property", value_name = "NAME=VALUE", value_parser = parse_property)]
    properties: Vec<(String, String)>,
}

fn parse_kind(text: &str) -> Result<SchemaKind, String> {
    SchemaKind::from_name(&text.trim().to_uppercase().replace('-', "_")).ok_or_else(|| {
        "choose a type such as avro, json, protobuf-native, key-value, string, boolean, int32, int64 or double".into()
    })
}

fn path(topic: &TopicName) -> String {
    format!("schemas/{}/{}", topic.namespace(), segment(topic.whole().local()))
}

/// The versions of a topic's schema, oldest first.
pub(in crate::cli) fn versions(api: &Api, topic: &TopicName) -> Result<Vec<Value>, Failure> {
    let mut answer = api.get(&format!("{}/schemas", path(topic)))?;
    serde_json::from_value(answer["getSchemaResponses"].take()).map_err(|_| api.not_a_broker())
}

/// Like [`versions`], but refuses a topic that has none.
fn existing_versions(api: &Api, topic: &TopicName) -> Result<Vec<Value>, Failure> {
    let all = Some(versions(api, topic)?).filter(|all| !all.is_empty());
    all.ok_or_else(|| Failure::failed(format!("{topic} has no schema")))
}

impl Upload {
    /// The body of the call. The schema is validated here, so that an error can name the file.
    fn body(&self) -> Result<Value, Failure> {
        let read = self.file.as_ref().map(|path| read_whole(path, 2 * MAX_SCHEMA_BYTES));
        let bytes = read.transpose().map_err(Failure::usage)?.unwrap_or_default();
        self.body_from(&bytes).map_err(|problem| match &self.file {
            Some(path) => Failure::usage(format!("{}: {problem}", path.display())),
            None => {
                Failure::usage(format!("this type needs a file with its definition: {problem}"))
            }
        })
    }

    fn body_from(&self, bytes: &[u8]) -> Result<Value, String> {
        let (named_kind, text, mut properties) = match &self.message {
            Some(message) => {
                let text = native_protobuf_definition(bytes, message)?;
                (Some(SchemaKind::ProtobufNative), text, BTreeMap::new())
            }
            None => unwrap_definition(bytes)?,
        };
        if let Some((given, named)) =
            self.kind.zip(named_kind).filter(|(given, named)| given != named)
        {
            return Err(format!(
                "it has the type {}, and --type says {}",
                named.name(),
                given.name()
            ));
        }
        let kind = self.kind.or(named_kind).unwrap_or(SchemaKind::Avro).name();
        properties.extend(self.properties.iter().cloned());
        Schema::from_rest(kind, &text, properties.clone()).map_err(|refusal| refusal.message)?;
        Ok(json!({ "type": kind, "schema": text, "properties": properties }))
    }
}

type Definition = (Option<SchemaKind>, String, BTreeMap<String, String>);

/// Reads a bare definition, or one that is wrapped with its type and properties as `pulsar-admin`
/// takes it and as `schemas describe --json` prints it.
fn unwrap_definition(bytes: &[u8]) -> Result<Definition, String> {
    let text = pem::text(bytes)
        .map_err(|problem| format!("{problem}; for Protobuf descriptors, add --message"))?;
    if text.lines().any(|line| line.starts_with("syntax ") || line.starts_with("message ")) {
        return Err("a .proto file must be compiled first; run `protoc --include_imports --descriptor_set_out=FILE`, and give that file with --message".into());
    }
    let file: Value = serde_json::from_str(text).unwrap_or_default();
    let kind = file["type"].as_str().and_then(|name| parse_kind(name).ok());
    let Some((kind, inner)) = kind.zip(file.get("schema").or(file.get("data"))) else {
        return Ok((None, text.trim().into(), BTreeMap::new()));
    };
    let properties: Option<_> = serde_json::from_value(file["properties"].clone())
        .map_err(|_| "its properties must be an object of strings")?;
    let inner = inner.as_str().map_or_else(|| inner.to_string(), String::from);
    Ok((Some(kind), inner, properties.unwrap_or_default()))
}

pub(super) fn run(action: Action, api: &Api) -> Result<Report, Failure> {
    Ok(match action {
        Action::List { topic } => {
            let all = versions(api, &topic)?;
            // A schema may be older than its topic, so only an empty list suggests a misspelt name.
            if all.is_empty() {
                api.check_exists(&format!("{}/subscriptions", topic_path(&topic)))?;
            }
            let row = |one: &Value| [cell(&one["version"]), cell(&one["type"]), stored_at(one)];
            Report {
                text: table_of(["VERSION", "TYPE", "STORED"], all.iter().map(row)),
                json: all.into(),
            }
        }
        Action::Describe { topic, version, definition } => {
            describe(api, &topic, version, definition)?
        }
        Action::Upload(upload) => {
            let answer = api.call(
                Method::POST,
                &format!("{}/schema", path(&upload.topic)),
                &upload.body()?,
            )?;
            let version = &answer["version"]["version"];
            Report {
                text: format!("the schema is version {version} of {}", upload.topic),
                json: json!({ "topic": upload.topic, "version": version }),
            }
        }
        Action::Check(upload) => {
            let json = api.call(
                Method::POST,
                &format!("{}/compatibility", path(&upload.topic)),
                &upload.body()?,
            )?;
            let strategy =
                cell(&json["schemaCompatibilityStrategy"]).to_lowercase().replace('_', "-");
            let text = format!(
                "the schema is compatible with {}, whose strategy is {strategy}",
                upload.topic
            );
            Report { text, json }
        }
        Action::Delete { topic, force, consent } => {
            // After a plain delete, --force still has the numbers to forget.
            let all = if force { versions(api, &topic)? } else { existing_versions(api, &topic)? };
            let effect = format!(
                "it deletes {}, and the stored messages can no longer be decoded",
                counted(all.len() as u64, "version")
            );
            consent.guard(
                api,
                format!("delete the schema of {topic}"),
                || Ok(vec![effect]),
                || {
                    api.call(
                        Method::DELETE,
                        &format!("{}/schema?force={force}", path(&topic)),
                        &Value::Null,
                    )?;
                    Ok(Report::done("deleted", "the schema of", &topic))
                },
            )?
        }
    })
}

fn stored_at(version: &Value) -> String {
    version["timestamp"].as_u64().map_or("-".into(), format_time)
}

fn describe(
    api: &Api,
    topic: &TopicName,
    version: Option<u64>,
    is_bare: bool,
) -> Result<Report, Failure> {
    let all = existing_versions(api, topic)?;
    let json = all.iter().rfind(|one| version.is_none_or(|version| one["version"] == version));
    let json = json.cloned().ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|one| cell(&one["version"]))).join(", ");
        Failure::failed(format!("the schema of {topic} has no such version; it has {known}"))
    })?;
    let definition = json["data"].as_str().unwrap_or_default().to_owned();
    if is_bare {
        return Ok(Report { text: definition, json });
    }
    let mut rows = vec![
        vec!["topic".into(), topic.to_string()],
        vec!["version".into(), cell(&json["version"])],
        vec!["type".into(), cell(&json["type"])],
        vec!["stored".into(), stored_at(&json)],
    ];
    let properties = json["properties"].as_object().into_iter().flatten();
    rows.extend(properties.map(|(name, value)| vec![cell(&json!(name)), cell(value)]));
    let text = format!("{}\n\n{}", table(&rows), indented(&definition).unwrap_or(definition));
    Ok(Report { text: text.trim_end().into(), json })
}

/// Lays JSON out over several lines, with its fields in their own order.
fn indented(json: &str) -> Option<String> {
    let mut out = serde_json::Serializer::pretty(Vec::new());
    serde_transcode::transcode(&mut serde_json::Deserializer::from_str(json), &mut out).ok()?;
    String::from_utf8(out.into_inner()).ok()
}
