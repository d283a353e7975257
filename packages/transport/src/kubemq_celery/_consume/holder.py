"""The thread that holds a channel's lease, and vouches for it to the threads that rely on it."""

import threading
import time
from collections.abc import Callable

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.threads import Background

from .._store.lease import GRACE, Lease

_CHECK_EVERY = GRACE / 2
#: A move that is sent this soon after a check reaches the journal before anyone can recover it.
_GOOD_FOR = GRACE * 3 / 4


class LeaseHolder:
    def __init__(self, lease: Lease, on_death: Callable[[Exception], None]) -> None:
        self.lease = lease
        self._checked = threading.Condition()
        self._good_until = 0.0
        self._ended = False
        self._thread = Background("lease", self._run, on_death)
        self._thread.start()

    def require(self) -> None:
        """Return once the lease is known to be held, as it may not be after a suspension."""
        with self._checked:
            self._checked.wait_for(lambda: self._ended or time.monotonic() < self._good_until)
            if self._ended:
                raise ConnectionFailed("This consumer's lease has ended")

    def stop(self) -> None:
        self._thread.stop()

    def _run(self) -> None:
        try:
            while not self._thread.stopping:
                started = time.monotonic()
                self.lease.check()
                with self._checked:
                    self._good_until = started + _GOOD_FOR
                    self._checked.notify_all()
                self._thread.wait(started + _CHECK_EVERY - time.monotonic())
        finally:
            with self._checked:
                self._ended = True
                self._checked.notify_all()
