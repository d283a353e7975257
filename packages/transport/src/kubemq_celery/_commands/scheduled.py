"""Listing and cancelling the tasks that wait on the ladders.

The server shows only the head of a channel. To see past that, we move each message to where it now
belongs, just as a worker would. So nothing is delayed, and nothing is lost if we are killed.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from celery.app.task import Context
from kombu.serialization import prepare_accept_content

from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.channels import rungs
from .._model.journal import identity
from .._store.pager import PAGE_MESSAGES, Page
from .._store.queues import Queues
from .._store.walk import oldest, walk
from .summary import Summary, time_in


class Scheduled(NamedTuple):
    id: str | None
    task: str | None
    queue: str
    eta: str | None
    args: str | None
    kwargs: str | None

    @classmethod
    def of(cls, queue: str, message: Message) -> "Scheduled":
        task = Summary.of(message)
        return cls(task.id, task.task, queue, time_in(message, env.DUE), task.args, task.kwargs)


class Schedule:
    """The scheduled tasks of some queues, or of all."""

    def __init__(self, server: Queues, queues: Sequence[str] = ()) -> None:
        self._server, self._client = server, server.client
        self._queues = queues or sorted({each.subject for each in server.registry.all("delays")})

    def read(self, tasks: set[str], ids: set[str]) -> Iterator[Scheduled]:
        """Yield each task that has one of the names and one of the IDs, where any are given."""
        with contextlib.closing(sqlite3.connect("")) as seen:  # It is a temporary file.
            seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID")
            for queue, message in self._messages():
                row = Scheduled.of(queue, message)
                if (not tasks or row.task in tasks) and (not ids or row.id in ids):
                    added = seen.execute(
                        "INSERT OR IGNORE INTO seen VALUES (?)", [identity(message)]
                    )
                    if added.rowcount:
                        yield row

    def cancel(self, app: Any, ids: set[str], warn: Callable[[str], None]) -> set[str]:
        """Remove tasks, and return the IDs of those that were found."""

        def remove(queue: str, page: Page) -> list[Message]:
            found = [each for each in page.messages if Summary.of(each).id in ids]
            page.ack(found)
            self._server.ladders.move_down(queue, page, leaving=found)
            return found

        cancelled: set[str] = set()
        for queue, channel, depth in self._rungs():
            for found in walk(self._client, channel, depth, partial(remove, queue)):
                for message in found:
                    cancelled.add(task_id := str(Summary.of(message).id))
                    try:
                        _mark_revoked(app, message)
                    except Exception as error:  # noqa: BLE001 - each backend has errors of its own
                        warn(f"{task_id} is cancelled, but could not be marked REVOKED: {error!r}")
                if cancelled == ids:
                    return cancelled
        return cancelled

    def _messages(self) -> Iterator[tuple[str, Message]]:
        def pass_by(queue: str, page: Page) -> list[Message]:
            self._server.ladders.move_down(queue, page)
            return page.messages

        for queue, channel, depth in reversed(list(self._rungs())):
            head = oldest(self._client, channel, depth)
            yield from ((queue, message) for message in head)
        for queue, channel, depth in self._rungs():
            head = oldest(self._client, channel, depth) if depth <= PAGE_MESSAGES else []
            rest = walk(self._client, channel, depth, partial(pass_by, queue))
            for messages in [head] if len(head) == depth else rest:
                yield from ((queue, message) for message in messages)

    def _rungs(self) -> Iterator[tuple[str, str, int]]:
        """Yield the rungs that have messages, from the top, as a task only ever moves down."""
        for same_height in reversed(list(zip(*map(rungs, self._queues), strict=True))):
            found = self._server.survey(same_height)
            for queue, channel in zip(self._queues, same_height, strict=True):
                if channel in found and (depth := self._server.count({channel: found[channel]})):
                    yield queue, channel, depth


def _mark_revoked(app: Any, message: Message) -> None:
    """Tell whoever waits for a cancelled task, and its chord."""
    envelope = env.load(message.body)
    assert envelope, "it was found by its ID"
    request = Context(env.task_of(envelope), reply_to=envelope["properties"].get("reply_to"))
    request.correlation_id = request.id
    # Its chord is in the body, which is opened only if a worker would open it.
    body = env.payload(envelope, prepare_accept_content(app.conf.accept_content))
    with contextlib.suppress(LookupError, TypeError):
        request.chord = body[2]["chord"]
    app.backend.mark_as_revoked(request.id, "cancelled", request)
