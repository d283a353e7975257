"""A Celery result backend on KubeMQ."""

from ._asyncio import aget
from ._backend import KubeMQResultBackend

__all__ = ["KubeMQResultBackend", "aget"]
