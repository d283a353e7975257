"""What a waiter knows, and what it must read next. It does no I/O.

A waiter reads its tasks once and then relies on notices. In case one is lost, it reads them
again now and then.
"""

import logging
import math
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from celery import states
from celery.exceptions import TimeoutError

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed

from .._format.notices import Notice
from .._values import Value

logger = logging.getLogger(__package__)

Meta = dict[str, Any]
Finished = tuple[str, Meta]

_RECONNECT_PAUSE = 0.25
#: Work that is done just in case takes at most one part in this many of a waiter's time.
REST_RATIO = 4


class Watchlist:
    def __init__(
        self,
        keys: Iterable[str],
        decode: Callable[[bytes], Meta],
        *,
        timeout: float,
        recheck: float,
        on_message: Callable[[Meta], object] | None = None,
        ready_states: Container[str] = states.READY_STATES,
    ) -> None:
        self._decode, self._on_message, self._ready = decode, on_message, ready_states
        self._recheck = recheck
        #: For each unfinished task, the version of the last state that was passed on.
        self.pending = dict.fromkeys(keys, "")
        self._heard: set[str] = set()
        #: The keys that cannot wait for the next recheck.
        self.unread: dict[str, None] = {}
        #: The keys that may have a state which we have not heard of, until a read shows theirs.
        self._doubted: set[str] = set()
        #: The keys of tasks that two runs may be finishing, whose notices never settle it.
        self._contested: set[str] = set()
        self._overruled: set[str] = set()
        now = time.monotonic()
        self.deadline = now + timeout
        self._checked, self._next_check = now, now + recheck
        self._began, self._checking = -math.inf, False
        self._outage: ConnectionFailed | None = None

    @property
    def next_read(self) -> float:
        if self.unread and not self._outage:
            return 0.0
        return min(self._next_check, self.deadline)

    @property
    def overdue(self) -> bool:
        """Whether tasks are unfinished after a read that began too late."""
        return bool(self.pending) and self._began >= self.deadline

    def doubt(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.unread[key] = None
            self._doubted.add(key)

    def begin_read(self) -> tuple[list[str], float]:
        """Return the keys to read, and the time after which their read must have begun."""
        now = self._began = time.monotonic()
        self._checking = now >= min(self._next_check, self.deadline)
        keys = [
            key for key in (self.pending if self._checking else self.unread) if key in self.pending
        ]
        # Waiters that only recheck can share a read.
        urgent = self.unread or now >= self.deadline
        self.unread = {}
        return keys, now if urgent else (self._checked + now) / 2

    def end_read(self) -> None:
        self._outage = None
        if self._checking:
            now = self._checked = time.monotonic()
            self._next_check = now + max(self._recheck, (now - self._began) * REST_RATIO)

    def fail_read(self, error: ConnectionFailed) -> None:
        if isinstance(error, AuthenticationFailed):
            raise error
        if self._outage is None:
            logger.warning("Still waiting for results, and trying again: %s", error)
        self._outage = error
        self.doubt(list(self._doubted))
        self._next_check = time.monotonic() + _RECONNECT_PAUSE
        if time.monotonic() >= self.deadline:
            raise self.timeout_error() from error

    def timeout_error(self) -> Exception:
        error: Exception = TimeoutError(f"The operation timed out. {self._outage or ''}".strip())
        return error

    def hear(self, notice: Notice | None) -> Iterator[Finished]:
        if notice is None:
            self._heard.clear()
            self.doubt(self.pending)
        elif notice.key in self.pending:
            meta = self._state_in(notice)
            if notice.final and meta is None:
                self._contested.add(notice.key)
            # The first success stands, and this one is the first only if none came before it.
            doubtful = notice.key in self._doubted or notice.key in self._contested
            doubtful |= notice.version in self._overruled
            if meta is None or (doubtful and meta["status"] in self._ready):
                self._heard.discard(notice.key)
                self.doubt([notice.key])
            else:
                self._heard.add(notice.key)
                yield from self._accept(notice.key, notice.version, meta)

    def see(self, key: str, value: Value) -> Iterator[Finished]:
        self._overruled |= value.overruled
        if key not in self.unread:
            self._doubted.discard(key)
        if value.body and key in self.pending:
            meta = self._decode(value.body)
            # A state that was read cannot be put in order among those that were heard.
            if key not in self._heard or meta["status"] in self._ready:
                yield from self._accept(key, value.version, meta)

    def _state_in(self, notice: Notice) -> Meta | None:
        try:
            return self._decode(notice.body) if notice.body else None
        except Exception:  # noqa: BLE001 - if it is what was stored, reading that raises the same
            return None

    def _accept(self, key: str, version: str, meta: Meta) -> Iterator[Finished]:
        if self._on_message and version != self.pending[key]:
            self.pending[key] = version
            self._on_message(meta)
        if meta["status"] in self._ready:
            del self.pending[key]
            yield key, meta
