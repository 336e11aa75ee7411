//! The subscriptions and assignments that consumers exchange under the classic protocol. Both start with a version and a
//! list of topics. Bytes that are malformed read as far as they make sense.

use bytes::{Buf, BufMut, Bytes};

/// A topic's name, and the indexes of some of its partitions.
pub type NamedPartitions<'a> = (&'a str, Vec<u32>);

fn take_text<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    let size_bytes = bytes.try_get_u16().ok()?;
    str::from_utf8(bytes.split_off(..size_bytes.into())?).ok()
}

fn take_list<'a, T>(
    bytes: &mut &'a [u8],
    item: fn(&mut &'a [u8]) -> Option<T>,
) -> impl Iterator<Item = T> {
    (0..bytes.try_get_u32().unwrap_or(0)).map_while(move |_| item(bytes))
}

fn take_partitions<'a>(bytes: &mut &'a [u8]) -> Option<NamedPartitions<'a>> {
    Some((take_text(bytes)?, take_list(bytes, |bytes| bytes.try_get_u32().ok()).collect()))
}

fn after_version(bytes: &[u8]) -> &[u8] {
    bytes.get(2..).unwrap_or_default()
}

pub fn subscribed_topics(subscription: &[u8]) -> impl Iterator<Item = &str> {
    let mut rest = after_version(subscription);
    (0..rest.try_get_u32().unwrap_or(0)).map_while(move |_| take_text(&mut rest))
}

/// The partitions that a cooperative consumer has kept while it joins. Version 0 has no such list.
pub fn owned_partitions(subscription: &[u8]) -> Vec<NamedPartitions<'_>> {
    let mut rest = after_version(subscription);
    take_list(&mut rest, take_text).for_each(drop);
    let user_data_bytes = rest.try_get_i32().unwrap_or(0).max(0);
    let mut rest = rest.get(user_data_bytes as usize..).unwrap_or_default();
    take_list(&mut rest, take_partitions).collect()
}

/// The assigned partitions, and whether the assignor has added data of its own.
pub fn assigned_partitions(assignment: &[u8]) -> (Vec<NamedPartitions<'_>>, bool) {
    let mut rest = after_version(assignment);
    let partitions = take_list(&mut rest, take_partitions).collect();
    (partitions, rest.try_get_i32().is_ok_and(|size_bytes| size_bytes > 0))
}

/// Encodes version 0 of either message. A subscription has `None` for each topic's partitions.
pub fn encode<'a>(topics: impl ExactSizeIterator<Item = (&'a str, Option<Vec<u32>>)>) -> Bytes {
    let mut out = vec![0, 0];
    out.put_u32(topics.len() as u32);
    for (name, partitions) in topics {
        out.put_u16(name.len() as u16);
        out.put_slice(name.as_bytes());
        if let Some(partitions) = partitions {
            out.put_u32(partitions.len() as u32);
            partitions.into_iter().for_each(|index| out.put_u32(index));
        }
    }
    out.put_i32(-1);
    out.into()
}
