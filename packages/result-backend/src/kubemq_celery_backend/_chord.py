"""Firing a chord's body once, wherever its log is kept."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from celery.exceptions import ChordError

from kubemq_celery_common import Refused

from ._chord_log import Part, Tally, line
from ._entries import UnreadableEntry

T = TypeVar("T")

#: Seconds after which a member that is firing, and has given no sign of life, is taken for dead.
LEASE = 15.0
GONE = "some are no longer stored; the server's retention may be over"


class Persist(Protocol):
    def __call__(self, write: Callable[[], T]) -> T:
        """Call `write` again while the server is unreachable."""


class Chord(abc.ABC):
    """The log gets a line for each member's result, and is the only source of truth."""

    def __init__(self, persist: Persist) -> None:
        self._persist = persist

    def set_layout(self, layout: bytes) -> None:
        self._persist(lambda: self._append(line("layout", layout)))

    def report(
        self, part: Part, fire: Callable[[Tally], None], fail: Callable[[ChordError], None]
    ) -> None:
        """Record a member's result. Once for each run, call `fire` or else `fail`."""
        with self._turn_after(part) as read:
            try:
                tally = self._persist(read)
            except (ChordError, Refused, UnreadableEntry) as error:
                fail(ChordError(f"Cannot read the results of the chord's header: {error}"))
                return
            if tally:
                fire(tally)
                self._persist(lambda: self._append(line("fired", upto=tally.upto)))

    @abc.abstractmethod
    def open(self) -> None:
        """Prepare for a run, before any member is sent."""

    @abc.abstractmethod
    def expect(self, size: int) -> None:
        """Note that the size will be at least this, before any member is sent."""

    @abc.abstractmethod
    def set_size(self, size: int) -> None:
        """Celery calls this before it sends the last member."""

    @abc.abstractmethod
    def add_member(self) -> None: ...

    @abc.abstractmethod
    def _append(self, text: bytes) -> None: ...

    @abc.abstractmethod
    def _turn_after(self, part: Part) -> AbstractContextManager[Callable[[], Tally | None]]:
        """Store a part, and give a function that returns the tally if this member must fire.

        No other member gets a tally before the block ends.
        """
