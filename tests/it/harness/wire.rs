//! A raw connection, for doing what the client library would not.

#[rustfmt::skip]
#[allow(unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../../../src/protocol/native/generated.rs"]
mod generated;

use std::io::{Read, Write};
use std::net::TcpStream;

use flatbuffers::{FlatBufferBuilder, WIPOffset};
pub use generated::geminga::wire as schema;
use schema::{Code, Command};

use super::{Broker, DEADLINE};

pub fn frame<T>(
    request: u64,
    handle: u32,
    command_type: Command,
    body: &[u8],
    build: impl FnOnce(&mut FlatBufferBuilder<'static>) -> WIPOffset<T>,
) -> Vec<u8> {
    let mut builder = FlatBufferBuilder::new();
    let command = Some(build(&mut builder).as_union_value());
    let frame = schema::Frame::create(
        &mut builder,
        &schema::FrameArgs { request, handle, command_type, command },
    );
    schema::finish_frame_buffer(&mut builder, frame);
    let header = builder.finished_data();
    [&prefix(header.len() as u32, body.len() as u32)[..], header, body].concat()
}

pub fn prefix(header_bytes: u32, body_bytes: u32) -> Vec<u8> {
    [header_bytes.to_le_bytes(), body_bytes.to_le_bytes()].concat()
}

pub fn hello(version: u16, shard: Option<u32>) -> Vec<u8> {
    let arguments = schema::HelloArgs {
        min_version: version,
        max_version: version,
        shard,
        ..Default::default()
    };
    frame(0, 0, Command::Hello, &[], |builder| schema::Hello::create(builder, &arguments))
}

pub fn hello_with(token: Option<&str>) -> Vec<u8> {
    frame(0, 0, Command::Hello, &[], |builder| {
        let token = token.map(|token| builder.create_string(token));
        schema::Hello::create(
            builder,
            &schema::HelloArgs { min_version: 1, max_version: 1, token, ..Default::default() },
        )
    })
}

pub fn ping() -> Vec<u8> {
    frame(1, 0, Command::Ping, &[], |builder| schema::Ping::create(builder, &schema::PingArgs {}))
}

/// A batch of one message.
pub fn batch(payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32 + 1).to_le_bytes()[..], &[0], payload].concat()
}

pub fn send(handle: u32, sequence: u64, count: u32, body: &[u8]) -> Vec<u8> {
    let arguments = schema::SendArgs {
        transaction: 0,
        sequence,
        count,
        checksum: crc32c::crc32c(body),
        deliver_at_ms: 0,
    };
    frame(0, handle, Command::Send, body, |builder| schema::Send::create(builder, &arguments))
}

pub struct Reply {
    header: Vec<u8>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn frame(&self) -> schema::Frame<'_> {
        schema::root_as_frame(&self.header).unwrap()
    }
}

pub struct Wire(pub TcpStream);

impl Wire {
    pub fn connect(broker: &Broker) -> Self {
        let socket = TcpStream::connect((broker.host.as_str(), broker.port)).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    pub fn greeted(broker: &Broker) -> Self {
        Self::logged_in(broker, broker.token.as_deref())
    }

    pub fn logged_in(broker: &Broker, token: Option<&str>) -> Self {
        let mut wire = Self::connect(broker);
        wire.call(&hello_with(token), Command::Welcome);
        wire
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    /// `None` when the other end has closed.
    pub fn read(&mut self) -> Option<Reply> {
        let mut prefix = [0; 8];
        if self.0.read(&mut prefix[..1]).unwrap() == 0 {
            return None;
        }
        self.0.read_exact(&mut prefix[1..]).unwrap();
        let [header, body] = [0, 4].map(|at| {
            let mut bytes =
                vec![0; u32::from_le_bytes(prefix[at..at + 4].try_into().unwrap()) as usize];
            self.0.read_exact(&mut bytes).unwrap();
            bytes
        });
        Some(Reply { header, body })
    }

    pub fn expect(&mut self, command: Command) -> Reply {
        let reply = self.read().expect("the connection ended");
        assert_eq!(reply.frame().command_type(), command, "{:?}", reply.frame());
        reply
    }

    pub fn call(&mut self, request: &[u8], answer: Command) -> Reply {
        self.write(request);
        self.expect(answer)
    }

    /// Reads the error that ends the connection, and the end.
    pub fn last_words(&mut self) -> (Code, String) {
        let reply = self.expect(Command::Error);
        assert!(self.read().is_none(), "the connection stayed open");
        let error = reply.frame().command_as_error().unwrap();
        (error.code(), error.message().into())
    }

    /// The ids of a topic's partitions.
    pub fn lookup(&mut self, topic: &str) -> Vec<u64> {
        let lookup = frame(1, 0, Command::Lookup, &[], |builder| {
            let topic = Some(builder.create_string(topic));
            schema::Lookup::create(builder, &schema::LookupArgs { topic, auto_create: true })
        });
        let reply = self.call(&lookup, Command::Topic);
        reply
            .frame()
            .command_as_topic()
            .unwrap()
            .partitions()
            .iter()
            .map(|partition| partition.id())
            .collect()
    }

    pub fn open_producer(&mut self, handle: u32, partition: u64, id: u64) {
        let arguments = schema::OpenProducerArgs { partition, id_high: 1, id_low: id };
        let open = frame(1, handle, Command::OpenProducer, &[], |builder| {
            schema::OpenProducer::create(builder, &arguments)
        });
        self.call(&open, Command::Opened);
    }

    /// Opens a reader at the start, with all the permits there are.
    pub fn open_reader(&mut self, handle: u32, partition: u64) {
        let arguments = schema::SubscribeArgs { partition, ..Default::default() };
        let open = frame(1, handle, Command::Subscribe, &[], |builder| {
            schema::Subscribe::create(builder, &arguments)
        });
        self.call(&open, Command::Opened);
        let arguments = schema::FlowArgs { messages: u32::MAX, size_bytes: u32::MAX };
        self.write(&frame(0, handle, Command::Flow, &[], |builder| {
            schema::Flow::create(builder, &arguments)
        }));
    }
}
