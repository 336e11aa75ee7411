//! The encoding of messages between brokers. Their fields are listed in `schema/peer.schema` and
//! `schema/raft.schema`.
//!
//! - A number is little-endian, without its high zero bytes.
//! - A list, a tuple or a range is its items, each after a 4-byte length.
//! - An optional value is empty, or the byte 1 and the value.
//! - A message is its non-empty fields, each after a 1-byte tag and a 4-byte length.
//! - A choice is its variant's tag, followed by that variant's fields as a message.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};

use crate::types::{ReplicaId, ShardId, is_skippable};

/// A value that can be sent to another broker.
pub trait Wire: Sized {
    /// Appends the value. Returns `None` for a variant that the schema does not list.
    fn put(&self, out: &mut Vec<u8>) -> Option<()>;
    /// Decodes a value from the whole of `bytes`.
    fn take(bytes: &[u8]) -> Option<Self>;
}

/// Encodes a value whose every variant the schema lists.
pub fn to_bytes(value: &impl Wire) -> Vec<u8> {
    let mut out = Vec::new();
    value.put(&mut out).expect("the schema lists every variant");
    out
}

fn put_item(out: &mut Vec<u8>, item: &impl Wire) -> Option<()> {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    item.put(out)?;
    let size_bytes = u32::try_from(out.len() - start).ok()?;
    out[start - 4..start].copy_from_slice(&size_bytes.to_le_bytes());
    Some(())
}

fn take_item<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size_bytes = bytes.try_get_u32_le().ok()?;
    bytes.split_off(..size_bytes as usize)
}

fn take_list<T: Wire, List: FromIterator<T>>(mut bytes: &[u8]) -> Option<List> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| T::take(take_item(&mut bytes)?))).collect()
}

pub fn put_field(out: &mut Vec<u8>, tag: u8, value: &impl Wire) -> Option<()> {
    let start = out.len();
    out.push(tag);
    put_item(out, value)?;
    if out.len() == start + 5 {
        out.truncate(start);
    }
    Some(())
}

/// The contents of a message's fields, in the order of `tags`. An absent field is empty.
pub fn take_fields<const N: usize>(mut bytes: &[u8], tags: [u8; N]) -> Option<[&[u8]; N]> {
    let mut fields = [&[][..]; N];
    while let Some(tag) = bytes.split_off_first() {
        let contents = take_item(&mut bytes)?;
        match tags.iter().position(|known| known == tag) {
            Some(index) => fields[index] = contents,
            None if is_skippable(*tag) => {}
            None => return None,
        }
    }
    Some(fields)
}

/// Implements [`Wire`] for structs with numbered fields.
macro_rules! messages {
    ($($name:ident { $($field:tt: $type:ty = $tag:literal,)* } $((without $local:ident))?)*) => {$(
        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) -> Option<()> {
                $(put_field(out, $tag, &self.$field)?;)*
                Some(())
            }

            fn take(bytes: &[u8]) -> Option<Self> {
                let mut fields = take_fields(bytes, [$($tag),*])?.into_iter();
                Some(Self { $($field: <$type as Wire>::take(fields.next()?)?,)* $($local: Default::default())? })
            }
        }
    )*};
}

/// Implements [`Wire`] for enums with numbered variants.
macro_rules! choices {
    ($($name:ident {
        $($variant:ident = $number:literal $({ $($field:tt: $type:ty = $tag:literal),* $(,)? })?,)*
    })*) => {$(
        #[allow(unreachable_patterns, unused_mut, unused_variables, reason = "variants differ")]
        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) -> Option<()> {
                out.push(match self { $(Self::$variant { .. } => $number,)* _ => return None });
                $($($(if let Self::$variant { $field: value, .. } = self {
                    put_field(out, $tag, value)?;
                })*)?)*
                Some(())
            }

            fn take(bytes: &[u8]) -> Option<Self> {
                match bytes.split_first()? {
                    $(($number, rest) => {
                        let mut fields = take_fields(rest, [$($($tag),*)?])?.into_iter();
                        Some(Self::$variant { $($($field: <$type as Wire>::take(fields.next()?)?),*)? })
                    })*
                    _ => None,
                }
            }
        }
    )*};
}

/// Implements [`Wire`] for types that are sent as another type.
macro_rules! sent_as {
    ($($name:ty as $other:ty: $to:expr, $from:expr;)*) => {$(
        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) -> Option<()> {
                let to: fn(&Self) -> $other = $to;
                to(self).put(out)
            }

            fn take(bytes: &[u8]) -> Option<Self> {
                <$other as Wire>::take(bytes).and_then($from)
            }
        }
    )*};
}

