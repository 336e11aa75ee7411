//! Finds a shard's head from its objects alone, after the committed head is lost. It only reads.
//!
//! Each object records the head that would commit it. A head is complete if all its objects exist.
//! The complete head with the highest epoch and number includes every committed edit:
//!
//! - The committed head is complete, because an owner deletes only what a committed head no longer
//!   needs.
//! - A later complete head of the same epoch continues the committed head with edits that were in
//!   flight.
//! - An owner with a higher epoch started from the committed head, which it read after fencing every
//!   earlier owner. So whatever a deposed owner uploads late has a lower epoch, and is ignored.
//!
//! | Found, from the newest object down | Done |
//! |---|---|
//! | An object whose head is complete | That is the head |
//! | An object above a gap, which nothing calls committed | An upload overtook another: skip it |
//! | A gap that a later object calls committed, or a damaged trailer | Refuse |
//! | An object of format 1, which records no head | Skip it, and refuse if no head is found |

use std::collections::BTreeSet;
use std::io;

use super::journal::MAX_UPLOADS;
use super::trailer::{self, CommitInfo, GetTail};
use super::{Head, ObjectId};

#[derive(Debug, Default)]
pub struct Discovery {
    /// `None` if nothing was ever committed.
    pub head: Option<Head>,
    /// How many objects after the head were never committed.
    pub skipped_objects: u64,
    /// Objects that hold data of the shard's files, and that the store no longer has.
    pub missing_objects: Vec<ObjectId>,
}

/// `objects` must have been listed after the last upload that could be committed.
pub async fn discover(
    get_tail: GetTail<'_>,
    objects: &BTreeSet<ObjectId>,
) -> io::Result<Discovery> {
    let Some(head) = find_head(get_tail, objects).await? else {
        return Ok(Discovery { skipped_objects: objects.len() as u64, ..Discovery::default() });
    };
    let used = trailer::read_tree(get_tail, head).await?.objects();
    let mut missing_objects = Vec::from_iter(used.into_iter().filter(|id| !objects.contains(id)));
    missing_objects.sort_unstable();
    let later = objects.range(ObjectId { epoch: head.epoch, number: head.last + 1 }..);
    Ok(Discovery { head: Some(head), skipped_objects: later.count() as u64, missing_objects })
}

async fn find_head(
    get_tail: GetTail<'_>,
    objects: &BTreeSet<ObjectId>,
) -> io::Result<Option<Head>> {
    let (mut next, mut has_format_1) = (objects.last().copied(), false);
    // The newest object that a skipped object calls committed, and a gap in that object's head.
    let mut committed_and_gap: Option<(ObjectId, ObjectId)> = None;
    while let Some(id @ ObjectId { epoch, .. }) = next
        && committed_and_gap.is_none_or(|(committed, _)| id >= committed)
    {
        let mut end = id;
        if let Some(CommitInfo { head, committed }) = trailer::read(get_tail, id).await?.commit {
            let mut needed = (head.from..=head.last).map(|number| ObjectId { epoch, number });
            let Some(gap) = needed.find(|id| !objects.contains(id)) else { return Ok(Some(head)) };
            let newest = committed.checked_sub(1).map(|number| ObjectId { epoch, number });
            committed_and_gap = committed_and_gap.max(newest.map(|newest| (newest, gap)));
        } else {
            has_format_1 = true;
            // If etcd's revisions restarted under format 1, a later owner can have reused the epoch
            // of an owner that committed nothing. Only such an epoch has objects of both formats.
            if id.number >= MAX_UPLOADS as u64 {
                end.number = 0;
            }
        }
        next = objects.range(..end).next_back().copied();
    }
    let problem = match committed_and_gap {
        Some((_, gap)) => format!("object {gap} is missing, and it was committed"),
        None if has_format_1 => {
            "its objects have format 1, which keeps the head only in etcd".into()
        }
        None => return Ok(None),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
}
