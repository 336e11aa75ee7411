//! Printing that does not panic when the output is closed.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::{Exit, Failure};
use crate::types::secrets::redact;
pub use crate::types::units::counted;

/// Whether the command line has `--json`.
static WANTS_JSON: AtomicBool = AtomicBool::new(false);

/// A command's result, as text and as JSON.
pub struct Report {
    pub text: String,
    pub json: Value,
}

impl Report {
    pub fn done(verb: &str, what: &str, name: impl Display) -> Self {
        Self { text: format!("{verb} {what} {name}"), json: json!({ verb: name.to_string() }) }
    }

    /// The result of a `create --if-not-exists` that had nothing to do.
    pub fn exists(what: &str, name: impl Display) -> Self {
        Self {
            text: format!("{what} {name} exists already, and is unchanged"),
            json: json!({ "exists": name.to_string() }),
        }
    }

    pub fn print(&self, as_json: bool) -> Result<(), Failure> {
        match self.text.as_str() {
            _ if as_json => print(format_args!("{:#}", self.json)),
            "" => Ok(()),
            text => print(text),
        }
    }

    pub fn list(names: Vec<String>) -> Self {
        Self { text: names.join("\n"), json: names.into() }
    }
}

/// Writes a line of data to standard output. A closed pipe is not an error.
pub fn print(line: impl Display) -> Result<(), Failure> {
    ignore_closed_pipe(writeln!(io::stdout().lock(), "{line}"))
}

pub fn ignore_closed_pipe(outcome: io::Result<()>) -> Result<(), Failure> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Makes errors JSON from now on, and also the notes that no terminal shows.
pub fn use_json() {
    WANTS_JSON.store(true, Ordering::Relaxed);
}

pub fn wants_json() -> bool {
    WANTS_JSON.load(Ordering::Relaxed)
}

/// Writes a line to standard error. If that fails there is nowhere left to say so.
fn write_aside(line: impl Display) {
    _ = writeln!(io::stderr().lock(), "{line}");
}

/// Writes a line for a person to standard error.
pub fn note(line: impl Display) {
    let line = line.to_string();
    if wants_json() && !io::stderr().is_terminal() {
        write_aside(json!({ "note": redact(&line) }));
    } else {
        write_aside(redact(&line));
    }
}

/// Writes the error that ends a command to standard error.
pub fn error(failure: &Failure) {
    let message = redact(&failure.message);
    if !wants_json() {
        return write_aside(format_args!("error: {message}"));
    }
    let kind = match failure.exit {
        Exit::Failed => "failed",
        Exit::Usage => "usage",
        Exit::Unreachable => "unreachable",
    };
    write_aside(json!({ "error": message, "kind": kind, "exitCode": failure.exit as u8 }));
}

/// Makes a name that a client has chosen safe to show in a table on a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Lines up rows under the first, which is the heading.
pub fn table(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let mut line = String::new();
        row.iter().zip(&widths).for_each(|(cell, width)| _ = write!(line, "{cell:width$}  "));
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A progress bar for `total_bytes` of work, shown on standard error if that is a terminal.
pub fn bytes_bar(total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {msg}");
    ProgressBar::new(total_bytes).with_style(style.expect("the template is valid"))
}

/// A spinner for work of unknown size. The spinner is cleared when dropped.
pub fn waiting(what: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("the template is valid");
    let spinner = ProgressBar::new_spinner()
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(std::time::Duration::from_millis(150));
    }
    spinner
}
