//! What Kafka's admin calls have set for one role in one namespace, beyond its grants.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::acls::{Resource, Rule};
use crate::quota::{Bound, Limit, RateLimiter};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Quota {
    #[serde(rename = "producer_byte_rate")]
    Produce,
    #[serde(rename = "consumer_byte_rate")]
    Fetch,
}

impl Quota {
    pub const ALL: [Self; 2] = [Self::Produce, Self::Fetch];

    pub fn name(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
        }
    }

    /// The limit that does the same for a whole namespace.
    pub fn limit(self) -> Limit {
        match self {
            Self::Produce => Limit::PublishByteRate,
            Self::Fetch => Limit::DispatchByteRate,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RoleRecord {
    /// In bytes a second, for each broker.
    pub quotas: BTreeMap<Quota, u64>,
    /// The ACLs that are not grants.
    pub(super) acls: BTreeSet<Rule>,
    /// The kinds of resource of which the role may use only those that its ACLs name. A kind stays when the last such
    /// ACL is deleted.
    pub(super) confined: BTreeSet<Resource>,
    #[serde(skip)]
    limiters: [Option<RateLimiter>; 2],
}

impl RoleRecord {
    /// A quota that has not changed keeps what has been spent of it.
    pub(super) fn with_limiters(self, old: Option<&Self>) -> Self {
        let limiter = |quota: Quota| {
            let bound = Bound::of(*self.quotas.get(&quota)?);
            let kept = old.and_then(|old| old.limiter(quota)).filter(|old| old.bound == bound);
            kept.cloned().or_else(|| RateLimiter::new(quota.limit(), bound))
        };
        Self { limiters: Quota::ALL.map(limiter), ..self }
    }

    pub fn limiter(&self, quota: Quota) -> Option<&RateLimiter> {
        self.limiters[quota as usize].as_ref()
    }

    pub(super) fn set_quota(&mut self, quota: Quota, rate: Option<u64>) {
        self.limiters[quota as usize] = None;
        self.quotas.remove(&quota);
        self.quotas.extend(rate.map(|rate| (quota, rate)));
    }
}
