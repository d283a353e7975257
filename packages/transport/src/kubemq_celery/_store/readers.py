"""Reading a queue's channel under a claim, and what the registry must know of that."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Depth
from kubemq_celery_common.reader import Reader

from .._model.channels import queue_channel, rungs, stand_in_channel
from .._model.records import Record
from .._model.routing import QueueSpec
from .._model.salvage import Progress
from .._registry.claims import Claims
from .._registry.member import Member
from .._registry.registry import Registry
from .queues import Queues

logger = logging.getLogger(__name__)

LOSS_REMEDY = (
    "They outlasted its STORE_MAX_RETENTION or STORE_MAX_PURGE_INACTIVE, with no process running "
    "to renew them or with server_retention set too high. Or the queue passed STORE_MAX_MESSAGES "
    "or STORE_MAX_QUEUE_SIZE: unset those. Or another kind of client took them."
)
_UNKNOWN = -1


def describe_loss(loss: Record) -> str:
    count, is_at_most = loss.fields
    return f"{'up to ' if is_at_most else ''}{count} unread message(s) of {loss.subject!r}"


def current_channel(registry: Registry, channel: str) -> str:
    """Return the channel to read. Unlike a producer, a reader must be certain of it."""
    forward = registry.one("forward", channel)
    return str(forward.fields[1]) if forward else channel


def retirement(registry: Registry, reader: Reader, queue: str, own_name: str) -> Record:
    """Return the record that leaves a reader's channel to the salvager."""
    before = registry.one("retired", reader.channel)
    progress = Progress.load(before.fields[3]) if before else Progress()
    progress.add(reader.handled, reader.client.now())
    progress.spent = reader.pads + len(reader.handled)
    fields = queue, own_name, progress.dump()
    return registry.successor("retired", reader.channel, *fields, lasting=True)


class QueueReader(Reader):
    """A reader of one of a queue's channels. `confirm` raises unless it has the right to."""

    def __init__(
        self, server: Queues, queue: str, channel: str, confirm: Callable[[], None]
    ) -> None:
        self._registry, self._confirm = server.registry, confirm
        self.queue, self.own_name = queue, channel
        super().__init__(server.client, current_channel(self._registry, channel))
        # A temporary queue's records would stay for good.
        self._is_recorded = bool(self._registry.find("queue", queue))
        self._recorded_pads, self._position_is_a_guess = 0, False
        if self._is_recorded:
            self._resume()

    @property
    def is_outdated(self) -> bool:
        return current_channel(self._registry, self.own_name) != self.channel

    def before_take(self) -> None:
        self._confirm()
        if self.pads < self._recorded_pads:
            self._record(_UNKNOWN)

    def on_gap(self, count: int) -> None:
        self._confirm()  # They may have gone to a reader that took over from this one.
        is_at_most = self._position_is_a_guess or self.inherited_pads > 0
        loss = Record("loss", self.own_name, (count, is_at_most))
        self._position_is_a_guess, self.inherited_pads = False, max(self.inherited_pads - count, 0)
        logger.warning("KubeMQ deleted %s. %s", describe_loss(loss), LOSS_REMEDY)
        # A queue that goes on overflowing must not fill the registry.
        known = [each.fields[0] for each in self._registry.find("loss", self.own_name)]
        if count >= 2 * max(known, default=0):
            self._registry.offer(loss)

    def on_stranding(self) -> None:
        registry = self._registry
        forward = registry.successor("forward", self.own_name, lasting=True)
        stand_in = stand_in_channel(self.own_name, forward.fields[0])
        registry.put(
            retirement(registry, self, self.queue, self.own_name),
            forward._replace(fields=(forward.fields[0], stand_in)),
        )
        logger.warning(
            "Another reader, probably one that a crash of the server left, hides messages of %r. "
            "They are being moved to %r, and a few may be minutes late.",
            self.channel,
            stand_in,
        )

    def record_pads(self) -> None:
        """Let counts allow for pads that wait behind a backlog."""
        if self._is_recorded and self.pads != self._recorded_pads:
            self._record(_UNKNOWN)

    def close(self) -> None:
        super().close()
        if self._is_recorded:
            self._confirm()
            self._record(_UNKNOWN if self.position is None else self.position)

    def _resume(self) -> None:
        """Start where the last reader stopped, so that whatever has gone since shows as a gap."""
        record = self._registry.one("position", self.channel)
        _, position, self.inherited_pads = record.fields if record else (0, _UNKNOWN, 0)
        if position != _UNKNOWN:
            self.position = position
        elif self.client.numbers_its_queues():
            self._ask_for_losses()
        elif not record:
            # It is a new channel, unless its record went with all else that the server deleted.
            self.position, self._position_is_a_guess = 0, True
        self._record(_UNKNOWN)  # In case this reader dies.

    def _ask_for_losses(self) -> None:
        """The community server counts what it has deleted, but only until the next read."""
        if (depth := self.client.depths([self.channel]).get(self.channel)) == Depth(0):
            self.add_pad()  # It leaves out a channel whose messages have all aged out.
            depth = self.client.depths([self.channel]).get(self.channel)
        if depth and depth.dropped:
            self.on_gap(depth.dropped)

    def _record(self, position: int) -> None:
        """Counts subtract these pads even after this reader has died, so they must all be there."""
        registry, pads = self._registry, self.pads
        if pads:
            self.await_pads()
        registry.offer(registry.successor("position", self.channel, position, pads, lasting=True))
        self._recorded_pads = pads


