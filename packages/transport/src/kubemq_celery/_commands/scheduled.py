"""Listing and cancelling the tasks that wait on the ladders.

The server shows only the head of a channel. To see past that, we move each message to where it now
belongs, just as a worker would. So nothing is delayed, and nothing is lost if we are killed.
"""

import contextlib
import itertools
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from celery.app.task import Context
from kombu.serialization import prepare_accept_content

from kubemq_celery_common import Refused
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
            for message in self._go_round(channel, depth, partial(remove, queue)):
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
            yield from ((queue, each) for each in oldest(self._client, channel, depth))
        for queue, channel, depth in self._rungs():
            head = oldest(self._client, channel, depth) if depth <= PAGE_MESSAGES else []
            rest = self._go_round(channel, depth, partial(pass_by, queue))
            yield from ((queue, each) for each in (head if len(head) == depth else rest))

    def _go_round(
        self, channel: str, depth: int, settle: Callable[[Page], list[Message]]
    ) -> Iterator[Message]:
        """Settle all of a rung, and again if a worker took some, which may now be at its tail."""
        spans: list[tuple[int, int]] = []

        def note(page: Page) -> list[Message]:
            if sequences := [each.sequence for each in page.messages]:
                spans.append((max(sequences) - len(sequences), max(sequences)))
            return settle(page)

        started = time.monotonic()
        for rounds in itertools.count(1):
            spans.clear()
            yield from itertools.chain.from_iterable(walk(self._client, channel, depth, note))
            if all(ahead[1] == behind[0] for ahead, behind in itertools.pairwise(spans)):
                return
            # A worker takes from a rung for no longer than a task's last seconds.
            if rounds > 2 and time.monotonic() - started > 2 * self._server.ladders.shape.native:
                raise Refused(f"Another command is going through {channel!r}. Try again after it.")
            depth = self._server.count(self._server.survey([channel]))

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
