//! Splitting a stream of bytes into lines, in bounded memory.

use std::io::{self, Read};

use crate::types::document::UTF8_MARK;

const READ_BYTES: usize = 256 << 10;

/// Yields blocks of whole lines as soon as they have been read.
pub struct Blocks<R> {
    input: R,
    rest: Vec<u8>,
    max_line_bytes: usize,
    ended: bool,
}

impl<R: Read> Blocks<R> {
    /// A line longer than `max_line_bytes` is yielded as far as it was read, and ends the input.
    pub fn new(input: R, max_line_bytes: usize) -> Self {
        // A byte-order mark and a carriage return do not count.
        let max_line_bytes = max_line_bytes + UTF8_MARK.len() + 1;
        Self { input, rest: Vec::new(), max_line_bytes, ended: false }
    }
}

impl<R: Read> Iterator for Blocks<R> {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut buffer = vec![0; READ_BYTES];
        while !self.ended {
            let read = match self.input.read(&mut buffer) {
                Ok(size) => &buffer[..size],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Some(Err(error)),
            };
            if let Some(last) = memchr::memrchr(b'\n', read) {
                self.rest.extend_from_slice(&read[..=last]);
                return Some(Ok(std::mem::replace(&mut self.rest, read[last + 1..].to_vec())));
            }
            self.rest.extend_from_slice(read);
            self.ended = read.is_empty() || self.rest.len() > self.max_line_bytes;
        }
        (!self.rest.is_empty()).then(|| Ok(std::mem::take(&mut self.rest)))
    }
}

/// The lines of a block, less their LF or CRLF.
pub fn split(mut block: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || match memchr::memchr(b'\n', block) {
        Some(end) => {
            let line = &block[..end];
            block = &block[end + 1..];
            Some(line.strip_suffix(b"\r").unwrap_or(line))
        }
        None => (!block.is_empty()).then(|| std::mem::take(&mut block)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_ending_may_be_split_between_reads() {
        let input = b"a\r".chain(&b"\n\nb"[..]).chain(&b"\rc"[..]);
        let blocks: Vec<_> = Blocks::new(input, 100).map(Result::unwrap).collect();
        assert_eq!(
            blocks.iter().flat_map(|block| split(block)).collect::<Vec<_>>(),
            [&b"a"[..], b"", b"b\rc"]
        );
    }

    #[test]
    fn an_endless_line_ends_the_input() {
        let blocks: Vec<_> =
            Blocks::new(io::repeat(b'x'), 1000).map(|block| block.unwrap().len()).collect();
        assert_eq!(blocks, [READ_BYTES]);
    }
}
