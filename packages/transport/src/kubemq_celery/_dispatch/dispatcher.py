"""The thread that gives out the messages of every queue whose claim this process holds.

One process reads for all of a queue's consumers, so the queue's rate grows with them. A page goes
through four steps, and the last column is where its messages are if the process dies just then:

    peek   as many as the consumers have credit for          on the queue
    copy   each share to its consumer's journal              on the queue, and perhaps in a journal
    take   them off the queue                                in a journal, and perhaps on the queue
    tell   each consumer, with the bodies                    in a journal

Other threads only post to `_mail`, and read `oldest`. Everything else belongs to this thread.
"""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kubemq_celery_common import ConnectionFailed, KubeMQError, Refused
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import Stranding
from kubemq_celery_common.timings import timings

from .._model import envelope as env
from .._model import journal
from .._model.channels import journal_channel, seat_of
from .._model.credit import Want
from .._model.routing import QueueSpec
from .._registry.claims import Claim, Claims
from .._registry.duty import Duty
from .._store.bundles import bundled
from .._store.queues import Queues
from .._store.readers import QueueReader, close_all
from .takers import Taker, Takers


@dataclass
class _Source:
    """A queue that this process dispatches."""

    queue: QueueSpec
    claim: Claim
    #: By the channels' own names, in the order that they are read.
    readers: dict[str, QueueReader] = field(default_factory=dict)
    not_before: float = 0.0
    #: Since when the oldest message that was seen has waited, or 0 if there is none.
    oldest: float = 0.0


