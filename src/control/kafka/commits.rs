//! Where groups stand. Each commit is kept by its partition's shard, and is durable before it is answered.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};
use serde_json::json;

use super::{Call, answer, each, number};
use crate::broker::{AdminOp, Commit, EventKind};
use crate::catalog::{Placement, Right, Use};
use crate::control::cluster::Question;
use crate::model::{ErrorCode, Offset, Refusal, TopicName};
use crate::protocol::kafka::group::Claim;
use crate::protocol::kafka::{Code, code_of, text};

const MAX_NOTE_BYTES: usize = 4096;

/// A group's partitions, by topic.
pub(super) type Stands = BTreeMap<TopicName, Vec<Placement>>;

fn code_for_group(refusal: Refusal) -> Code {
    match refusal.code {
        ErrorCode::Unavailable | ErrorCode::OutcomeUnknown => Code::CoordinatorLoadInProgress,
        // A subscription has the name.
        ErrorCode::InUse => Code::InvalidGroupId,
        _ => code_of(&refusal),
    }
}

impl Call<'_> {
    /// Where the namespace's groups have commits: all of them, or only one.
    pub(super) async fn find_groups(
        &self,
        only: Option<&str>,
    ) -> Result<BTreeMap<String, Stands>, Code> {
        let prefix = TopicName::bound(&self.namespace, true, "").to_string();
        let (found, catalog) = loop {
            let before = self.admin.catalog.snapshot();
            let asked = before.shards().map(|(_, shard)| {
                let (prefix, only) = (prefix.clone(), only.map(str::to_owned));
                async move {
                    match self.admin.other_owner(shard)? {
                        None => {
                            answer(move |reply| self.admin.cores.groups(shard, prefix, only, reply))
                                .await
                        }
                        Some(owner) => {
                            self.admin.ask(&owner, &Question::Groups(shard, prefix, only)).await
                        }
                    }
                }
            });
            let (found, after) =
                (try_join_all(asked).await.map_err(code_for_group)?, self.admin.catalog.snapshot());
            // A partition that has moved meanwhile may have been on neither shard when it was asked.
            if after.broker.moves == before.broker.moves {
                break (
                    before.shards().map(|(_, shard)| shard).zip(found).collect::<Vec<_>>(),
                    after,
                );
            }
        };
        let mut groups = BTreeMap::<_, Stands>::new();
        for (shard, found) in found {
            for (group, id) in found {
                if let Some(record) = catalog.partition(id).filter(|record| record.shard == shard) {
                    let partitions = groups
                        .entry(group)
                        .or_default()
                        .entry(TopicName::clone(&record.topic))
                        .or_default();
                    partitions.push(Placement { id, shard, index: record.index.unwrap_or(0) });
                }
            }
        }
        Ok(groups)
    }

    pub(super) async fn put_commit(
        &self,
        group: &str,
        partition: Result<Placement, Refusal>,
        place: Option<(Offset, String)>,
    ) -> Result<(), Code> {
        let op = AdminOp::Commit { name: group.into(), place };
        self.admin
            .on(partition.map_err(code_for_group)?, op)
            .await
            .map(drop)
            .map_err(code_for_group)
    }

    pub(super) async fn commit(&self, request: OffsetCommitRequest) -> OffsetCommitResponse {
        let claim = Claim {
            member: &request.member_id,
            instance: request.group_instance_id.as_deref(),
            generation: request.generation_id_or_member_epoch,
        };
        let topics = each(&request.topics, async |asked| {
            let topic = self.topic(&asked.name, Use::Consume);
            let partitions = each(&asked.partitions, async |part| {
                let stored = async {
                    let (partition, note) = (
                        self.partition(&topic, part.partition_index),
                        part.committed_metadata.as_deref().unwrap_or_default(),
                    );
                    partition.clone().map_err(code_for_group)?;
                    // Each is checked as it is sent, so none can overtake that of the partition's next owner.
                    self.as_member(&request.group_id, claim, |group, now_ms| {
                        group.check_commit(claim, now_ms)
                    })?;
                    if note.len() > MAX_NOTE_BYTES {
                        return Err(Code::OffsetMetadataTooLarge);
                    }
                    let place = part
                        .committed_offset
                        .try_into()
                        .ok()
                        .map(|offset| (offset, note.to_owned()));
                    self.put_commit(&request.group_id, partition, place).await
                };
                OffsetCommitResponsePartition::default()
                    .with_partition_index(part.partition_index)
                    .with_error_code(number(&stored.await))
            });
            OffsetCommitResponseTopic::default()
                .with_name(asked.name.clone())
                .with_partitions(partitions.await)
        });
        OffsetCommitResponse::default().with_topics(topics.await)
    }

    async fn commit_of(
        &self,
        group: &str,
        topic: &Result<TopicName, Refusal>,
        index: i32,
    ) -> Result<Option<Commit>, Code> {
        let found = async {
            self.admin
                .on(self.partition(topic, index)?, AdminOp::Committed { name: group.into() })
                .await
        };
        match found.await {
            Ok(EventKind::Committed(commit)) => Ok(commit),
            Ok(other) => unreachable!("a shard answered with {other:?}, and not a commit"),
            Err(refusal)
                if matches!(refusal.code, ErrorCode::NotFound | ErrorCode::InvalidName) =>
            {
                Ok(None)
            }
            Err(refusal) => Err(code_for_group(refusal)),
        }
    }

    /// Each topic that the request names or the group has commits on, with the indexes of its partitions.
    async fn asked_for(
        &self,
        request: &OffsetFetchRequest,
    ) -> Result<BTreeMap<String, Vec<i32>>, Code> {
        let mut asked = BTreeMap::<_, Vec<_>>::new();
        match &request.topics {
            Some(topics) => topics.iter().for_each(|one| {
                asked.entry(one.name.to_string()).or_default().extend(&one.partition_indexes)
            }),
            None => {
                let stands =
                    self.find_groups(Some(&request.group_id)).await?.into_values().flatten();
                for (topic, partitions) in
                    stands.filter(|(topic, _)| self.may(Right::Topic(topic, Use::Consume)))
                {
                    asked.insert(
                        topic.local().into(),
                        partitions.iter().map(|one| one.index as i32).collect(),
                    );
                }
            }
        }
        for indexes in asked.values_mut() {
            indexes.sort_unstable();
            indexes.dedup();
        }
        Ok(asked)
    }

    pub(super) async fn committed(&self, request: OffsetFetchRequest) -> OffsetFetchResponse {
        let asked = self.asked_for(&request).await;
        let topics = each(asked.iter().flatten(), async |(local, indexes)| {
            let topic = self.topic(local, Use::Consume);
            let partitions = each(indexes, async |index| {
                let found = self.commit_of(&request.group_id, &topic, *index).await;
                let answer = OffsetFetchResponsePartition::default()
                    .with_partition_index(*index)
                    .with_error_code(number(&found));
                let (offset, note) = found
                    .ok()
                    .flatten()
                    .map_or((-1, String::new()), |commit| (commit.offset as i64, commit.note));
                answer.with_committed_offset(offset).with_metadata(Some(note.into()))
            });
            OffsetFetchResponseTopic::default()
                .with_name(text(local).into())
                .with_partitions(partitions.await)
        })
        .await;
        // Clients try again after this code only if it is the whole answer's.
        let later = Code::CoordinatorLoadInProgress.code();
        let is_later =
            topics.iter().flat_map(|topic| &topic.partitions).any(|one| one.error_code == later);
        OffsetFetchResponse::default()
            .with_error_code(if is_later { later } else { number(&asked) })
            .with_topics(topics)
    }

    pub(super) async fn delete_commits(
        &self,
        request: OffsetDeleteRequest,
    ) -> OffsetDeleteResponse {
        let name = &**request.group_id;
        if let Err(code) =
            self.seen_group(name).await.and_then(|found| found.ok_or(Code::GroupIdNotFound))
        {
            return OffsetDeleteResponse::default().with_error_code(code.code());
        }
        let topics = each(&request.topics, async |asked| {
            let topic = self.topic(&asked.name, Use::Consume);
            let is_read = self.with_group(name, |group| {
                group
                    .members
                    .values()
                    .any(|one| one.profile.topics().any(|topic| topic == &**asked.name))
            });
            let partitions = each(&asked.partitions, async |part| {
                let deleted = match self.partition(&topic, part.partition_index) {
                    Ok(_) if is_read => Err(Code::GroupSubscribedToTopic),
                    partition => self.put_commit(name, partition, None).await,
                };
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(part.partition_index)
                    .with_error_code(number(&deleted))
            })
            .await;
            if partitions.iter().any(|one| one.error_code == 0) {
                self.record(&asked.name, json!({ "group": name })).await;
            }
            OffsetDeleteResponseTopic::default()
                .with_name(asked.name.clone())
                .with_partitions(partitions)
        });
        OffsetDeleteResponse::default().with_topics(topics.await)
    }
}
