//! Holds back a group's responses until the records that they depend on are committed. A client that acted on an
//! assignment which a crash then undid could share its partitions with their next owner.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::group::GroupOutputs;
use super::{GroupId, RequestId, Response, stored};

#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    Response(Response),
    /// The tenant is short of memory for members. Call [`super::GroupCoordinator::handle_eviction`] with this session
    /// timeout on every coordinator of the broker, and then pass the request in again.
    Evict(u64),
}

/// Records for the shard to store, in the order of the writes. A record without a value is deleted.
pub struct Write {
    pub ticket: u64,
    pub records: Vec<(String, Option<Bytes>)>,
}

pub struct Outputs {
    pub ready: VecDeque<(RequestId, Output)>,
    /// The records of the next write, whose ticket is `next_ticket`.
    records: Vec<(String, Option<Bytes>)>,
    next_ticket: u64,
    /// The latest write of each group that has an uncommitted one.
    writing: BTreeMap<GroupId, u64>,
    held: BTreeMap<u64, Vec<(RequestId, Output)>>,
}

impl Outputs {
    /// The tickets must differ from those of the shard's earlier coordinators.
    pub fn new(first_ticket: u64, useless_keys: Vec<String>) -> Self {
        let records = useless_keys.into_iter().map(|key| (key, None)).collect();
        Self {
            ready: VecDeque::new(),
            records,
            next_ticket: first_ticket,
            writing: BTreeMap::new(),
            held: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, group: &GroupId, GroupOutputs { records, responses }: GroupOutputs) {
        if !records.is_empty() {
            self.writing.insert(group.clone(), self.next_ticket);
            self.records
                .extend(records.into_iter().map(|(id, member)| stored::encode(group, &id, member)));
        }
        for (request, response) in responses {
            let may_wait = !matches!(response, Response::Accepted | Response::Failed(_));
            let output = (request, Output::Response(response));
            match self.writing.get(group).filter(|_| may_wait) {
                Some(ticket) => self.held.entry(*ticket).or_default().push(output),
                None => self.ready.push_back(output),
            }
        }
    }

    pub fn poll_write(&mut self) -> Option<Write> {
        self.records.first()?;
        let ticket = self.next_ticket;
        self.next_ticket = ticket.wrapping_add(1);
        Some(Write { ticket, records: std::mem::take(&mut self.records) })
    }

    pub fn handle_stored(&mut self, ticket: u64) {
        self.writing.retain(|_, latest| *latest != ticket);
        self.ready.extend(self.held.remove(&ticket).into_iter().flatten());
    }
}
