"""The one way in which the transport and the backend run a thread."""

import _thread
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from .errors import KubeMQError
from .timings import timings

__all__ = ["Background", "keep_trying", "renewing", "when_dropped"]

logger = logging.getLogger(__name__)


def keep_trying(send: Callable[[], object]) -> None:
    """Store what only this process has, on a thread that goes on until that has worked."""

    def persist() -> None:
        while True:
            try:
                send()
                return
            except KubeMQError as error:
                logger.warning("Could not yet store a message, and will try again: %s", error)
                time.sleep(timings.pause)

    Background("retry", persist, lambda error: logger.error("A message is lost: %r", error)).start()


@contextlib.contextmanager
def renewing(what: str, renew: Callable[[], object], first: float, period: float) -> Iterator[None]:
    """Call `renew` on a thread, after `first` seconds and then each `period`, during the block."""

    def keep_up() -> None:
        thread.wait(first)
        while not thread.stopping:
            try:
                renew()
            except KubeMQError as error:
                logger.warning("Could not renew a %s, and will try again: %s", what, error)
            thread.wait(period)

    thread = Background("renewal", keep_up, lambda e: logger.error("A %s lapses: %r", what, e))
    thread.start()
    try:
        yield
    finally:
        thread.interrupt()


def when_dropped(owner: object, clean_up: Callable[[], object]) -> Callable[[], object]:
    """Clean up once `owner` is garbage, and return a call that cancels that.

    The collector can interrupt a thread that holds any lock, so the work gets a thread of its own.
    """
    pid = os.getpid()
    finalizer = weakref.finalize(
        owner, lambda: pid == os.getpid() and _thread.start_new_thread(clean_up, ())
    )
    finalizer.atexit = False
    return finalizer.detach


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
