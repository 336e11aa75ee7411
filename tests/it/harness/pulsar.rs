//! A Pulsar connection that sends exactly what a test says. The stock clients are in `tests/pulsar`.

use std::io::{Read, Write};
use std::net::TcpStream;

use prost::Message;

use super::{Broker, DEADLINE};

#[allow(dead_code, clippy::all)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/pulsar.rs"));
}
pub use wire::command::Body;
pub use wire::{Code, EntryMetadata};

/// Producers and consumers all have this id, so a connection has one of each.
const ID: Option<u64> = Some(1);

pub struct Pulsar {
    pub socket: TcpStream,
}

pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn metadata(sequence: u64) -> EntryMetadata {
    EntryMetadata {
        producer: Some("raw".into()),
        sequence: Some(sequence),
        publish_time: Some(1000 + sequence),
        ..Default::default()
    }
}

pub fn entry(metadata: &impl Message, payload: &[u8]) -> Vec<u8> {
    [&sized(&metadata.encode_to_vec()), payload].concat()
}

pub fn checksummed(entry: &[u8]) -> Vec<u8> {
    [&[0x0e, 0x01], &crc32c::crc32c(entry).to_be_bytes()[..], entry].concat()
}

pub fn frame(body: Body, rest: &[u8]) -> Vec<u8> {
    let mut command = wire::Command { kind: None, body: Some(body) };
    let tag = prost::encoding::decode_varint(&mut &command.encode_to_vec()[..]).unwrap();
    command.kind = Some((tag >> 3) as i32);
    sized(&[&sized(&command.encode_to_vec()), rest].concat())
}

pub fn send_frame(sequence: u64, rest: &[u8]) -> Vec<u8> {
    frame(
        Body::Send(wire::Send { producer: ID, sequence: Some(sequence), ..Default::default() }),
        rest,
    )
}

pub fn subscription(topic: &str, kind: i32) -> wire::Subscribe {
    let (topic, subscription) = (Some(topic.into()), Some("s".into()));
    wire::Subscribe {
        topic,
        subscription,
        kind: Some(kind),
        consumer: ID,
        request: ID,
        from_earliest: Some(true),
        ..Default::default()
    }
}

impl Pulsar {
    pub fn open(broker: &Broker) -> Self {
        let socket = TcpStream::connect((broker.host.as_str(), broker.pulsar_port)).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).and_then(|()| socket.set_nodelay(true)).unwrap();
        Self { socket }
    }

    pub fn connect_to(broker: &Broker, target: Option<String>) -> Self {
        let mut this = Self::open(broker);
        let connect = wire::Connect {
            client_version: Some("raw".into()),
            protocol_version: Some(21),
            target,
            ..Default::default()
        };
        assert!(matches!(this.call(Body::Connect(connect)), Body::Connected(_)));
        this
    }

    /// Returns the answer to its CONNECT.
    pub fn log_in(&mut self, method: &str, data: &str) -> Body {
        self.call(Body::Connect(wire::Connect {
            client_version: Some("raw".into()),
            auth_method: Some(method.into()),
            auth_data: Some(data.into()),
            features: Some(wire::ClientFeatures { refreshes_credentials: Some(true) }),
            ..Default::default()
        }))
    }

    pub fn logged_in(broker: &Broker, token: &str) -> Self {
        let mut this = Self::open(broker);
        assert!(matches!(this.log_in("token", token), Body::Connected(_)));
        this
    }

    pub fn connect(broker: &Broker) -> Self {
        Self::connect_to(broker, None)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    /// The next command and what follows it, or `None` once the connection has ended.
    pub fn read(&mut self) -> Option<(Body, Vec<u8>)> {
        let mut sizes = [0; 8];
        let is_timeout = |error: &std::io::Error| {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "nothing came")
        };
        self.socket.read_exact(&mut sizes).inspect_err(is_timeout).ok()?;
        let sizes = u64::from_be_bytes(sizes);
        let mut bytes = vec![0; (sizes >> 32) as usize - 4];
        self.socket.read_exact(&mut bytes).inspect_err(is_timeout).ok()?;
        let rest = bytes.split_off(sizes as u32 as usize);
        Some((wire::Command::decode(&bytes[..]).unwrap().body.unwrap(), rest))
    }

    pub fn next(&mut self) -> Body {
        self.read().expect("the connection ended").0
    }

    pub fn call(&mut self, body: Body) -> Body {
        self.write(&frame(body, &[]));
        self.next()
    }

    /// Returns the last sequence number that the broker has for the name.
    pub fn open_producer(&mut self, topic: &str) -> i64 {
        let open = wire::OpenProducer {
            topic: Some(topic.into()),
            producer: ID,
            request: ID,
            name: Some("raw".into()),
            ..Default::default()
        };
        match self.call(Body::OpenProducer(open)) {
            Body::ProducerOpened(opened) => opened.last_sequence,
            other => panic!("{other:?}"),
        }
    }

    /// Returns its entry id, or why it was refused.
    pub fn receipt(&mut self) -> Result<i64, Code> {
        match self.next() {
            Body::Receipt(receipt) => Ok(receipt.id.entry()),
            Body::SendError(error) => Err(error.code()),
            other => panic!("{other:?}"),
        }
    }

    pub fn send(&mut self, metadata: &EntryMetadata, payload: &[u8]) -> Result<i64, Code> {
        self.write(&send_frame(metadata.sequence(), &checksummed(&entry(metadata, payload))));
        self.receipt()
    }

    pub fn subscribe(&mut self, subscribe: wire::Subscribe, permits: u32) {
        let answer = self.call(Body::Subscribe(subscribe));
        assert!(matches!(answer, Body::Success(_)), "{answer:?}");
        self.write(&frame(Body::Flow(wire::Flow { consumer: ID, permits: Some(permits) }), &[]));
    }

    /// The next MESSAGE, with its metadata and its payload.
    pub fn receive(&mut self) -> (wire::Deliver, EntryMetadata, Vec<u8>) {
        let Some((Body::Deliver(deliver), rest)) = self.read() else { panic!("no message came") };
        assert_eq!(rest, checksummed(&rest[6..]));
        let (metadata, payload) =
            rest[10..].split_at(u32::from_be_bytes(*rest[6..].first_chunk().unwrap()) as usize);
        (deliver, EntryMetadata::decode(metadata).unwrap(), payload.into())
    }

    /// Returns once it is durable.
    pub fn ack(&mut self, id: wire::MessageId) {
        let answer = self.call(Body::Ack(wire::Ack {
            consumer: ID,
            kind: Some(0),
            ids: vec![id],
            request: ID,
            ..Default::default()
        }));
        assert!(
            matches!(answer, Body::AckResult(wire::AckResult { code: None, .. })),
            "{answer:?}"
        );
    }
}
