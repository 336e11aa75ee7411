//! The numbers, texts, lists and sections that state changes and checkpoints are made of. Numbers
//! are LEB128, so that a hole between acks costs about two bytes.

use std::ops::Range;

use crate::engine::request::entries::Properties;
use crate::engine::subscriptions::queue::policy::Settings;
use crate::types::transaction::{Outcome, ProducerEpoch, TransactionId};
use crate::types::{Offset, ProducerId, is_skippable};

/// The tag that ends a list of sections.
const END: u64 = 0;

#[derive(Default)]
pub struct Encoder {
    pub bytes: Vec<u8>,
}

impl Encoder {
    pub fn numbers<const N: usize>(&mut self, numbers: [u64; N]) -> &mut Self {
        for mut number in numbers {
            while number >= 0x80 {
                self.bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.bytes.push(number as u8);
        }
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.numbers([text.len() as u64]).bytes.extend_from_slice(text.as_bytes());
        self
    }

    pub fn producer(&mut self, id: ProducerId) -> &mut Self {
        self.numbers([(id.0 >> 64) as u64, id.0 as u64])
    }

    /// Encodes the epoch plus 1 and the id, or else 0.
    pub fn producer_epoch(&mut self, producer: Option<ProducerEpoch>) -> &mut Self {
        match producer {
            Some(ProducerEpoch { id, epoch }) => self.numbers([u64::from(epoch) + 1, id]),
            None => self.numbers([0]),
        }
    }

    pub fn outcome(&mut self, outcome: Option<Outcome>) {
        self.numbers([match outcome {
            None => 0,
            Some(Outcome::Abort) => 1,
            Some(Outcome::Commit) => 2,
        }]);
    }

    pub fn properties(&mut self, properties: &Properties) {
        self.numbers([properties.len() as u64]);
        properties.iter().for_each(|(name, value)| _ = self.text(name).text(value));
    }

    /// Encodes settings as JSON, or as a single flag if they are plain.
    pub fn settings(&mut self, settings: &Settings) {
        debug_assert_eq!(settings.policy.check_storable(), Ok(()));
        if settings.are_plain() {
            self.numbers([settings.awaits_filter.into()]);
        } else {
            self.numbers([2]).text(&serde_json::to_string(settings).expect("settings serialise"));
        }
    }

    /// Encodes a section as its tag, the length of its contents, and the contents.
    pub fn section<T>(&mut self, tag: u64, contents: impl FnOnce(&mut Self) -> T) {
        let start = self.numbers([tag]).bytes.len();
        contents(self);
        let mut length = Self::default();
        length.numbers([(self.bytes.len() - start) as u64]);
        self.bytes.splice(start..start, length.bytes);
    }

    pub fn end_sections(&mut self) {
        self.numbers([END]);
    }

    /// Encodes each range as its distance from the end of the previous range, modulo 2^64, followed
    /// by its length.
    pub fn ranges(&mut self, count: usize, ranges: impl IntoIterator<Item = Range<Offset>>) {
        self.numbers([count as u64]);
        let mut previous: Offset = 0;
        for range in ranges {
            self.numbers([range.start.wrapping_sub(previous), range.end - range.start]);
            previous = range.end;
        }
    }

    /// Writes the ranges, and then the size of each.
    pub fn sized_ranges(&mut self, ranges: &[(Range<Offset>, u64)]) {
        self.ranges(ranges.len(), ranges.iter().map(|(range, _)| range.clone()));
        ranges.iter().for_each(|(_, size_bytes)| _ = self.numbers([*size_bytes]));
    }
}

pub struct Decoder<'a>(pub &'a [u8]);

impl Decoder<'_> {
    pub fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.0.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    pub fn text(&mut self) -> Option<String> {
        let size = self.number()? as usize;
        str::from_utf8(self.0.split_off(..size)?).ok().map(str::to_owned)
    }

    pub fn producer(&mut self) -> Option<ProducerId> {
        Some(ProducerId(u128::from(self.number()?) << 64 | u128::from(self.number()?)))
    }

    pub fn transaction(&mut self) -> Option<TransactionId> {
        TransactionId::from_number(self.number()?)
    }

    pub fn producer_epoch(&mut self) -> Option<Option<ProducerEpoch>> {
        let Some(epoch) = self.number()?.checked_sub(1) else { return Some(None) };
        Some(Some(ProducerEpoch {
            epoch: i16::try_from(epoch).ok()?.cast_unsigned(),
            id: self.number()?,
        }))
    }

    pub fn outcome(&mut self) -> Option<Option<Outcome>> {
        [None, Some(Outcome::Abort), Some(Outcome::Commit)].get(self.number()? as usize).copied()
    }

    pub fn properties(&mut self) -> Option<Properties> {
        self.list(|input| Some((input.text()?, input.text()?)))
    }

    pub fn settings(&mut self) -> Option<Settings> {
        match self.number()? {
            2 => serde_json::from_str(&self.text()?)
                .ok()
                .filter(|settings: &Settings| settings.policy.check_storable().is_ok()),
            flag => {
                (flag < 2).then(|| Settings { awaits_filter: flag == 1, ..Settings::default() })
            }
        }
    }

    /// Calls `load` with the tag and the contents of each section that is not skippable. `load`
    /// must read all the contents, and return `None` for a tag that it does not know.
    pub fn sections(&mut self, load: impl FnMut(u64, &mut Self) -> Option<()>) -> Option<()> {
        self.some_sections(usize::MAX, load).map(drop)
    }

    /// Like [`Decoder::sections`], but stops after `count` sections. Returns whether it has reached their end.
    pub fn some_sections(
        &mut self,
        count: usize,
        mut load: impl FnMut(u64, &mut Self) -> Option<()>,
    ) -> Option<bool> {
        for _ in 0..count {
            let tag = self.number()?;
            if tag == END {
                return Some(true);
            }
            let size = self.number()? as usize;
            let mut contents = Self(self.0.split_off(..size)?);
            if !is_skippable(tag) {
                load(tag, &mut contents).filter(|()| contents.0.is_empty())?;
            }
        }
        Some(false)
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }

    pub fn ranges(&mut self) -> Option<Vec<Range<Offset>>> {
        let mut previous: Offset = 0;
        self.list(|input| {
            let start = previous.wrapping_add(input.number()?);
            previous = start.checked_add(input.number()?)?;
            Some(start..previous)
        })
    }

    /// Refuses an empty range, and a size that could make a sum overflow.
    pub fn sized_ranges(&mut self) -> Option<Vec<(Range<Offset>, u64)>> {
        const MAX_BYTES: u64 = 1 << 62;
        let mut total_bytes = 0u64;
        let sized = self.ranges()?.into_iter().map(|range| {
            let size_bytes = self.number()?;
            total_bytes = total_bytes.checked_add(size_bytes).filter(|sum| *sum < MAX_BYTES)?;
            (!range.is_empty()).then_some((range, size_bytes))
        });
        sized.collect()
    }
}
