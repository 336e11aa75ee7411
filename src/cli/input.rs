//! Reading a file that a person has named, text with escapes, or the answer to a question.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use super::Failure;
use super::output::note;
use crate::admin::read_file;
use crate::auth::pem;
use crate::auth::users::password_in;
use crate::types::units::format_size;

const MAX_SECRET_BYTES: usize = 64 << 10;

/// Reads a whole file of up to `max_bytes`. The path `-` means standard input.
pub fn read_whole(path: &Path, max_bytes: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let mut take = |input: &mut dyn Read| input.take(max_bytes as u64 + 1).read_to_end(&mut bytes);
    let read = if path == "-" {
        take(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| take(&mut file))
    };
    if read.map_err(|error| format!("cannot read {}: {error}", path.display()))? > max_bytes {
        return Err(format!(
            "{} is over the limit of {}",
            path.display(),
            format_size(max_bytes as u64)
        ));
    }
    Ok(bytes)
}

/// Reads a password or a token, less its line ending. The path `-` means standard input.
pub fn read_secret(path: &Path) -> Result<String, String> {
    let parse = |bytes: &[u8]| Ok(password_in(pem::text(bytes)?).to_owned());
    if path == "-" { parse(&read_whole(path, MAX_SECRET_BYTES)?) } else { read_file(path, parse) }
}

/// Replaces `\t`, `\n`, `\r`, `\0` and `\\`, which are awkward to type in a shell. Any other
/// backslash is kept.
pub fn unescape(text: &str) -> String {
    let escapes = [("\\t", "\t"), ("\\n", "\n"), ("\\r", "\r"), ("\\0", "\0")];
    let replace = |part: &str| {
        escapes.iter().fold(part.to_owned(), |part, (typed, meant)| part.replace(typed, meant))
    };
    Vec::from_iter(text.split("\\\\").map(replace)).join("\\")
}

/// Asks on standard error, and reads one line of standard input. Only yes counts as yes.
pub(super) fn is_agreed(question: &str) -> Result<bool, Failure> {
    note(question);
    let mut answer = String::new();
    io::stdin()
        .lock()
        .take(100)
        .read_line(&mut answer)
        .map_err(|error| Failure::failed(format!("cannot read the answer: {error}")))?;
    Ok(["yes", "y"].contains(&answer.trim().to_lowercase().as_str()))
}