def close_all(readers: Iterable[Reader]) -> None:
    """A reader that fails to close leaves only a doubt, which the next one clears up."""
    for reader in readers:
        with contextlib.suppress(KubeMQError):
            reader.close()


class Visitor:
    """Reads channels from outside their consumers, by borrowing their claims."""

    def __init__(self, server: Queues, claims: Claims, stopping: Callable[[], bool] = bool):
        self.server, self.claims, self._stopping = server, claims, stopping

    @contextlib.contextmanager
    def levels(self, queue: QueueSpec) -> Iterator[list[QueueReader]]:
        """Yield readers of the channels on which a queue's messages wait, the first read first."""
        with self._open(queue.name, queue_channel(queue.name), self.server.levels(queue)) as found:
            yield found

    @contextlib.contextmanager
    def channel(self, queue: str, channel: str) -> Iterator[QueueReader]:
        """Each rung has a claim of its own, and a queue's levels have one between them."""
        subject = channel if channel in rungs(queue) else queue_channel(queue)
        with self._open(queue, subject, [channel]) as (reader,):
            yield reader

    def purge(self, queue: QueueSpec) -> int:
        """Remove the waiting messages, and the scheduled ones that are on the ladder.

        The server's own purge takes a second, and also removes what is sent meanwhile.
        """
        removed = 0
        for channel in [*self.server.rungs(queue.name), *self.server.levels(queue)]:
            with self.channel(queue.name, channel) as reader:
                for page in reader.pages():
                    removed += len(page)
                    for message in page:
                        self.server.dropped(message)
        return removed

    @contextlib.contextmanager
    def _open(self, queue: str, subject: str, channels: list[str]) -> Iterator[list[QueueReader]]:
        with self.claims.borrow(subject, self._stopping) as claim:
            readers = [QueueReader(self.server, queue, each, claim.confirm) for each in channels]
            try:
                yield readers
                for reader in readers:
                    reader.finish()
            finally:
                close_all(readers)


@contextlib.contextmanager
def visit(server: Queues) -> Iterator[Visitor]:
    """Take a seat for the length of the block."""
    member = Member(server.client, server.registry)
    try:
        yield Visitor(server, Claims(member))
    finally:
        with contextlib.suppress(KubeMQError):  # A rescuer frees the seat instead.
            member.leave(clear=True)
