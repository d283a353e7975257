"""A loopback TCP proxy that can drop or silence its connections."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"kubemq://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._silenced = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _hang_up(self._listener)  # First, or a client that dials again at once gets through.
        self.drop()

    def drop(self):
        """End every open connection."""
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            _hang_up(each)

    def silence(self):
        """Discard all that the open connections carry from now on. New ones work."""
        self._silenced.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    self._connect(client)
                except OSError:  # The server is down, or the connection has just been dropped.
                    client.close()

    def _connect(self, client):
        server = socket.create_connection(self._target)
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets += [client, server]
        for source, sink in ((client, server), (server, client)):
            threading.Thread(target=self._copy, args=(source, sink), daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silenced:
                    sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
