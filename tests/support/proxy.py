"""A loopback TCP proxy that can delay, drop or silence its connections.

It knows no protocol, so it can stand in front of any broker. From a shell:
``python -m tests.support.proxy 127.0.0.1:6379 --delay 0.002``.
"""

import argparse
import contextlib
import ctypes
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque

_CHUNK_BYTES = 1 << 16
#: Linux's option for a socket's packet filter, and a filter that accepts no packet.
_ATTACH_FILTER, _ACCEPT_NONE = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))


class Proxy:
    """Holds all data for `delay` seconds each way, so a round trip grows by twice that.

    A busy thread in the same process makes the delay longer. To measure, use `delaying`.
    """

    def __init__(self, address, delay=0.0, port=0):
        if not 0 <= delay < float("inf"):
            raise ValueError(f"delay must be 0 or more seconds, not {delay!r}")
        host, _, target_port = address.rpartition(":")
        self._target = (host, int(target_port))
        self._delay = delay
        self._listener = socket.create_server(("127.0.0.1", port))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"kubemq://{self.address}"
        self._sockets = []
        self._silenced = set()
        self._kept_open = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _hang_up(self._listener)  # First, or a client that dials again at once gets through.
        self.drop()

    def drop(self):
        """End every open connection, silenced ones included."""
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            _hang_up(each)

    def silence(self, keep_open=False):
        """Discard all that the open connections carry from now on. New ones work.

        With `keep_open`, neither side learns that the other has closed its socket, until `drop`.
        So the server goes on holding what it gave a client that has long since reconnected.
        """
        sockets = list(self._sockets)
        if keep_open:
            self._kept_open.update(sockets)
        self._silenced.update(sockets)

    def vanish(self):
        """Like a machine that has lost power, acknowledge no more packets. This needs Linux."""
        _hang_up(self._listener)
        self.silence(keep_open=True)
        program = struct.pack("HP", 1, ctypes.addressof(_ACCEPT_NONE))
        for each in self._sockets:
            each.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)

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
        for data in _delayed(source, self._delay):
            if source not in self._silenced:
                # If the sink has gone, the thread that reads it hangs up, once it has passed on
                # the sink's last words.
                with contextlib.suppress(OSError):
                    sink.sendall(data)
        if source not in self._kept_open:
            _hang_up(source)
            _hang_up(sink)


@contextlib.contextmanager
def delaying(address, delay):
    """Run a `Proxy` in a process of its own, and give its ``HOST:PORT``."""
    command = [sys.executable, "-I", __file__, address, "--delay", str(delay)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (own_address := process.stdout.readline().strip()):
                raise RuntimeError(f"the proxy exited with status {process.wait()}")
            yield own_address
        finally:
            process.kill()


def _delayed(source, delay):
    """Yield each chunk `delay` after it came. Reading goes on meanwhile, so delays don't add up."""
    on_the_way = deque()
    while True:
        if on_the_way:
            left = on_the_way[0][0] - time.monotonic()
            if left <= 0 or not _readable(source, left):
                yield on_the_way.popleft()[1]
                continue
        if not (data := _receive(source)):
            break
        on_the_way.append((time.monotonic() + delay, data))
    for due, data in on_the_way:
        time.sleep(max(due - time.monotonic(), 0))
        yield data


def _readable(source, timeout):
    try:
        # Only select counts in microseconds: poll and epoll round up to a whole millisecond.
        return bool(select.select([source], [], [], timeout)[0])
    except (OSError, ValueError):  # The socket is closed, or its number is too high for select.
        time.sleep(timeout)
        return False


def _receive(source):
    try:
        return source.recv(_CHUNK_BYTES)
    except OSError:
        return b""


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def main():
    parser = argparse.ArgumentParser(description="Forward TCP with a delay. Prints its address.")
    parser.add_argument("address", metavar="HOST:PORT", help="the server to forward to")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds each way")
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    with contextlib.suppress(KeyboardInterrupt), Proxy(**vars(parser.parse_args())) as proxy:
        print(proxy.address, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
