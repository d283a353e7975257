"""A Celery app and an embedded worker, wired to a broker under test."""

from .app import running_app
from .worker import running_worker

__all__ = ["running_app", "running_worker"]
