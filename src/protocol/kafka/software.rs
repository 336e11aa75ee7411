//! Identifies the client library, as far as its ApiVersions request shows.
//!
//! Applications can set the software name of most libraries, so correctness must never depend on
//! the result.

/// The name that Java's client gives. It has no setting for another.
const JAVA: &str = "apache-kafka-java";
/// The ApiVersions version that Java's client has sent first since 3.9. Libraries that merge nodes
/// send older versions, so they are not mistaken for Java even if they use its name.
const JAVA_GREETING_VERSION: i16 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Software {
    #[default]
    Unknown,
    /// A producer or a consumer of Java's library, and not its admin client.
    JavaProducerOrConsumer,
}

impl Software {
    pub fn identify(greeting_version: i16, client_id: &str, name: &str) -> Self {
        // Unless the application sets it, the id is `producer-1`, `consumer-GROUP-1` or
        // `adminclient-1`.
        let has_role = client_id.split('-').any(|word| matches!(word, "producer" | "consumer"))
            && !client_id.contains("admin");
        if name == JAVA && greeting_version >= JAVA_GREETING_VERSION && has_role {
            Self::JavaProducerOrConsumer
        } else {
            Self::Unknown
        }
    }

    /// Whether the client may be shown a node for each core, all at one address. Many libraries
    /// merge such nodes and lose messages, and an admin client would list each of them.
    pub fn sees_cores(self) -> bool {
        self == Self::JavaProducerOrConsumer
    }
}
