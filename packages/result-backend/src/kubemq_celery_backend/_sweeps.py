"""One survey for a loop over the members of a group.

Celery reads them one by one: in ``ready()`` and ``completed_count()``, and at least once in each
``get()`` of a chord. Such a loop sees them as they were when it began, or later. Every other
read makes a survey of its own.
"""

import threading
import time
import weakref
from typing import Any

from ._store import Store, Value
from ._survey import Survey

#: Seconds between two reads beyond which the caller has done something else.
_GAP = 0.005


class _Sweep(threading.local):
    """This thread's loop."""

    owner: object = None
    survey: Survey | None = None
    ends = 0.0

    def __init__(self) -> None:
        self.keys: set[str] = set()


_sweep = _Sweep()


def end_sweep() -> None:
    """Call this when the thread may have learnt of a change."""
    _sweep.owner = None


class Sweeps:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._members: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def add_member(self, key: str, result: Any) -> None:
        self._members[key] = result

    def read(self, key: str) -> Value:
        sweep, member = _sweep, key in self._members
        going = sweep.owner is self and time.monotonic() < sweep.ends
        if not (member and going and key not in sweep.keys):
            end_sweep()
            if value := self._store.recall(key):
                return value
            sweep.survey, sweep.keys = self._store.surveyor.survey(), set()
        ((_, value),) = self._store.read([key], sweep.survey)
        sweep.keys.add(key)
        sweep.owner, sweep.ends = self if member else None, time.monotonic() + _GAP
        return value
