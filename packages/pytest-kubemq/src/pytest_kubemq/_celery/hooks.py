"""Listening to Celery's signals for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def connected(signal: Any, receiver: Callable[..., None]) -> Iterator[None]:
    # Celery would take the methods of two objects of one class for the same receiver.
    key = object()
    signal.connect(receiver, weak=False, dispatch_uid=key)
    try:
        yield
    finally:
        signal.disconnect(dispatch_uid=key)
