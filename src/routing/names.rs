//! The topics that hold AMQP's queues and exchanges. Those may have any name, and a queue and an exchange may have
//! the same one.

use std::fmt::Write;

use crate::types::name::MAX_NAME_BYTES;
use crate::types::{NamespaceName, ProducerId, TopicName};

const EXCHANGE_PREFIX: &str = "exchange:";

/// A plain name stays as it is. Whatever a topic's name may not hold is percent-encoded, and so is the start of a
/// name that would be taken for an exchange or a partition.
pub fn queue_topic(namespace: &NamespaceName, name: &str) -> TopicName {
    topic(namespace, "", name)
}

pub fn exchange_router(namespace: &NamespaceName, name: &str) -> TopicName {
    topic(namespace, EXCHANGE_PREFIX, name)
}

pub fn is_exchange(router: &TopicName) -> bool {
    router.local().starts_with(EXCHANGE_PREFIX)
}

fn topic(namespace: &NamespaceName, prefix: &str, name: &str) -> TopicName {
    let is_reserved =
        prefix.is_empty() && (name.starts_with(EXCHANGE_PREFIX) || name == "." || name == "..");
    let is_partition = TopicName::bound(namespace, true, name).as_partition().is_some();
    let (mut local, last_dash) = (prefix.to_owned(), name.rfind('-').filter(|_| is_partition));
    for (at, letter) in name.char_indices() {
        if matches!(letter, '%' | '/')
            || letter.is_control()
            || (at == 0 && is_reserved)
            || Some(at) == last_dash
        {
            letter
                .encode_utf8(&mut [0; 4])
                .bytes()
                .for_each(|byte| _ = write!(local, "%{byte:02X}"));
        } else {
            local.push(letter);
        }
    }
    if local.len() > MAX_NAME_BYTES {
        let hash = format!("%%{:032x}", ProducerId::of_name(name).0);
        local.truncate(local.floor_char_boundary(MAX_NAME_BYTES - hash.len()));
        local += &hash;
    }
    TopicName::bound(namespace, true, &local)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_name_has_a_valid_topic_of_its_own() {
        let (namespace, long) = (NamespaceName::public_default(), "/".repeat(254));
        let names = [
            "jobs",
            "a/b",
            "a%2Fb",
            ".",
            "..",
            "a\n",
            "t-partition-1",
            "exchange:jobs",
            "w@host.pidbox",
        ];
        let names = Vec::from_iter(
            names.map(String::from).into_iter().chain([long.clone() + "a", long + "b"]),
        );
        let both =
            |name: &String| [queue_topic(&namespace, name), exchange_router(&namespace, name)];
        for [queue, exchange] in names.iter().map(both) {
            assert_eq!([&queue, &exchange].map(is_exchange), [false, true]);
            for topic in [queue, exchange] {
                assert_eq!((topic.to_string().parse(), topic.as_partition()), (Ok(topic), None));
            }
        }
        assert_eq!(BTreeSet::from_iter(names.iter().flat_map(both)).len(), 2 * names.len());
        assert_eq!(queue_topic(&namespace, "w@host.pidbox").local(), "w@host.pidbox");
    }
}
