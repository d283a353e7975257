"""One Kombu channel's receiving from stored queues. It owns the threads that do it, and joins them.

Any thread may settle a delivery. All else belongs to the connection's thread.

After a failure it takes nothing more, and leaves its lease for another consumer to recover.
"""

import logging
import os
from collections.abc import Callable
from functools import partial

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.errors import as_connection_error

from .._model import envelope as env
from .._model.routing import QueueSpec
from .._model.window import Window
from .._store.journal import Journal
from .._store.lease import Lease
from .._store.queues import Queues
from .._store.walk import walk
from .deliveries import Deliveries, Delivery
from .holder import LeaseHolder
from .intake import Intake
from .keeper import Keeper
from .reader import Reader

logger = logging.getLogger(__name__)

#: The most that a new consumer of a queue with priorities waits for its first messages.
_FIRST_MESSAGES = 1.0


class Receiver:
    def __init__(self, queues: Queues, prefetch: int, wake: Callable[[], None]) -> None:
        self._queues, self._wake = queues, wake
        self._pid = os.getpid()
        self.error: ConnectionFailed | None = None
        self._closed = False
        self._server = queues.client.ping()
        self._consumed: dict[str, QueueSpec] = {}
        self.deliveries = Deliveries(Window(queues.settings.max_batch_size, prefetch), wake)
        self._intake = Intake(queues, self.deliveries)
        self._keeper = Keeper(queues, self.deliveries, self._journal_of, self.fail)
        self._reader = Reader(
            queues, self.deliveries, self._intake, self._server.started, self.fail
        )

    @property
    def lease_id(self) -> str:
        return self._intake.holder.lease.id if self._intake.holder else ""

    def consume(self, queue: QueueSpec, acks: bool) -> None:
        self._prepare(journaled=acks)
        if acks and not self._consumed:
            self._intake.journal(queue)  # Its records show others that there is a consumer.
        if not queue.temporary:
            queue = self._queues.with_priorities(queue, wait=False)
        self._consumed[queue.name] = queue
        self.deliveries.resume(queue)
        caught_up = self._reader.read(queue, acks)
        if queue.max_priority:
            caught_up.wait(_FIRST_MESSAGES)

    def cancel(self, queue: str) -> None:
        """What has arrived waits a moment, in order, in case the consumer resumes."""
        self._consumed.pop(queue, None)
        self.deliveries.pause(queue)
        self._reader.cancel(queue)

    def follow_priorities(self) -> None:
        """From any thread, read the levels that a producer has declared and we did not."""
        for name, before in self._consumed.copy().items():
            if (queue := self._queues.with_priorities(before, wait=False)) != before:
                self._consumed[name] = queue
                self._reader.widen(queue)

    def idle_since(self) -> dict[str, float | None]:
        """From any thread, tell since when each channel has shown no message, if it is idle."""
        return self._reader.idle_since()

    def next_delivery(self) -> Delivery | None:
        self.raise_if_failed()
        return self.deliveries.next()

    def get(self, queue: QueueSpec, acks: bool) -> Delivery | None:
        """Take one message, if there is any."""
        self._prepare(journaled := acks and not queue.temporary)
        if parked := self.deliveries.next_parked(queue.name):
            return parked
        for channel, waiting in self._queues.ready_channels(queue).items():
            journal = self._intake.journal(queue) if journaled else None
            admit = partial(self._intake.admit, queue, journal=journal, for_consumers=False)
            for found in walk(self._queues.client, channel, waiting, admit, most=1):
                if found:
                    return found[0]
        return None

    def ack(self, delivery: Delivery) -> None:
        # Even after a failure, the note may be in time to spare the task a second run.
        self.deliveries.settle(delivery)
        if delivery.key:
            self.raise_if_failed()

    def reject(self, delivery: Delivery, requeue: bool) -> None:
        queues, queue, message = self._queues, delivery.queue, delivery.message
        self.raise_if_failed()
        again = env.redelivery(message, failed=True)
        try:
            if not requeue:
                queues.dead_letter(queue.name, message, "rejected")
            elif queues.settings.failed_too_often(queue, again):
                queues.dead_letter(queue.name, again, "max_receive_count")
            else:
                queues.resend(queue.name, again)
        except KubeMQError as error:
            # Celery only logs a failed reject. Starting afresh gets the message delivered again.
            self.fail(error)
            raise
        self.deliveries.settle(delivery)

    def fail(self, error: Exception) -> None:
        """From any thread. A worker outlives a connection error, and a refusal may pass."""
        self.error = self.error or as_connection_error(error)
        self._wake()

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    def close(self) -> None:
        """Hand everything back. The lease ends only if its journals are then known to be empty."""
        if self._closed or self._pid != os.getpid():
            return
        self._closed = True
        self._reader.stop()
        self._keeper.stop()
        holder = self._intake.holder
        try:
            if self.error:
                # Another consumer may be recovering the journals by now, so leave them alone.
                self._keeper.write_notes()
                self._keeper.hand_back(e for e in self.deliveries.remaining() if not e.key)
            elif self._keeper.clear() and holder:
                holder.stop()
                holder.lease.end()
        except KubeMQError as error:
            level = logging.DEBUG if self.error else logging.WARNING
            logger.log(level, "Leaving unsettled messages to be recovered: %s", error)
        finally:
            if holder:
                holder.stop()
                holder.lease.let_go()
            self.error = self.error or ConnectionFailed("The channel is closed")

    def _prepare(self, journaled: bool) -> None:
        self.raise_if_failed()
        if journaled and not self._intake.holder:
            lease = Lease(self._queues.client, self._queues.registry, self._server)
            self._intake.holder = LeaseHolder(lease, self.fail)

    def _journal_of(self, queue: str) -> Journal:
        return Journal(self._queues.client, queue, self.lease_id)
