"""Telling a task ID that Celery has just made from one that a caller chose.

A chosen ID may have a result already, whatever it looks like. Celery tells a backend only the ID,
so we note what ``send_task`` draws. If it ever draws in another way, no ID counts as new.
"""

import threading

from celery.app import base

_latest = threading.local()
_draw = base.uuid


def _draw_and_note() -> str:
    task_id: str = _draw()
    _latest.id = task_id
    return task_id


def is_new(task_id: str) -> bool:
    """Ask this once for each task that is being sent, on the thread that sends it."""
    return bool(vars(_latest).pop("id", None) == task_id)


base.uuid = _draw_and_note
