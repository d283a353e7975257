"""Reading and clearing the dead-letter queue."""

import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.channels import queue_channel
from .._model.journal import identity
from .._model.routing import QueueSpec
from .._publish.exchanges import Exchanges
from .._store.queues import Queues

#: An interrupted requeue repeats at most one page.
_PAGE = 32


class Letter(NamedTuple):
    id: str | None
    task: str | None
    #: For an unroutable message, its exchange.
    queue: str | None
    reason: str | None
    time: str | None

    @classmethod
    def of(cls, message: Message) -> "Letter":
        envelope = env.load(message.body)
        task = env.task_of(envelope) if envelope else {}
        at = min(max(env.number(message, env.DEAD_AT), 0), 2**32)
        return cls(
            str(task["id"]) if "id" in task else None,
            str(task["task"]) if task else None,
            message.tags.get(env.DEAD_FROM),
            message.tags.get(env.DEAD_REASON),
            datetime.fromtimestamp(int(at), timezone.utc).isoformat() if at else None,
        )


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
        letters: dict[str, Letter] = {}
        for page in self._server.pages(self._channel, self._server.size(self._queue)):
            page.move(page.messages, self._channel)
            letters.update((identity(each), Letter.of(each)) for each in page.messages)
        return list(filter(self._chosen, letters.values()))

    def clear(self, requeue: bool, report: Callable[[int, int], None]) -> tuple[int, int]:
        """Requeue or delete the letters. Return how many went, and how many letters are left."""
        total = self._server.size(self._queue)
        cleared = examined = 0
        reported = time.monotonic()
        for page in self._server.pages(self._channel, total, most=_PAGE):
            for message in page.messages:
                letter = Letter.of(message)
                if self._chosen(letter) and (not requeue or self._requeue(letter, message)):
                    page.ack([message])
                    cleared += 1
                else:
                    page.move([message], self._channel)
            examined += len(page.messages)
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
