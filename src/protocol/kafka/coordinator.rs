//! The FindCoordinator response, whose layout changes in version 4.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Code, Head};

/// The kinds of key that have a coordinator here.
pub const GROUP: i8 = 0;
pub const TRANSACTION: i8 = 1;

/// The first version that asks about a list of keys.
const FIRST_WITH_LISTS: i16 = 4;

/// A node's id, host and port.
pub type Node = (BrokerId, (StrBytes, i32));

/// `find` gives the coordinator of one key, or an error and its message.
pub fn answer(
    head: Head,
    request: FindCoordinatorRequest,
    find: impl Fn(&str) -> Result<Node, (Code, &'static str)>,
) -> FindCoordinatorResponse {
    let coordinator = |key: StrBytes| {
        let found = match find(&key) {
            Ok((node, (host, port))) => Coordinator::default()
                .with_error_message(None)
                .with_node_id(node)
                .with_host(host)
                .with_port(port),
            Err((code, why)) => Coordinator::default()
                .with_error_code(code.code())
                .with_error_message(Some(why.into()))
                .with_node_id(BrokerId(-1))
                .with_port(-1),
        };
        found.with_key(key)
    };
    if head.version >= FIRST_WITH_LISTS {
        let all = request.coordinator_keys.into_iter().map(coordinator);
        return FindCoordinatorResponse::default().with_coordinators(all.collect());
    }
    let only = coordinator(request.key);
    FindCoordinatorResponse::default()
        .with_error_code(only.error_code)
        .with_error_message(only.error_message)
        .with_node_id(only.node_id)
        .with_host(only.host)
        .with_port(only.port)
}
