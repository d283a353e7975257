"""Fulfilling ``result.then(callback)`` in the background, which Celery offers under gevent.

Elsewhere, as on Redis, a callback runs when its result is waited for or read.
"""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from kombu.utils.compat import detect_environment

#: Seconds to collect results for, so that one greenlet serves a whole group.
_GATHER = 0.02


class _Unwanted(Exception):
    """Nobody is left to tell."""


class Callbacks:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._green = detect_environment() == "gevent"
        self._gathering: dict[int, list[Callable[[], Any]]] = {}

    def add(self, result: Any, weak: bool) -> None:
        if not self._green:
            return
        import gevent

        batch = self._gathering.setdefault(os.getpid(), [])
        if not batch:
            gevent.spawn_later(_GATHER, self._fulfil, os.getpid())
        batch.append(weakref.ref(result) if weak else lambda: result)

    def _fulfil(self, pid: int) -> None:
        waiting: dict[str, list[Callable[[], Any]]] = {}
        for reference in self._gathering.pop(pid):
            if _has_callbacks(reference()):
                waiting.setdefault(reference().id, []).append(reference)

        def stop_if_unwanted() -> None:
            if not any(_has_callbacks(each()) for same in waiting.values() for each in same):
                raise _Unwanted

        with contextlib.suppress(_Unwanted):
            for task_id, meta in self._backend.get_many(waiting, on_interval=stop_if_unwanted):
                for reference in waiting.pop(task_id):
                    if _has_callbacks(reference()):
                        reference()._maybe_set_cache(dict(meta))


def _has_callbacks(result: Any) -> bool:
    # Celery also registers each result that get() is called on, which needs no second waiter.
    return result is not None and not result.on_ready.ready and any(result.on_ready.listeners)
