"""Firing a chord's body once, when its last member has reported.

A chord is one key of the log, with a line for each member. To read that for every member would be
slow, so each also draws a number. A process that has found m members missing after drawing n knows
that the last of them will draw n + m or more, and it does not read again before that.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from celery.exceptions import ChordError

from kubemq_celery_common import Refused

from ._format.entries import Entry, holder
from ._format.tally import Tally, fields_of, line
from ._store.cache import Cache
from ._store.claims import Claim
from ._store.log import Log, Recovering
from ._store.shard import Number

T = TypeVar("T")

#: Seconds for which a count of missing members is relied on. A counter starts again from 1 if the
#: server drops its channel, which it does after an idle minute at the least.
_TRUSTED = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_MOST_REMEMBERED_LINES = 100_000
_GONE = (
    "some are no longer stored. The server's retention may be over, or the chord was begun by an "
    "earlier release and has not been imported"
)


class Persist(Protocol):
    def __call__(self, call: Callable[[], T]) -> T:
        """Make the call again while the server is unreachable."""


class Header(NamedTuple):
    """What a complete chord holds, in the result serializer's encoding."""

    #: The task ID and the encoded state and result of each member, in order.
    parts: list[tuple[str, bytes]]
    #: Empty unless the header has groups inside.
    structure: bytes


class _Progress(NamedTuple):
    """What a process knows of a chord from its last read."""

    drawn: Number | None
    missing: int
    #: The fields of each line, by its entry's ID.
    fields: dict[str, dict[str, Any]]

    def rules_out(self, number: Number | None, trusted: float) -> bool:
        """Tell whether the member that drew this number cannot be the last."""
        if not (number and self.drawn and number.generation == self.drawn.generation):
            return False
        recent = number.time < self.drawn.time + trusted
        return recent and 0 < number.value - self.drawn.value < self.missing


class Chords:
    """One process's access to them. A chord fails after `patience` seconds without a line."""

    def __init__(self, log: Log, persist: Persist, patience: float) -> None:
        self._log, self._persist, self._patience = log, persist, patience
        self._progress: Cache[_Progress] = Cache(_MOST_REMEMBERED_LINES)

    def record(self, key: str, what: str, body: bytes = b"", **fields: object) -> None:
        entry = line(key, what, body, **fields)
        self._persist(lambda: self._log.append(entry))
        self._log.tidy(key)

    def report(
        self, part: Entry, fire: Callable[[Header], None], fail: Callable[[ChordError], None]
    ) -> None:
        """Record a member's result. Once for each run, some process calls `fire` or `fail`."""
        number = self._persist(lambda: self._log.append_and_draw(part))
        known = self._progress.get(part.key)
        if not (known and known.rules_out(number, min(_TRUSTED, self._patience))):
            try:
                self._finish_if_due(part.key, number, fire, fail)
            except Refused as error:
                fail(ChordError(f"Cannot read the results of the chord's header: {error}"))
        self._log.tidy(part.key)

    def _finish_if_due(
        self,
        key: str,
        number: Number | None,
        fire: Callable[[Header], None],
        fail: Callable[[ChordError], None],
    ) -> None:
        tally = self._tally(key, number)
        claim, after, pause = Claim(self._log.append, key), tally.after, _FIRST_PAUSE
        # A member that loses stays until the winner has fired, in case the winner dies.
        while tally.after == after and (not tally.missing or self._problem(tally)):
            if holder(tally.claims) == claim.claimant:
                with claim.renewed():
                    self._finish(tally, fire, fail)
                    self.record(key, "fired", upto=tally.upto)
                return
            if tally.claims and pause > _FIRST_PAUSE:
                time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
            self._persist(claim.make)
            tally = self._tally(key, None)

    def _finish(
        self, tally: Tally, fire: Callable[[Header], None], fail: Callable[[ChordError], None]
    ) -> None:
        entries = [entry for _, entry in tally.parts] + (
            [tally.structure] if tally.structure else []
        )
        # A peek at a binder shows its earlier bodies too, so in this order each binder is read
        # once.
        entries.sort(key=lambda each: each.slot or ("", 0), reverse=True)
        bodies = self._persist(lambda: {each.id: self._log.body_of(each) for each in entries})
        if problem := self._problem(tally) or ("" if all(bodies.values()) else _GONE):
            fail(ChordError(f"Cannot read the results of the chord's header: {problem}"))
        else:
            parts = [(task_id, bodies[entry.id]) for task_id, entry in tally.parts]
            fire(Header(parts, bodies[tally.structure.id] if tally.structure else b""))

    def _problem(self, tally: Tally) -> str:
        if tally.longest_silence > self._patience:
            return f"no member reported within result_chord_expires ({self._patience:g} s)"
        # A member that reports after its chord has fired or failed has nothing to complain of.
        return _GONE if tally.missing and not (tally.opened or tally.after) else ""

    def _tally(self, key: str, number: Number | None) -> Tally:
        entries = self._persist(lambda: self._entries(key))
        known = self._progress.get(key)
        parsed = known.fields if known else {}
        fields = {each.id: parsed.get(each.id) or fields_of(each) for each in entries}
        tally = Tally.of([(each, fields[each.id]) for each in entries])
        weight = min(len(fields) + 100, _MOST_REMEMBERED_LINES // 4)
        self._progress.put(key, _Progress(number, tally.missing, fields), weight)
        return tally

    def _entries(self, key: str) -> list[Entry]:
        """Sit out a salvage however long it takes, since no other member may come to look."""
        while True:
            try:
                return self._log.entries(key)
            except Recovering:
                time.sleep(_LONGEST_PAUSE)
