"""The one way in which the transport and the backend run a thread."""

import os
import threading
from collections.abc import Callable

__all__ = ["Background"]


class Background:
    """A thread whose owner starts it, hears of its death, and joins it by calling `stop`.

    `body` runs once. It waits with `wait`, and returns soon after `stopping` turns true.
    """

    def __init__(
        self, name: str, body: Callable[[], None], on_death: Callable[[Exception], None]
    ) -> None:
        self.stopping = False
        self._body, self._on_death = body, on_death
        self._woken = threading.Event()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name=f"kubemq-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """From any thread, end the current `wait` or else the next."""
        if not self._woken.is_set():
            self._woken.set()

    def wait(self, seconds: float | None = None) -> None:
        """Wait for `wake`. Look for work after this returns, and none is missed."""
        if not self.stopping and self._woken.wait(seconds):
            self._woken.clear()

    def interrupt(self) -> None:
        """Tell the thread to end, without waiting for that."""
        self.stopping = True
        self._woken.set()

    def stop(self) -> None:
        if self._pid != os.getpid():
            return  # A forked child does not have the thread.
        self.interrupt()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            self._body()
        except Exception as error:  # noqa: BLE001 - the owner raises it on a thread of its user's
            self._on_death(error)
