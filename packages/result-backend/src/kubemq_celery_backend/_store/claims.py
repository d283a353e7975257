"""Claims, by which one process at a time gets the right to do something.

Each contender appends a claim to a key and then reads the key. The first claim in the log wins, and
stands until its holder stops renewing it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.threads import Background

from .._format.entries import Entry, Kind, new_id

logger = logging.getLogger(__package__)

#: Seconds after which the claim of a process that gives no sign of life lapses.
SECONDS = 15.0


class Claim:
    """One contender for a key. `append` stores an entry."""

    def __init__(self, append: Callable[[Entry], object], key: str) -> None:
        self._append, self._key = append, key
        self.claimant = new_id()

    def make(self) -> None:
        self._append(Entry(self._key, Kind.CLAIM, lifetime=SECONDS, note=self.claimant))

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        """Keep the claim alive, on a thread that ends with the block."""

        def keep_up() -> None:
            thread.wait(SECONDS / 3)
            while not thread.stopping:
                try:
                    self.make()
                except KubeMQError as error:
                    logger.warning("Could not renew a claim, and will try again: %s", error)
                thread.wait(SECONDS / 3)

        thread = Background("claim", keep_up, lambda e: logger.error("A claim lapses: %r", e))
        thread.start()
        try:
            yield
        finally:
            thread.stop()
