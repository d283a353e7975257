"""Keeping waiting messages ahead of the server's retention, by moving them to their own tail.

A round moves all that a queue had when the round began, so their order is kept. That moment is in
the registry, so whoever resumes the round stops at the same message.
"""

import itertools

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.copies import moved

from .._model import envelope as env
from .._model.channels import earlier_unreadable_channel, queue_channel
from .._model.records import queue_record
from .._model.routing import QueueSpec
from .._registry.duty import Duty
from .._store.queues import Queues
from .._store.readers import QueueReader, Visitor

#: A queue is renewed once its oldest message has used this share of the retention.
_SHARE = 1 / 3


class Round:
    """While a command moves a queue's messages to their tail, this keeps that on record.

    If the command is killed, the renewer finishes the round, which puts them back in order.
    """

    def __init__(self, server: Queues, queue: str) -> None:
        self._server, self._queue = server, queue

    def __enter__(self) -> None:
        record = self._server.registry.one("renewal", self._queue)
        _, self._oldest, self._began = record.fields if record else (0, 0.0, 0.0)
        _record(self._server, self._queue, self._oldest, self._began or self._server.client.now())

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            _record(self._server, self._queue, self._oldest, self._began)


def _record(server: Queues, queue: str, oldest: float, began: float) -> None:
    server.registry.put(server.registry.successor("renewal", queue, oldest, began))


class Renewer:
    """Used by one duty."""

    def __init__(self, visitor: Visitor) -> None:
        self._visitor, self._server = visitor, visitor.server
        self._client, self._registry = self._server.client, self._server.registry
        self._lifetime = self._server.settings.server_retention * _SHARE

    def run(self, duty: Duty) -> None:
        settings, known = self._server.settings, self._server.known()
        self._move_unreadable([each for each in known if not self._registry.one("renewal", each)])
        for queue in known:
            record = self._registry.one("renewal", queue)
            _, oldest, began = record.fields if record else (0, 0.0, 0.0)
            lifetime = self._lifetime
            if queue == settings.dead_letters:
                lifetime = min(lifetime, settings.dead_letter_lifetime)
            if (began or self._client.now() >= oldest + lifetime) and not duty.stopping:
                try:
                    with self._visitor.levels(QueueSpec(queue)) as readers:
                        self._renew(duty, queue, readers)
                except KubeMQError as error:
                    duty.report(error)

    def _renew(self, duty: Duty, queue: str, readers: list[QueueReader]) -> None:
        record = self._registry.one("renewal", queue)  # It may have changed while we waited.
        began, now = record.fields[2] if record else 0.0, self._client.now()
        oldest = min(self._oldest(reader, now) for reader in readers)
        if not began and now - oldest >= self._lifetime:
            _record(self._server, queue, oldest, began := now)
        for reader in readers if began else ():
            while old := list(itertools.takewhile(lambda e: e.timestamp <= began, reader.peek())):
                if duty.stopping:
                    return
                reader.before_take()
                kept = (each for each in old if not env.is_lapsed_letter(each, now))
                self._server.send(moved(each, reader.own_name) for each in kept)
                reader.remove(old)
        _record(self._server, queue, began or oldest, 0.0)

    def _oldest(self, reader: QueueReader, now: float) -> float:
        """Return the oldest stamp, after dropping the dead letters that have had their time."""
        while page := reader.peek():
            lapsed = list(itertools.takewhile(lambda each: env.is_lapsed_letter(each, now), page))
            if not lapsed:
                return page[0].timestamp
            reader.remove(lapsed)
        return now

    def _move_unreadable(self, queues: list[str]) -> None:
        """Earlier releases kept these dead letters on a channel beside each queue."""
        channels = {earlier_unreadable_channel(queue): queue for queue in queues}
        target = self._server.settings.dead_letters
        for channel, depth in self._client.depths(list(channels)).items():
            if depth.waiting:
                self._registry.put(queue_record(target))
                with self._visitor.channel(channels[channel], channel) as reader:
                    for page in reader.pages():
                        self._server.send(moved(each, queue_channel(target)) for each in page)
