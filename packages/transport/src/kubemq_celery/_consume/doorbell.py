"""How background threads wake the connection's thread, on an event loop or a blocking one."""

import contextlib
import socket


class Doorbell:
    """A socket that is readable from `ring` until `clear`. Any thread may ring."""

    def __init__(self) -> None:
        self._inside, self._outside = socket.socketpair()
        self._outside.setblocking(False)
        self._rung = False

    def fileno(self) -> int:
        return self._inside.fileno()

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            with contextlib.suppress(OSError):  # It has been closed.
                self._outside.send(b"!")

    def clear(self, timeout: float | None = 0) -> None:
        """Wait up to `timeout` for a ring, and silence it. Look for work after this returns."""
        self._inside.settimeout(timeout)
        with contextlib.suppress(TimeoutError, BlockingIOError):
            self._inside.recv(1024)
            self._rung = False

    def close(self) -> None:
        self._inside.close()
        self._outside.close()
