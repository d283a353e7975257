"""A thread that repeats some work, and outlasts its errors."""

import logging
import time
from collections.abc import Callable

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.threads import Background
from kubemq_celery_common.timings import timings

logger = logging.getLogger(__name__)


class Duty(Background):
    """`work` is given the duty, to wait with. Its owner calls `start` and `stop`.

    One that is never started serves to do work on the caller's own thread.
    """

    def __init__(self, name: str, work: Callable[["Duty"], object] = lambda duty: None) -> None:
        super().__init__(name, self._repeat, self.report)
        self._name, self._work = name, work
        #: The last error that it went on after.
        self.error: Exception | None = None

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self.stopping and (left := until - time.monotonic()) > 0:
            self.wait(left)

    def report(self, error: Exception) -> None:
        """Say why something will be tried again, but not over and over."""
        # A lost connection is reported by the consumer, which then reconnects.
        quiet = isinstance(error, ConnectionFailed) or str(error) == str(self.error)
        self.error = error
        logger.log(
            logging.DEBUG if quiet else logging.ERROR,
            "KubeMQ %s failed and will be tried again: %s",
            self._name,
            error,
            exc_info=not isinstance(error, KubeMQError),
        )

    def _repeat(self) -> None:
        while not self.stopping:
            try:
                self._work(self)
            except Exception as error:  # noqa: BLE001 - no consumer may suffer for it
                self.report(error)
                self.sleep(timings.pause)
