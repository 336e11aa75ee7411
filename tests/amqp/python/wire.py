"""A connection that writes frames itself, for what pika would not send or would hide."""

import socket
import struct

import pika
from harness import DEADLINE_S, OPENED, URL
from pika import spec

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
FRAME_END = b"\xce"
FRAME_OVERHEAD_BYTES = 8
ADDRESS = pika.URLParameters(URL)
PLAIN_LOGIN = b"\0guest\0guest"
CAPABILITIES = {"authentication_failure_close": True, "consumer_cancel_notify": True}


def frame(kind, channel, payload, end=FRAME_END):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def method_frame(channel, method):
    return pika.frame.Method(channel, method).marshal()


def header_frame(channel, body_size, properties=b"\0\0"):
    """The properties start with their flags."""
    return frame(HEADER, channel, struct.pack(">HHQ", 60, 0, body_size) + properties)


def publish_frames(channel, key, body, properties=b"\0\0", **fields):
    """The method, the header and, unless the body is empty, one body frame."""
    method = method_frame(channel, spec.Basic.Publish(routing_key=key, **fields))
    parts = [frame(BODY, channel, body)] if body else []
    return [method, header_frame(channel, len(body), properties), *parts]


def sized(data):
    """A long string, an array or a table."""
    return struct.pack(">I", len(data)) + data


def field(name, typed_value):
    """An entry of a table. The value starts with its type's letter."""
    return bytes([len(name)]) + name + typed_value


class Wire:
    def __init__(self):
        address = (ADDRESS.host, ADDRESS.port)
        self.socket = OPENED.enter_context(socket.create_connection(address, DEADLINE_S))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = OPENED.enter_context(self.socket.makefile("rb"))

    def write(self, *frames):
        self.socket.sendall(b"".join(frames))

    def send(self, channel, method):
        self.write(method_frame(channel, method))

    def read_frame(self):
        """Returns the type, the channel and the payload."""
        start = self.reader.read(7)
        assert len(start) == 7, "the broker closed the socket"
        kind, channel, size = struct.unpack(">BHI", start)
        payload = self.reader.read(size)
        assert self.reader.read(1) == FRAME_END
        return kind, channel, payload

    def read_method(self):
        kind, channel, payload = self.read_frame()
        while kind == HEARTBEAT:
            kind, channel, payload = self.read_frame()
        assert kind == METHOD
        return pika.frame.decode_frame(frame(kind, channel, payload))[1].method

    def expect(self, kind):
        method = self.read_method()
        assert isinstance(method, kind), method
        return method

    def call(self, channel, method, reply):
        self.send(channel, method)
        return self.expect(reply)

    def read_content(self):
        """Returns the encoded properties, and the payload of each body frame."""
        kind, _, header = self.read_frame()
        assert kind == HEADER
        (left,), parts = struct.unpack_from(">Q", header, 4), []
        while left > 0:
            kind, _, part = self.read_frame()
            assert kind == BODY
            parts.append(part)
            left -= len(part)
        return header[12:], parts

    def read_to_end(self):
        """Returns what arrives until the broker closes the socket."""
        received = b""
        try:
            while chunk := self.reader.read1():
                received += chunk
        except ConnectionResetError:
            pass
        return received

    def start(self):
        self.write(PROTOCOL_HEADER)
        return self.expect(spec.Connection.Start)

    def log_in(self, mechanism="PLAIN", response=PLAIN_LOGIN, capabilities=CAPABILITIES):
        self.start()
        properties = {"capabilities": capabilities}
        self.send(0, spec.Connection.StartOk(properties, mechanism, response, "en_US"))
        return self.expect(spec.Connection.Tune)

    def tune(self, frame_max=131_072, heartbeat=0, channel_max=2047):
        self.send(0, spec.Connection.TuneOk(channel_max, frame_max, heartbeat))

    def handshake(self, **limits):
        self.log_in()
        self.tune(**limits)
        self.call(0, spec.Connection.Open("/"), spec.Connection.OpenOk)
        return self

    def open_channel(self, number):
        self.call(number, spec.Channel.Open(), spec.Channel.OpenOk)
        return self

    def connection_error(self):
        """Returns the code of the connection.close that must come next."""
        return self.expect(spec.Connection.Close).reply_code
