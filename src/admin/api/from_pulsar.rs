//! Reads a Pulsar cluster's policies by the same rules as the admin API's calls, one policy at a time, so that a policy which
//! would be refused is left out and reported.

use serde_json::{Map, Value};

use super::{hints, policies, pulsar_limits};
use crate::catalog::LimitChanges;
use crate::types::policy::Policies;

/// The policies and limits of a namespace or a topic.
#[derive(Default)]
pub struct PulsarSettings {
    pub policies: Policies,
    pub limits: LimitChanges,
    /// Why each of the other policies cannot be carried over.
    pub left_out: Vec<String>,
}

impl PulsarSettings {
    /// Takes the fields of a namespace's JSON. `cluster` is the Pulsar cluster, under whose name rates are listed.
    pub fn of_namespace(fields: Map<String, Value>, cluster: &str) -> Self {
        let mut all = Self::default();
        for (name, mut value) in fields {
            if pulsar_limits::is_by_cluster(&name) {
                value
                    .as_object_mut()
                    .into_iter()
                    .for_each(|rates| rates.retain(|key, _| key == cluster));
            }
            let mut field = Map::from_iter([(name.clone(), value)]);
            let read = pulsar_limits::take_from(&mut field, cluster)
                .and_then(|limits| Ok((limits, policies::from_json(&field)?)));
            match read {
                Ok((limits, policies)) => {
                    all.limits.extend(limits);
                    all.policies = all.policies.over(policies);
                }
                Err(error) => all.left_out.push(format!("{name}: {}", error.reason)),
            }
        }
        all
    }

    /// The path suffix of each policy that a topic can have.
    pub fn topic_paths() -> impl Iterator<Item = String> {
        policies::pulsar_topic_paths()
            .chain(hints::TOPIC_PATHS)
            .map(String::from)
            .chain(pulsar_limits::topic_paths())
    }

    /// Takes what a GET of one of those paths has returned.
    pub fn add_of_topic(&mut self, path: &str, value: &Value) {
        let read = match pulsar_limits::changes_at(path, value) {
            Some(changes) => changes.map(|changes| self.limits.extend(changes)),
            None if hints::accepts_path(path, value) => Ok(()),
            None => policies::set_named_on_topic(&mut self.policies, path, value),
        };
        self.left_out.extend(read.err().map(|error| format!("{path}: {}", error.reason)));
    }
}
