//! Reading a file that a person has named.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::model::units::format_size;

/// `-` is standard input.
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
