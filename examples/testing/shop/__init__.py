"""A small shop, to show how an application tests with pytest-kubemq."""

from .celery import app
from .tasks import read_statement, remind, total

__all__ = ["app", "read_statement", "remind", "total"]
