"""Finding consumers that have died, and returning their messages to the queues.

A consumer is dead when the server has let go of its lock. A server crash can leave a lock held by
nobody, so where a crash is possible we also ask the server whether the owner is connected. No
clock or setting decides: those only say when to ask.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from kubemq_celery_common import KubeMQError, Refused
from kubemq_celery_common.messages import Message

from .._model.channels import journal_channel, lock_channel
from .._model.records import Record
from .._store.journal import Journal
from .._store.lease import GRACE
from .._store.pager import Pager
from .._store.queues import Queues
from .duty import Duty
from .replay import Replay

#: Each consumer watches this many others, so the cost does not grow with the fleet.
_NEIGHBOURS = 3
#: A lease that is doubted in vain, or a journal that cannot be emptied, is left for this long.
_AGAIN_AFTER = 10.0


class Recovery:
    """Used by one duty."""

    def __init__(self, queues: Queues, own_lease: Callable[[], str]) -> None:
        self._queues, self._own_lease = queues, own_lease
        self._client, self._registry = queues.client, queues.registry
        self._server = self._client.ping()
        self._replay = Replay(queues)
        self._lost_since: dict[str, float] = {}
        self._not_before: dict[str, float] = {}
        self._look_at_all = True

    @property
    def in_doubt(self) -> bool:
        """Whether the last look left a lease that seems lost, and is still to be tried."""
        return bool(self._lost_since.keys() - self._not_before.keys())

    def look(self, duty: Duty) -> None:
        own, now = self._own_lease(), time.monotonic()
        leases: dict[str, dict[Record, float]] = {}
        for record, written in self._registry.all("lease", wait=False).items():
            leases.setdefault(record.subject, {})[record] = written
        self._not_before = {lease: at for lease, at in self._not_before.items() if at > now}
        ring = sorted(leases.keys() - {own}, key=lambda lease: (lease < own, lease))
        watched = ring if self._look_at_all else ring[:_NEIGHBOURS]
        peeks = {lease: self._client.watch(lock_channel(lease), 1, duty.wake) for lease in watched}
        duty.finish(peeks.values())
        free, void = set(), set()
        for lease, peek in peeks.items():
            try:
                if peek.result():
                    free.add(lease)
                elif not duty.stopping and self._is_void(leases[lease]):
                    void.add(lease)
            except Refused as error:
                duty.report(error)

        now = time.monotonic()
        self._lost_since = {lease: self._lost_since.get(lease, now) for lease in free | void}
        self._look_at_all = bool(self._lost_since)
        for lease, since in self._lost_since.items():
            if now - since >= GRACE and lease not in self._not_before and not duty.stopping:
                try:
                    self._recover(duty, lease, list(leases[lease]), stranded=lease in void)
                except KubeMQError as error:
                    duty.report(error)
        duty.sleep(GRACE / 2)

    def _is_void(self, records: dict[Record, float]) -> bool:
        """Whether a lease has ended although its lock is not to be had."""
        record, written = max(records.items(), key=lambda item: item[1])
        lease, (_, host, started) = record.subject, record.fields
        elsewhere = (host, started) != (self._server.host, self._server.started)
        unrenewed = time.time() - written > self._client.settings.server_retention / 2
        if lease in self._not_before or not (elsewhere or unrenewed):
            return False
        presence = self._registry.find("presence", lease)
        # A server that lets two clients share an ID would call our own one gone too.
        if presence and not self._client.evict(self._registry.follower().client_id):
            void = self._client.evict(presence[0].fields[0])
        else:  # Release 0.1 gives no presence.
            restarted = host == self._server.host and started < self._server.started
            void = restarted or not self._queues.survey([lock_channel(lease)])
        if not void:
            self._not_before[lease] = time.monotonic() + _AGAIN_AFTER
        return void

    def _recover(self, duty: Duty, lease: str, records: list[Record], stranded: bool) -> None:
        crashed = not stranded and records[0].fields[2] == self._server.started
        with self._lock(lease, stranded) as end:
            if not end:
                return
            # Another consumer may have finished just before we got the lock.
            self._registry.catch_up()
            records = self._registry.find("lease", lease)
            found = self._queues.survey(journal_channel(each.fields[0], lease) for each in records)
            emptied = []
            with Pager(self._client, shared=False) as pager:
                for record in records:
                    journal = Journal(self._client, record.fields[0], lease)
                    depth = found.get(journal.channel, 0)
                    if depth == 0 or self._replay.run(duty, pager, journal, depth, crashed):
                        emptied.append(record)
            # A crash can strand a journal's entries too. They come back with a repair.
            left = self._queues.survey(journal_channel(each.fields[0], lease) for each in emptied)
            emptied = [e for e in emptied if not left.get(journal_channel(e.fields[0], lease))]
            if len(emptied) < len(records):
                self._registry.remove(*emptied)
                self._not_before[lease] = time.monotonic() + _AGAIN_AFTER
                return
            self._registry.remove(*emptied, *self._registry.find("presence", lease))
            end()
        for channel in (
            *(journal_channel(e.fields[0], lease) for e in emptied),
            lock_channel(lease),
        ):
            self._client.delete_channel(channel)

    @contextlib.contextmanager
    def _lock(self, lease: str, stranded: bool) -> Iterator[Callable[[], None] | None]:
        """Yield a call that ends the lease, or None if another consumer is recovering it."""
        channel = lock_channel(f"{lease}.{self._server.started}" if stranded else lease)
        if stranded and not self._queues.survey([channel]).get(channel):
            self._client.send(Message(channel, lease.encode()))
        with self._client.downstream() as stream:
            lock = stream.get(channel)

            def end() -> None:
                stream.ack(lock)
                stream.confirm(lock)

            # If several consumers each sent a stand-in for a stranded lock, only the first counts.
            if lock.messages and stranded and lock.messages[0].sequence > 1:
                end()
                yield None
            else:
                yield end if lock.messages else None