class Dispatcher:
    """`wanted` returns the queues that this process consumes, by their channels."""

    def __init__(
        self, server: Queues, claims: Claims, wanted: Callable[[], Mapping[str, QueueSpec]]
    ) -> None:
        self._server, self._claims, self._wanted = server, claims, wanted
        self._member = claims.member
        self._sources: dict[str, _Source] = {}
        self._takers = Takers(self._member, self._is_busy)
        self._mail: deque[Callable[[], object]] = deque()
        #: The queues that may have something to do, in the order that they get their turns.
        self._active: dict[str, None] = {}
        self._pages = itertools.count()
        self._claims_are_due, self._next_beat = True, 0.0
        self._duty = Duty("dispatcher", self._step)
        self._member.handlers["want"] = self._on_want
        self._member.handlers["returned"] = self._on_returned
        self._member.on_beat.append(self.review)
        self._duty.start()

    def review(self) -> None:
        """From any thread, have it look at which queues it should be dispatching."""
        self._claims_are_due = True
        self._duty.wake()

    def oldest(self) -> dict[str, float]:
        return {channel: source.oldest for channel, source in self._sources.copy().items()}

    def stop(self) -> None:
        self._duty.stop()
        try:
            self._give_up(list(self._sources))
        finally:
            self._takers.answer()

    def _on_want(self, sender: str, fields: Any, _: bytes) -> None:
        self._post(partial(self._take_in, sender, Want(*fields), self._member.heard_until))

    def _on_returned(self, sender: str, channel: str, _: bytes) -> None:
        self._post(partial(self._look_again, channel))

    def _look_again(self, channel: str) -> None:
        """Messages have gone back to a queue's front, and a watch could tell of them too late."""
        if source := self._sources.get(channel):
            for reader in source.readers.values():
                reader.stop_watching()
            self._active[channel] = None

    def _post(self, job: Callable[[], object]) -> None:
        self._mail.append(job)
        self._duty.wake()

    def _read_mail(self) -> None:
        while self._mail:
            self._mail.popleft()()

    def _take_in(self, sender: str, want: Want, heard: float) -> None:
        taker = self._takers.hear(sender, want, heard)
        if taker.room:
            self._active.update(dict.fromkeys(e for e in taker.queues if self._may_serve(e, taker)))

    def _may_serve(self, channel: str, taker: Taker) -> bool:
        return bool(self._is_busy(channel) or (channel in self._sources and taker.mode == "sure"))

    def _is_busy(self, channel: str) -> bool | None:
        """Whether a queue may have messages. None if another process dispatches it."""
        source = self._sources.get(channel)
        if source is None:
            return None
        return not (source.readers and all(each.idle for each in source.readers.values()))

    def _step(self, duty: Duty) -> None:
        if self._member.error:
            return duty.wait()
        if self._claims_are_due:
            self._claims_are_due = False
            self._tend_claims()
        self._read_mail()
        if self._active:
            del self._active[channel := next(iter(self._active))]
            self._serve_or_report(duty, channel)
        self._takers.answer()
        if not (self._active or self._mail):
            duty.wait(timings.beat)

    # Claims

    def _tend_claims(self) -> None:
        wanted = self._wanted()
        self._give_up(
            [
                channel
                for channel, source in self._sources.items()
                if channel not in wanted or source.claim.wanted_by or source.claim.is_lost
            ]
        )
        others = (channel for channel in wanted if channel not in self._sources)
        for channel, claim in self._claims.take(others, self.review).items():
            self._sources[channel] = _Source(wanted[channel], claim)
        is_beat = time.monotonic() >= self._next_beat
        if is_beat:
            self._next_beat = time.monotonic() + timings.beat
            self._takers.forget_silent()
        for channel, source in self._sources.items():
            source.queue = wanted[channel]
            if self._needs_readers(source) or (is_beat and self._is_busy(channel)):
                self._active[channel] = None
            for reader in source.readers.values() if is_beat else ():
                reader.record_pads()

    def _needs_readers(self, source: _Source) -> bool:
        outdated = any(each.is_outdated for each in source.readers.values())
        return outdated or self._server.levels(source.queue) != list(source.readers)

    def _give_up(self, channels: list[str]) -> None:
        heirs: dict[str, list[Claim]] = {}
        for channel in channels:
            source = self._sources.pop(channel)
            close_all(source.readers.values())
            others = (e.address for e in self._takers.of(channel) if e.is_fresh)
            heir = next((each for each in others if each != self._member.address), "")
            heirs.setdefault(heir, []).append(source.claim)
            self._takers.reconsider(channel)
        for heir, claims in heirs.items():
            self._claims.release(claims, to=heir)

    # Pages

    def _serve_or_report(self, duty: Duty, channel: str) -> None:
        source = self._sources.get(channel)
        if not source or source.not_before > time.monotonic():
            return
        try:
            self._serve(channel, source)
        except Refused as error:
            self._member.fail(error)  # The consumer must hear why it gets nothing.
        except Stranding:
            self._active[channel] = None
        except KubeMQError as error:
            duty.report(error)
            source.not_before = time.monotonic() + timings.beat
        self._takers.reconsider(channel)

    def _serve(self, channel: str, source: _Source) -> None:
        """Give out one page. Whatever then has to be waited for makes the queue active again."""
        wake = partial(self._post, partial(self._active.setdefault, channel))
        if any(each.removing for each in source.readers.values()):
            return
        if self._needs_readers(source):
            self._open_readers(source)
        takers = [each for each in self._takers.of(channel) if each.room and each.is_fresh]
        room = min(sum(each.room for each in takers), self._server.settings.max_batch_size)
        sure = [each for each in takers if each.mode == "sure"]
        for reader in source.readers.values():
            reader.finish()
            if not room and (reader.head or (reader.is_behind and source.oldest)):
                return
            # A lower level must wait until each higher one is known to be empty.
            page = reader.peek(room) if sure else []
            page = page or reader.poll(
                room or 1, wake, sure=reader.own_name != channel and not sure
            )
            source.oldest = env.waiting_since(page[0]) if page else 0.0
            if page and room:
                self._read_mail()  # Looking through many levels can take as long as credit lasts.
                self._give_out(channel, reader, page, takers, wake)
            if page:
                return
        for taker in sure:
            self._takers.spend_rest(taker)

    def _open_readers(self, source: _Source) -> None:
        before, name = source.readers, source.queue.name
        close_all(before.pop(each) for each in list(before) if before[each].is_outdated)
        source.readers = {
            each: before.get(each) or QueueReader(self._server, name, each, source.claim.confirm)
            for each in self._server.levels(source.queue)
        }

    def _give_out(
        self,
        channel: str,
        reader: QueueReader,
        page: list[Message],
        takers: list[Taker],
        wake: Callable[[], None],
    ) -> None:
        shares: dict[Taker, list[Message]] = {}
        number = next(self._pages)
        # Whoever has the most room is the least busy. Among equals, it goes by turns.
        line = [(-each.room, each.served, index) for index, each in enumerate(takers)]
        heapq.heapify(line)
        for message in page:
            room, _, index = line[0]
            heapq.heapreplace(line, (room + 1, number, index))
            entry = journal.entry(message, reader.queue, reader.id, number)
            shares.setdefault(takers[index], []).append(entry)
        bundles = [
            (taker, *each)
            for taker, entries in shares.items()
            for each in bundled(journal_channel(seat_of(taker.address)), entries)
        ]
        try:
            self._server.client.send_copies([bundle for _, bundle, _ in bundles])
            # A copy that was stored late may have missed its journal's last sweep.
            if not all(each.is_fresh for each in shares):
                raise ConnectionFailed("A consumer's credit lapsed while its share was on the way")
            reader.remove(page, wake)
        except KubeMQError:
            for taker, entries in shares.items():
                self._member.tell(taker.address, "void", list(map(journal.identity, entries)))
            raise
        for taker, bundle, count in bundles:
            taker.served = number
            self._takers.give(taker, channel, bundle, count, reader.is_behind)
