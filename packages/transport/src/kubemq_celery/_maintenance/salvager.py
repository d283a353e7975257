"""Getting the messages out of a channel that has a dead reader.

After a crash the server can restore a peek or take that was open, as a reader that nobody owns. It
keeps a few messages, and inherits all that any later peek shows. Every so often it offers them
again, but only to a reader that is waiting at that instant. So a salvage keeps a peek open, and
copies each message the first time that it sees it. Here a peek moves on, with no take.

Other clients go on sending to a queue's own channel, so that is salvaged until its dead reader has
gone, as after `celery kubemq repair`. The queue then returns to it.
"""

import logging
import random
import time

from kubemq_celery_common.copies import moved
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import Reader, Stranding, put_back
from kubemq_celery_common.reading import Peeker, is_pad
from kubemq_celery_common.timings import timings

from .._journal.replay import Returner
from .._model import journal
from .._model.channels import is_replies_channel
from .._model.records import Record
from .._model.salvage import Progress
from .._registry.claims import Claim
from .._registry.duty import Duty
from .._store.bundles import entries_in
from .._store.readers import Visitor, current_channel

logger = logging.getLogger(__name__)

_MOST = 1024
#: A dead reader offers again after 0.1 s what it has just inherited. If nobody is waiting then, it
#: puts that off for a whole period. A pause of varying length lets other messages come first.
_PAUSE = 0.15, 1.15
#: A salvage is over after this many of a dead take's periods with nothing new, or this many if
#: some message may be missing.
_QUIET_PERIODS, _HOPELESS_PERIODS = 3, 30


def salvage_claim(channel: str) -> str:
    return f"kombu.salvage.{channel}"


class Salvage:
    """One channel's salvage. It belongs to one duty, which holds the channel's claim."""

    def __init__(self, visitor: Visitor, record: Record, claim: Claim) -> None:
        self._visitor, self._server, self._claim = visitor, visitor.server, claim
        self._client, self._registry = self._server.client, self._server.registry
        self._channel = record.subject
        #: A journal has no channel that stands in for it.
        _, self._queue, self._own_name, progress = record.fields
        #: Only a queue's own channels get messages from processes that know of no forward.
        self._is_own_name = self._channel == self._own_name
        self._is_own_name &= not is_replies_channel(self._channel)
        self._progress = Progress.load(progress)
        self._peeker = Peeker(self._client, self._channel)
        self._returner = Returner(self._server, self._queue)
        self._began = self._found_at = self._checked_at = time.monotonic()
        self._last_page: list[int] = []
        self._repeats = 0
        self.is_over = False

    def copy_what_shows(self, duty: Duty) -> list[Message]:
        """Peek for as long as that shows full pages of new messages, and return the last page."""
        unsent: dict[int, Message] = {}
        while True:
            page = self._peeker.peek(_MOST, fill=False)
            new = {e.sequence: e for e in page if self._progress.is_new(e)}
            has_more = len(new.keys() - unsent.keys()) == self._peeker.asked and not duty.stopping
            unsent |= new
            # A journal's notes come after its messages.
            if self._own_name or not has_more:
                self._copy([unsent.pop(each) for each in sorted(unsent)])
            if not has_more:
                return page

    def step(self, duty: Duty) -> None:
        if self.is_over:
            return duty.wait()
        found_before = self._found_at
        page, now = self.copy_what_shows(duty), time.monotonic()
        sequences, quiet = [each.sequence for each in page], now - self._found_at
        self._repeats = self._repeats + 1 if page and sequences == self._last_page else 0
        self._last_page = sequences
        # Nothing tells whether a journal's oldest entry has shown, and an offer shows only some.
        may_lack = self._progress.missing or not self._own_name
        periods = _HOPELESS_PERIODS if may_lack else _QUIET_PERIODS
        # A take would remove a message that is still to be found, so it waits until none can be.
        is_complete = now - self._began > timings.dead_take and not self._progress.missing
        may_take = quiet > (timings.rounds if is_complete else timings.dead_take)
        if not self._is_own_name and quiet > periods * timings.dead_take:
            self._end()
        elif self._repeats > 1 or now - self._checked_at > 6 * timings.again:
            self._read_if_sound()
        elif page and self._found_at == found_before and may_take and self._own_name:
            self._take(len(page))
        elif page:
            duty.sleep(random.uniform(*_PAUSE))

    def _copy(self, messages: list[Message]) -> None:
        if not messages:
            return
        self._claim.confirm()
        if real := [each for each in messages if not is_pad(each)]:
            self._found_at = time.monotonic()
        if self._own_name:
            self._server.send(moved(each, self._own_name) for each in real)
        else:
            self._returner.settled |= journal.noted(real)
            if self._returner.send(entries_in(real)):
                raise next(iter(self._returner.refusals.values()))
        until = max(each.timestamp for each in messages)
        self._progress.spent += len(real)
        self._progress.add((each.sequence for each in messages), until)
        self._save(lasting=True)

    def _save(self, *, lasting: bool) -> None:
        fields = self._queue, self._own_name, self._progress.dump()
        self._registry.put(
            self._registry.successor("retired", self._channel, *fields, lasting=lasting)
        )

    def _take(self, count: int) -> None:
        """Remove messages that have been copied, so that they stop coming round."""
        self._claim.confirm()
        take = self._client.start_take(self._channel, count, lambda: None)
        take.wait(1 + self._client.settings.connection_timeout)
        target = current_channel(self._registry, self._own_name)
        put_back(self._client, take, self._progress.is_new, target)
        if take.done and (taken := take.messages()):
            self._progress.add((e.sequence for e in taken), max(e.timestamp for e in taken))
            self._progress.spent -= len(taken)
            self._save(lasting=True)

    def _read_if_sound(self) -> None:
        """If the dead reader has gone, peeks no longer move on, and the channel reads as usual."""
        reader = Reader(self._client, self._channel)
        try:
            for page in reader.pages():
                self._copy(list(filter(self._progress.is_new, page)))
                self._claim.confirm()
        except Stranding:
            self._progress.spent += reader.pads
            return self._save(lasting=True)
        finally:
            self._repeats, self._checked_at = 0, time.monotonic()
            reader.close()
        self._progress.close_gaps()
        if self._is_own_name:
            self._bring_back()

    def _bring_back(self) -> None:
        registry = self._registry
        with (
            self._visitor.channel(self._queue, self._own_name) as reader,
            self._visitor.claims.borrow(salvage_claim(reader.channel)),
        ):
            fields = self._queue, self._own_name, Progress().dump()
            registry.put(
                registry.successor("retired", reader.channel, *fields, lasting=True),
                registry.successor("forward", self._own_name, self._own_name, lasting=True),
                registry.successor("position", self._own_name, -1, 0, lasting=True),
            )
            self._end()
            for page in reader.pages():
                self._server.send(moved(each, self._own_name) for each in page)
        logger.warning(
            "No reader hides messages of %r any more, so it is in use again.", self._channel
        )

    def _end(self) -> None:
        """The record stays for a retention, as what was copied may still be on the channel."""
        self._save(lasting=False)
        self.is_over = True
