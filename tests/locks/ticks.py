"""Writes each message that a beat has sent to the ledger."""

from celery import signals

from .tasks import note


@signals.after_task_publish.connect
def note_tick(body, **_):
    note("sent", body[0][0])
