//! Reads the TOML file. Every error names the key and its line.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{KEYS, Layer, Scope, Typed};
use crate::cli::lines::{UTF8_MARK, is_utf16};
use crate::model::error::quoted;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    Top,
    Defaults,
    Core(usize),
}

struct Parser<'a> {
    path: &'a Path,
    text: &'a str,
    layer: Layer,
}

pub(super) fn read(path: &Path) -> Result<Layer, String> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read {}: {error}", path.display()))? as u64
        > MAX_FILE_BYTES
    {
        return Err(format!(
            "{} is over 1 MiB, which is too large for a configuration file",
            path.display()
        ));
    }
    if is_utf16(&bytes) {
        return Err(format!("{} is UTF-16; save it as UTF-8", path.display()));
    }
    let bytes = bytes.strip_prefix(UTF8_MARK).unwrap_or(&bytes);
    let text = str::from_utf8(bytes).map_err(|error| {
        format!(
            "{}, line {}: this is not UTF-8; save the file as UTF-8",
            path.display(),
            line_at(bytes, error.valid_up_to())
        )
    })?;

    let table = DeTable::parse(text).map_err(|error| {
        let number = line_at(bytes, error.span().map_or(0, |span| span.start));
        let line = text.lines().nth(number - 1).unwrap_or_default().trim();
        let is_bare = line.split_once('=').is_some_and(|(_, value)| {
            value.trim().starts_with(|c: char| c.is_alphanumeric() || c == '/')
        });
        let hint = if is_bare && !error.message().contains("duplicate") {
            "; sizes, durations and other text go in quotes"
        } else {
            ""
        };
        format!(
            "{}, line {number}: cannot read {}: {}{hint}",
            path.display(),
            quoted(line),
            error.message().replace('\n', " ")
        )
    })?;
    let mut parser = Parser { path, text, layer: Layer::new() };
    parser.section(table.get_ref(), Section::Top)?;
    Ok(parser.layer)
}

fn line_at(bytes: &[u8], position: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &bytes[..position.min(bytes.len())]).count()
}

impl Parser<'_> {
    fn place<T>(&self, of: &Spanned<T>) -> String {
        format!("{}, line {}", self.path.display(), line_at(self.text.as_bytes(), of.span().start))
    }

    fn section(&mut self, table: &DeTable<'_>, section: Section) -> Result<(), String> {
        let mut items: Vec<_> = table.iter().collect();
        items.sort_by_key(|(name, _)| name.span().start);
        for (name, value) in items {
            match (section, name.get_ref().as_ref(), value.get_ref()) {
                (Section::Top, "defaults", DeValue::Table(table)) => {
                    self.section(table, Section::Defaults)?
                }
                (Section::Top, "core", DeValue::Table(cores)) => {
                    for (name, value) in cores {
                        let core = name.get_ref().parse().ok().zip(value.get_ref().as_table());
                        let (core, table) = core.ok_or_else(|| {
                            format!("{}: {} is not a core's number; write [core.0], or [defaults] for all", self.place(name), quoted(name.get_ref()))
                        })?;
                        self.section(table, Section::Core(core))?;
                    }
                }
                (_, key, value) => self.set(key, value, section, &self.place(name))?,
            }
        }
        Ok(())
    }

    fn set(
        &mut self,
        name: &str,
        value: &DeValue<'_>,
        section: Section,
        place: &str,
    ) -> Result<(), String> {
        let allows = |scope| match section {
            Section::Top => scope == Scope::Broker,
            Section::Defaults => scope == Scope::Core,
            Section::Core(_) => scope != Scope::Broker,
        };
        let Some(key) = KEYS.iter().find(|key| key.name == name) else {
            let known: Vec<_> =
                KEYS.iter().filter(|key| allows(key.scope)).map(|key| key.name).collect();
            let sections = if section == Section::Top {
                ", and the sections [defaults] and [core.N]"
            } else {
                ""
            };
            return Err(format!(
                "{place}: unknown key {}; here there are {}{sections}",
                quoted(name),
                known.join(", ")
            ));
        };
        if !allows(key.scope) {
            let home = match key.scope {
                Scope::Broker => "at the top, before any section",
                Scope::Core => "under [defaults] or [core.N]",
                Scope::OneCore => "under [core.N]",
            };
            return Err(format!("{place}: {name} belongs {home}"));
        }
        let origin = format!("{place}: {name}");
        let text = match value {
            DeValue::Array(items) if name == "cores" || key.is_list() => items
                .iter()
                .map(|item| scalar(item.get_ref()))
                .collect::<Option<Vec<_>>>()
                .map(|items| items.join(",")),
            _ => scalar(value),
        };
        let text = text.ok_or_else(|| {
            format!(
                "{origin}: this must be a number or a string, and is of the type {}",
                value.type_str()
            )
        })?;
        (key.check)(&text).map_err(|problem| format!("{origin}: {problem}"))?;
        let core = if let Section::Core(core) = section { Some(core) } else { None };
        self.layer.insert((key.name, core), Typed { text, origin });
        Ok(())
    }
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .ok()
            .map(|number| number.to_string()),
        DeValue::Boolean(value) => Some(value.to_string()),
        DeValue::Float(number) => Some(number.as_str().into()),
        _ => None,
    }
}
