"""Keeping time limits and forks from striking in the middle of a call.

Celery's soft time limit, like any alarm, raises from a signal handler at whichever line is running.
Inside grpcio that can leave a lock held for good, or be caught and reported as the server's fault.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ._forks import between_forks

__all__ = ["uninterrupted"]

_TIME_LIMITS = [getattr(signal, name) for name in ("SIGUSR1", "SIGALRM") if hasattr(signal, name)]
#: The handlers that the main thread has put aside. Swapping them is slow, so an inner block leaves
#: that to the outer one.
_set_aside: dict[int, Any] = {}


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the handlers of those signals only after the block, which must have a deadline."""
    handlers: dict[int, Any] = {}
    caught: list[tuple[int, Any]] = []
    try:
        if threading.current_thread() is threading.main_thread() and not _set_aside:
            for number in _TIME_LIMITS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda *arguments: caught.append(arguments))
            _set_aside.update(handlers)
        with between_forks():
            yield
    finally:
        if handlers:
            _set_aside.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught:
            handlers[number](number, frame)
