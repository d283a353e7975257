"""How old an answer may be. A read asks the server, except in two kinds of repetition.

- A *loop* reads many tasks one by one, as Celery does for the members of a group and for the IDs
  that it revokes. It sees them as they were when it began, or later.
- A *poll* reads one task again and again. While it has heard no notice of that task, it asks the
  server at most once in each `peek_timeout`.
"""

import math
import sys
import threading
import time
import weakref
from typing import Any, NamedTuple

from .._store.cache import Cache
from .._values import Value, Values
from .watchlist import REST_RATIO

#: Seconds between two calls beyond which the caller of a loop has done something else.
_LOOP_GAP = 0.005
#: A task is being polled once it has given the same answer this often, for this many seconds.
_POLL_READS, _POLL_SECONDS = 4, 0.25
_MOST_POLLED = 2000


class _Loop(threading.local):
    """This thread's loop."""

    owner: object = None
    began = ends = 0.0

    def __init__(self) -> None:
        self.keys: set[str] = set()


class _Poll(NamedTuple):
    version: str
    reads: int
    began: float
    #: When the latest read ended, and how long the server took when it was last asked.
    latest: float
    took: float


class _News:
    #: When this process last saw a task end. Its caller may infer that others have ended too.
    time = -math.inf


_loop = _Loop()


def note_news() -> None:
    """Call this when the process has learnt of a change."""
    _loop.owner, _News.time = None, time.monotonic()


class SingleReads:
    """One process's reads of single keys. Any thread may use it."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._members: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._polls: Cache[_Poll] = Cache(_MOST_POLLED)

    def add_member(self, key: str, result: Any) -> None:
        self._members[key] = result

    def read(self, key: str, task_id: object = None) -> Value:
        now, loop = time.monotonic(), _loop
        looping = key in self._members or _is_revoked(task_id)
        if not (looping and loop.owner is self and now < loop.ends and key not in loop.keys):
            loop.began, loop.keys = now, set()
        loop.owner, poll = None, self._polls.get(key)
        # A busy server must not make a poll ask more often, which would make it busier still.
        rest = REST_RATIO * poll.took if poll else 0.0
        trusted = now - self._values.settings.peek_timeout - rest
        since = loop.began
        if poll and poll.latest < trusted:
            poll = None
        elif poll and poll.reads >= _POLL_READS and now > poll.began + _POLL_SECONDS:
            since = min(since, max(self._values.listener.quiet_since(key), trusted, _News.time))
        ((_, value),) = self._values.read([key], since)
        ended = time.monotonic()
        if poll and poll.version == value.version:
            took = ended - now if ended - now > poll.took / REST_RATIO else poll.took
            self._polls.put(key, poll._replace(reads=poll.reads + 1, latest=ended, took=took))
        else:
            self._polls.put(key, _Poll(value.version, 1, now, ended, ended - now))
            if poll:
                _News.time = now
        loop.keys.add(key)
        loop.owner, loop.ends = self if looping else None, time.monotonic() + _LOOP_GAP
        return value

    def note_write(self, key: str, task_id: object) -> None:
        """A loop goes on past a write only if that is the revocation of the task it has read."""
        if _loop.owner is self and key in _loop.keys and _is_revoked(task_id):
            _loop.ends = time.monotonic() + _LOOP_GAP
        else:
            _loop.owner = None


def _is_revoked(task_id: object) -> bool:
    """A worker notes all the IDs of a revoke command before it reads their states."""
    state = sys.modules.get("celery.worker.state")
    return task_id is not None and task_id in getattr(state, "revoked", ())