pub(crate) use {choices, messages, sent_as};

impl Wire for u128 {
    fn put(&self, out: &mut Vec<u8>) -> Option<()> {
        out.extend_from_slice(&self.to_le_bytes()[..16 - self.leading_zeros() as usize / 8]);
        Some(())
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        let mut all = [0; 16];
        all.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(Self::from_le_bytes(all))
    }
}

impl Wire for Bytes {
    fn put(&self, out: &mut Vec<u8>) -> Option<()> {
        out.extend_from_slice(self);
        Some(())
    }

    /// The bytes are copied, so that a cached entry does not keep its whole frame in memory.
    fn take(bytes: &[u8]) -> Option<Self> {
        Some(Self::copy_from_slice(bytes))
    }
}

sent_as! {
    () as u128: |()| 0, |_| Some(());
    bool as u128: |flag| (*flag).into(), |number| Some(number != 0);
    u8 as u128: |number| (*number).into(), |number| number.try_into().ok();
    u16 as u128: |number| (*number).into(), |number| number.try_into().ok();
    u32 as u128: |number| (*number).into(), |number| number.try_into().ok();
    u64 as u128: |number| (*number).into(), |number| number.try_into().ok();
    usize as u128: |number| *number as u128, |number| number.try_into().ok();
    ShardId as u32: |id| id.0, |id| Some(Self(id));
    ReplicaId as u64: |id| id.0, |id| Some(Self(id));
    i64 as u64: |number| number.cast_unsigned(), |number| Some(number.cast_signed());
    i32 as u32: |number| number.cast_unsigned(), |number| Some(number.cast_signed());
    String as Bytes: |text| text.clone().into(), |bytes| String::from_utf8(bytes.into()).ok();
    Duration as u64: |span| span.as_micros() as u64, |micros| Some(Self::from_micros(micros));
    Arc<str> as String: |text| text.to_string(), |text| Some(text.into());
    Range<u64> as (u64, u64): |range| (range.start, range.end), |(start, end)| Some(start..end);
    RangeInclusive<u16> as (u16, u16): |range| range.clone().into_inner(), |(low, high)| Some(low..=high);
    BTreeSet<String> as Vec<String>: |set| set.iter().cloned().collect(), |all| Some(all.into_iter().collect());
    BTreeSet<u32> as Vec<u32>: |set| set.iter().copied().collect(), |all| Some(all.into_iter().collect());
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) -> Option<()> {
        out.extend(self.is_some().then_some(1));
        self.iter().try_for_each(|value| value.put(out))
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        bytes.split_first().map_or(Some(None), |(_, value)| T::take(value).map(Some))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) -> Option<()> {
        self.iter().try_for_each(|item| put_item(out, item))
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        take_list(bytes)
    }
}

/// A map is a list in which keys and values alternate.
impl<K: Wire + Ord, T: Wire> Wire for BTreeMap<K, T> {
    fn put(&self, out: &mut Vec<u8>) -> Option<()> {
        self.iter().try_for_each(|(key, value)| put_item(out, key).and(put_item(out, value)))
    }

    fn take(mut bytes: &[u8]) -> Option<Self> {
        let mut map = Self::new();
        while !bytes.is_empty() {
            map.insert(K::take(take_item(&mut bytes)?)?, T::take(take_item(&mut bytes)?)?);
        }
        Some(map)
    }
}

impl<T: Wire, const N: usize> Wire for [T; N] {
    fn put(&self, out: &mut Vec<u8>) -> Option<()> {
        self.iter().try_for_each(|item| put_item(out, item))
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        Vec::take(bytes)?.try_into().ok()
    }
}

/// Implements [`Wire`] for smart pointers, which are sent as their contents.
macro_rules! pointers {
    ($($pointer:ident)*) => {$(
        impl<T: Wire> Wire for $pointer<T> {
            fn put(&self, out: &mut Vec<u8>) -> Option<()> {
                T::put(self, out)
            }

            fn take(bytes: &[u8]) -> Option<Self> {
                T::take(bytes).map(Self::new)
            }
        }
    )*};
}

macro_rules! tuples {
    ($(($($index:tt $type:ident),*))*) => {$(
        impl<$($type: Wire),*> Wire for ($($type),*) {
            fn put(&self, out: &mut Vec<u8>) -> Option<()> {
                $(put_item(out, &self.$index)?;)*
                Some(())
            }

            fn take(mut bytes: &[u8]) -> Option<Self> {
                Some(($($type::take(take_item(&mut bytes)?)?),*))
            }
        }
    )*};
}

pointers!(Box Arc);
tuples!((0 A, 1 B) (0 A, 1 B, 2 C));
