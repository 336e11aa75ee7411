"""A TCP proxy on loopback, whose link can be cut as a network's is: without a word to either end."""

import socket
import threading
from contextlib import suppress

from brokers import HOST, free_ports


class Link:
    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        (self.port,) = free_ports(1)
        self._listener = socket.create_server((HOST, self.port), backlog=256)
        self._requests_pass, self._answers_pass = threading.Event(), threading.Event()
        self._sockets: set[socket.socket] = set()
        self.restore()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        """What is sent is held, and arrives late if the link is restored."""
        self._requests_pass.clear()
        self._answers_pass.clear()

    def cut_answers(self) -> None:
        """Requests are carried out, and whoever made them does not hear of it."""
        self._answers_pass.clear()

    def sever(self) -> None:
        """Ends every connection, so that what is held never arrives."""
        for one in list(self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def restore(self) -> None:
        self._requests_pass.set()
        self._answers_pass.set()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.sever()
        self.restore()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.socket() as server, suppress(OSError):
            try:
                self._sockets |= {client, server}
                self._requests_pass.wait()
                server.connect((HOST, self.target_port))
                for one in (client, server):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                back = (server, client, self._answers_pass)
                (answers := threading.Thread(target=self._pump, args=back, daemon=True)).start()
                self._pump(client, server, self._requests_pass)
                answers.join()
            finally:
                self._sockets -= {client, server}

    @staticmethod
    def _pump(source: socket.socket, sink: socket.socket, gate: threading.Event) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                gate.wait()
                sink.sendall(data)
        gate.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
