"""A Celery result backend on KubeMQ, and locks, unique tasks and a shared beat in its store."""

from ._asyncio import aget
from ._backend import KubeMQResultBackend
from ._locks.beat import KubeMQScheduler
from ._locks.lock import Grant, LockLost, lock
from ._locks.unique import UniqueTask

__all__ = [
    "Grant",
    "KubeMQResultBackend",
    "KubeMQScheduler",
    "LockLost",
    "UniqueTask",
    "aget",
    "lock",
]
