//! The records that a shard keeps for the members of the groups that it coordinates. The engine does not look into them.

use bytes::Bytes;

use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::persistence::journal::Change;
use crate::engine::scope::ShardState;
use crate::engine::{Call, EventKind};

/// A copy is cheap, so a checkpoint can take one.
pub type MemberRecords = rpds::RedBlackTreeMap<String, Bytes>;

/// Puts or deletes records, and answers once that is committed. On a full disk a record is deleted instead of replaced,
/// since consumers must be able to join in order to free space.
pub fn store(state: &mut ShardState, call: Call, records: Vec<(String, Option<Bytes>)>) {
    let ShardState { members, cx, .. } = state;
    for (key, value) in records {
        let value = value.filter(|_| cx.log.check_writable().is_ok());
        let size =
            |value: Option<&Bytes>| value.map_or(0, |value| ITEM_BYTES + key.len() + value.len());
        let (old_bytes, new_bytes) = (size(members.get(&key)), size(value.as_ref()));
        if members.get(&key) != value.as_ref() {
            cx.growth.add(new_bytes.saturating_sub(old_bytes));
            cx.growth.note_shrunk(old_bytes.saturating_sub(new_bytes));
            put(members, key.clone(), value.clone());
            cx.log.append(Change::Member { key, value });
        }
    }
    cx.answer_after_commit(call, EventKind::Done);
}

pub fn put(members: &mut MemberRecords, key: String, value: Option<Bytes>) {
    match value {
        Some(value) => members.insert_mut(key, value),
        None => _ = members.remove_mut(&key),
    }
}
