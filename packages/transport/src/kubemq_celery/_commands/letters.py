"""Reading and clearing the dead-letter queue."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from celery import states

from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.channels import queue_channel
from .._model.journal import identity
from .._model.routing import QueueSpec
from .._publish.exchanges import Exchanges
from .._store.pager import Page
from .._store.queues import Queues
from .._store.walk import walk
from .connecting import has_stored_results
from .summary import Summary, time_in

#: An interrupted requeue repeats at most one page.
_PAGE = 32


class Letter(NamedTuple):
    id: str | None
    task: str | None
    #: For an unroutable message, its exchange.
    queue: str | None
    reason: str | None
    time: str | None
    args: str | None
    kwargs: str | None
    #: The result backend may know it.
    error: str | None = None

    @classmethod
    def of(cls, message: Message) -> "Letter":
        task, tags = Summary.of(message), message.tags
        origin = tags.get(env.DEAD_FROM), tags.get(env.DEAD_REASON), time_in(message, env.DEAD_AT)
        return cls(task.id, task.task, *origin, task.args, task.kwargs)


def with_errors(
    app: Any, letters: Iterable[Letter], warn: Callable[[str], None]
) -> Iterator[Letter]:
    asking = True
    for letter in letters:
        state = {}
        try:
            if asking and letter.id and has_stored_results(app):
                state = app.backend.get_task_meta(letter.id)
        except Exception as error:  # noqa: BLE001 - each backend has errors of its own
            warn(f"Errors are left out, as the result backend failed: {error!r}")
            asking = False
        failed = state.get("status") in states.EXCEPTION_STATES
        yield letter._replace(error=repr(state["result"])) if failed else letter


class Letters:
    """The dead letters that came from `origin` and have one of `ids`, where those are given."""

    def __init__(self, server: Queues, origin: str | None = None, ids: Sequence[str] = ()) -> None:
        if not (name := server.settings.dead_letter_queue):
            raise ConfigurationError("No dead_letter_queue is set in broker_transport_options")
        self._server, self._queue = server, QueueSpec(name)
        self._channel = queue_channel(name)
        self._origin, self._ids = origin and origin.strip(), {each.strip() for each in ids}

    def read(self) -> list[Letter]:
        """Read every letter, by having the server move it to the tail."""

        def pass_by(page: Page) -> list[Message]:
            page.move(page.messages, self._channel)
            return page.messages

        pages = walk(self._server.client, self._channel, self._server.size(self._queue), pass_by)
        letters = {identity(each): Letter.of(each) for page in pages for each in page}
        return list(filter(self._chosen, letters.values()))

    def clear(self, requeue: bool, report: Callable[[int, int], None]) -> tuple[int, int]:
        """Requeue or delete the letters. Return how many went, and how many letters are left."""

        def settle(page: Page) -> list[bool]:
            gone = []
            for message in page.messages:
                letter = Letter.of(message)
                gone.append(
                    self._chosen(letter) and (not requeue or self._requeue(letter, message))
                )
                page.ack([message]) if gone[-1] else page.move([message], self._channel)
            return gone

        total, reported = self._server.size(self._queue), time.monotonic()
        cleared = examined = 0
        for gone in walk(self._server.client, self._channel, total, settle, most=_PAGE):
            cleared, examined = cleared + sum(gone), examined + len(gone)
            if time.monotonic() - reported >= 1:
                report(examined, total)
                reported = time.monotonic()
        return cleared, examined - cleared

    def _chosen(self, letter: Letter) -> bool:
        return self._origin in (None, letter.queue) and (not self._ids or letter.id in self._ids)

    def _requeue(self, letter: Letter, message: Message) -> bool:
        """Send a letter back. Return False if it has nowhere to go."""
        envelope = env.load(message.body)
        if not (letter.queue and envelope):
            return False
        if letter.reason != "unroutable":
            self._server.resend(letter.queue, env.revived(message))
            return True
        routing_key = str(envelope["properties"]["delivery_info"].get("routing_key"))
        queues = [each.queue for each in Exchanges(self._server).match(letter.queue, routing_key)]
        for queue in set(filter(None, queues)):
            again = self._server.new_message(QueueSpec(queue), envelope, message.body)
            self._server.client.send(again)
        return any(queues)
