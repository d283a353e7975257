"""What commands do to the tasks that they have selected, before those are removed."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from celery import states
from celery.app.task import Context

from kubemq_celery_common.copies import COPY_TAG, tag_after
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.routing import QueueSpec
from .._publish.exchanges import Exchanges
from .._store.queues import Queues
from .output import warn
from .summary import Task, states_of


class Actions:
    """Each action returns the tasks that it has dealt with."""

    def __init__(self, app: Any, server: Queues) -> None:
        self._app, self._server = app, server
        #: Whether some task was left, or was dealt with only in part.
        self.fell_short = False

    def requeue(self, tasks: list[Task]) -> list[Task]:
        """Send dead letters back, with fresh retries and no result."""
        sent = {task: copies for task in tasks if (copies := self._revived(task))}
        try:
            self._forget_failures(list(sent))
        except Exception as error:  # noqa: BLE001 - each backend has errors of its own
            self._warn(f"Results will show FAILURE until their tasks have run again: {error!r}")
        self._server.send(each for copies in sent.values() for each in copies)
        return list(sent)

    def run_now(self, tasks: list[Task]) -> list[Task]:
        sent = {}
        for task in tasks:
            if task.envelope and env.change_task(task.envelope, task.accept, eta=None):
                sent[task] = self._anew(task, str(task.queue))
            else:
                self._warn(f"{task.id} stays scheduled: the app does not accept its content type.")
        self._server.send(sent.values())
        return list(sent)

    def move_to(self, queue: str, tasks: list[Task]) -> list[Task]:
        sent = {}
        for task in tasks:
            if task.envelope and task.queue != queue:
                # A retry goes where these say that the task came from.
                task.envelope["properties"]["delivery_info"].update(exchange="", routing_key=queue)
                sent[task] = self._anew(task, queue)
        self._server.send(sent.values())
        return list(sent)

    def mark_revoked(self, tasks: list[Task]) -> None:
        """Tell whoever waits for a task that was removed, and its chord."""
        for task in tasks:
            if not (task.id and task.envelope):
                continue
            self._server.dropped(task.message)
            request = Context(task.fields, reply_to=task.envelope["properties"].get("reply_to"))
            request.correlation_id = request.id
            request.chord = task.body[2].get("chord") if task.body else None
            try:
                self._app.backend.mark_as_revoked(request.id, "cancelled", request)
            except Exception as error:  # noqa: BLE001 - each backend has errors of its own
                self._warn(f"{task.id} is removed, but could not be marked REVOKED: {error!r}")

    def _revived(self, task: Task) -> list[Message]:
        """Return a letter's copies, or none if it has nowhere to go."""
        if not (task.queue and task.envelope):
            return []
        if task.fields.get("retries"):
            env.change_task(task.envelope, task.accept, retries=0)
        queues = {task.queue}
        if task.reason == "unroutable":
            key = str(task.envelope["properties"]["delivery_info"].get("routing_key"))
            queues = {each.queue for each in Exchanges(self._server).match(task.queue, key)} - {""}
        return [self._anew(task, queue) for queue in queues]

    def _anew(self, task: Task, queue: str) -> Message:
        assert task.envelope
        body = env.dump(task.envelope)
        try:
            message = self._server.new_message(QueueSpec(queue), task.envelope, body)
        except (ArithmeticError, TypeError, ValueError):  # Its priority or expiry is no number.
            message = self._server.placed(queue, Message("", body, {env.QUEUE: queue}))
        # If this command is killed and run again, the queue's reader knows the double by this.
        message.tags[COPY_TAG] = tag_after(env.first_key(task.message))
        return message

    def _forget_failures(self, tasks: list[Task]) -> None:
        ids = [each for task in tasks if task.id for each in (task.id, *_chained_ids(task))]
        forget = self._app.backend.forget
        if quicker := getattr(self._app.backend, "_forget_as_read", None):
            forget = partial(quicker, since=time.monotonic())
        for task_id, state in states_of(self._app, ids).items():
            if state.get("status") == states.FAILURE:
                forget(task_id)

    def _warn(self, text: str) -> None:
        self.fell_short = True
        warn(text)


def _chained_ids(task: Task) -> Iterator[str]:
    """When a task fails, Celery marks the rest of its chain as failed too."""
    with contextlib.suppress(LookupError, TypeError):
        for signature in (task.body[2].get("chain") if task.body else None) or ():
            yield str(signature["options"]["task_id"])
