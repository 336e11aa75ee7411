"""The proxy really cuts, so that a test which relies on it cannot pass by accident."""

import socket
from contextlib import closing

import pytest

from brokers import HOST
from links import Link


@pytest.fixture
def ends():
    with (
        socket.create_server((HOST, 0)) as listener,
        closing(Link(listener.getsockname()[1])) as link,
        socket.create_connection((HOST, link.port), timeout=10) as client,
        listener.accept()[0] as server,
    ):
        server.settimeout(10)
        yield client, link, server


def assert_silent(end):
    end.settimeout(0.1)
    with pytest.raises(TimeoutError):
        end.recv(1)
    end.settimeout(10)


def test_a_cut_link_holds_both_ways_until_it_is_restored(ends):
    client, link, server = ends
    link.cut()
    client.sendall(b"?")
    server.sendall(b"!")
    assert_silent(server)
    assert_silent(client)
    link.restore()
    assert (server.recv(1), client.recv(1)) == (b"?", b"!")


def test_an_answer_that_is_held_is_lost_with_its_connection(ends):
    client, link, server = ends
    link.cut_answers()
    client.sendall(b"?")
    assert server.recv(1) == b"?"
    server.sendall(b"!")
    assert_silent(client)
    link.sever()
    link.restore()
    assert client.recv(1) == b""
