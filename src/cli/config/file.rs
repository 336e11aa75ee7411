//! Reads the TOML file. A key may be spelt with dashes, as its flag is. Every error names the key
//! and its line.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{KEYS, Layer, Scope, Typed};
use crate::cli::input::read_whole;
use crate::types::document::{Document, scalar, scalars};
use crate::types::error::quoted;

const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    Top,
    Defaults,
    Core(usize),
}

struct Parser<'a> {
    path: &'a Path,
    document: &'a Document<'a>,
    layer: Layer,
}

pub(super) fn read(path: &Path) -> Result<Layer, String> {
    parse(path, &read_whole(path, MAX_FILE_BYTES)?)
}

pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Layer, String> {
    let document =
        Document::parse(bytes).map_err(|problem| format!("{}, {problem}", path.display()))?;
    let mut parser = Parser { path, document: &document, layer: Layer::new() };
    parser.section(&document.table, Section::Top)?;
    Ok(parser.layer)
}

impl Parser<'_> {
    fn place<T>(&self, of: &Spanned<T>) -> String {
        format!("{}, line {}", self.path.display(), self.document.line_of(of))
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
        let Some(key) = KEYS.iter().find(|key| key.name == name.replace('-', "_")) else {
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
        let origin = format!("{place}: {}", key.name);
        let text = if key.name == "cores" || key.is_list() {
            scalars(value).map(|items| items.join(","))
        } else {
            scalar(value)
        };
        let text = text.map_err(|problem| format!("{origin}: {problem}"))?;
        (key.check)(&text).map_err(|problem| format!("{origin}: {problem}"))?;
        let core = if let Section::Core(core) = section { Some(core) } else { None };
        match self.layer.insert((key.name, core), Typed { text, origin }) {
            Some(first) => {
                Err(format!("{place}: {name} repeats {}; keep one of them", first.origin))
            }
            None => Ok(()),
        }
    }
}
