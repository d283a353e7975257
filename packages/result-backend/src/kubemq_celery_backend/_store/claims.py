"""Claims, by which one process at a time gets the right to do something.

Each contender appends a claim to a key and then reads the key. The first claim in the log wins, and
stands until its holder stops renewing it.
"""

import contextlib
from collections.abc import Callable

from kubemq_celery_common.threads import renewing

from .._format.entries import Entry, Kind, new_id

#: Seconds after which the claim of a process that gives no sign of life lapses.
SECONDS = 15.0


class Claim:
    """One contender for a key. `append` stores an entry."""

    def __init__(self, append: Callable[[Entry], object], key: str) -> None:
        self._append, self._key = append, key
        self.claimant = new_id()

    def make(self) -> None:
        self._append(Entry(self._key, Kind.CLAIM, lifetime=SECONDS, note=self.claimant))

    def renewed(self) -> contextlib.AbstractContextManager[None]:
        return renewing("claim", self.make, SECONDS / 3, SECONDS / 3)
