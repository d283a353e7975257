"""A thread that repeats some work, and outlasts the server's errors."""

import logging
import time
from collections.abc import Callable, Iterable

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.threads import Background
from kubemq_celery_common.unary import Pending

logger = logging.getLogger(__name__)

_AFTER_AN_ERROR = 1.0


class Duty(Background):
    """`work` is given the duty, to wait with. Its owner calls `start` and `stop`.

    One that is never started serves to do work on the caller's own thread.
    """

    def __init__(
        self,
        name: str,
        work: Callable[["Duty"], object] = lambda duty: None,
        on_death: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        super().__init__(name, self._repeat, on_death)
        self._name, self._work = name, work
        #: The last error that it went on after.
        self.error: KubeMQError | None = None

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self.stopping and (left := until - time.monotonic()) > 0:
            self.wait(left)

    def finish(self, calls: Iterable[Pending]) -> None:
        """Wait for calls that wake this thread when done. If told to stop, end them instead."""
        for call in calls:
            while not (call.done or self.stopping):
                self.wait()
            if not call.done:
                call.close()

    def report(self, error: KubeMQError) -> None:
        """Say why something will be tried again, but not over and over."""
        # A lost connection is reported by the consumer, which then reconnects.
        quiet = isinstance(error, ConnectionFailed) or str(error) == str(self.error)
        self.error = error
        level = logging.DEBUG if quiet else logging.ERROR
        logger.log(level, "KubeMQ %s failed and will be tried again: %s", self._name, error)

    def _repeat(self) -> None:
        while not self.stopping:
            try:
                self._work(self)
            except KubeMQError as error:
                self.report(error)
                self.sleep(_AFTER_AN_ERROR)
