"""A chord in the shared layout, which takes no channel of its own. It has two keys:

- The *log*. A member that finds it complete adds a claim to it, and the first claim fires.
- The *gate* is a short log that says that the chord is kept here, and then that it has a size.

The log cannot be complete before its shard has had as many writes as members were missing. A
survey shows that, so each process reads the log only a few times.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from celery.exceptions import ChordError

from . import _chord
from ._cache import Cache
from ._chord import GONE, Chord, Persist
from ._chord_log import Part, Tally, line
from ._entries import Entry, Kind, readable
from ._lock import renewing
from ._pages import INLINE_BYTES
from ._store import Store
from ._survey import Survey

_OPENED = b"opened"
#: Seconds for which a count of missing members is relied on. It is wrong only if the server has
#: dropped the shard's inbox since, which it does after a minute at the least.
_TRUSTED = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Due(NamedTuple):
    """The count of writes to its shard before which a log cannot be complete."""

    written: int
    until: float


class SharedChord(Chord):
    """`due` is what this process remembers of its chords."""

    def __init__(self, store: Store, group_id: str, persist: Persist, due: Cache[Due]) -> None:
        super().__init__(persist)
        self._shards, self._surveyor, self._due = store.shards, store.surveyor, due
        self._log = store.settings.group_channel(group_id, "chord-log")
        self._gate = store.settings.group_channel(group_id, "chord-gate")
        self._token = secrets.token_hex(8)

    def open(self) -> None:
        """Have all members keep the chord here."""
        self._persist(lambda: self._append_to(self._gate, _OPENED))

    def is_open(self) -> bool:
        survey = self._surveyor.survey()
        return bool(survey and self._shards.read([self._gate], survey)[self._gate])

    def expect(self, size: int) -> None:
        self._give_size(line("expected", size=size))

    def set_size(self, size: int) -> None:
        self._give_size(line("size", size=size))

    def add_member(self) -> None:
        self._persist(lambda: self._append(line("added", token=self._token)))

    def _give_size(self, text: bytes) -> None:
        self._persist(lambda: self._append(text))
        self._persist(lambda: self._append_to(self._gate, b"sized"))

    def _append(self, text: bytes) -> None:
        self._append_to(self._log, text)

    def _append_to(self, key: str, text: bytes) -> None:
        self._shards.append(key, Entry(Kind.LINE, text))
        self._shards.tidy(key)

    @contextlib.contextmanager
    def _turn_after(self, part: Part) -> Iterator[Callable[[], Tally | None]]:
        if len(part.payload) > INLINE_BYTES // 2:
            # Members can then count the parts without fetching them.
            page = self._persist(lambda: self._shards.pages.put(part.payload))
            part = part._replace(payload=b"", page=page)
        self._persist(lambda: self._append(part.to_line()))
        with contextlib.ExitStack() as firing:

            def read() -> Tally | None:
                tally = self._win() if self._is_complete() else None
                if tally:
                    firing.enter_context(renewing(lambda: self._claim(tally), _chord.LEASE))
                    self._fetch_payloads(tally)
                return tally

            yield read

    def _is_complete(self) -> bool:
        survey = self._surveyor.require()
        written, name = self._shards.written(self._log, survey), (self._log, survey.server_started)
        if (due := self._due.get(name)) and written < due.written and survey.began < due.until:
            return False
        gate = self._lines(self._gate, survey)
        if not any(each.body == _OPENED for each in gate):
            raise ChordError(GONE)
        if gate[-1].body == _OPENED:
            return False
        missing = self._tally(survey, written).missing
        self._due.put(name, Due(written + missing, survey.began + _TRUSTED))
        return not missing

    def _win(self) -> Tally | None:
        """Return the tally once this member holds the claim, or None if another has fired."""
        pause = _FIRST_PAUSE
        tally = self._tally(self._surveyor.require())
        run = tally.run
        while tally.run == run and not tally.missing:
            self._claim(tally)
            tally = self._tally(self._surveyor.require())
            if tally.claimant == self._token and not tally.missing:
                return tally
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return None

    def _claim(self, tally: Tally) -> None:
        self._append(line("claim", token=self._token, run=tally.run, lease=_chord.LEASE))

    def _fetch_payloads(self, tally: Tally) -> None:
        survey = self._surveyor.require()
        for part in sorted((each for each in tally.parts if each.page), key=lambda each: each.page):
            if not (payload := self._shards.pages.get(part.page, survey)):
                raise ChordError(GONE)
            tally.put(part._replace(payload=payload, page=""))

    def _tally(self, survey: Survey, upto: float = float("inf")) -> Tally:
        return Tally.of(each for each in self._lines(self._log, survey) if each.sequence <= upto)

    def _lines(self, key: str, survey: Survey) -> list[Entry]:
        entries = readable(key, self._shards.read([key], survey)[key])
        return [self._shards.whole(each, survey) for each in entries]
