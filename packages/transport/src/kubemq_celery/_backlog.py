"""How many messages to ask for, and when. No I/O.

A Get for more messages than there are waits a full second, so we ask for one unless the server
has told us of more. Asking makes it scan every channel, so we do that only after a run of quick
Gets, and less often each time that it proves fruitless or slow.

Settling a message makes the server assign the next one to the same transaction. If another is
open as that one closes, the message is *passed over*: it goes to the next Get that finds no other
open, or else waits until the channel has nothing newer. Then it is offered only
every 100 ms. So readers keep their Gets further apart while many messages are passed over.

Those passed over to a Get count towards what it asked for, so they can *starve* it. Each
transaction that closes then adds to them and puts the offer off again, for the second that the Get
lasts. So readers that see them pile up, and get none of them, keep quiet until the offer is made.

An offer ends all waiting Gets together. If their readers then stay away for different times, the
first finds no other open and gets the rest at once. A reader that is given a filler stays away
too: it was meant for a Get that has run short, and the server prefers Gets that hold nothing.
"""

import math
import random
from collections.abc import Sequence

from kubemq_celery_common.messages import Depth, Message

#: A reply stays near this size, well below the server's limit, if bodies stay as they were.
BATCH_BYTES = 8 * 2**20

#: A Get within this time did not have to wait. What we knew longer ago may be out of date.
_QUICK = 0.05
_FIRST_RUN, _LONGEST_RUN = 2, 64
#: On a shared queue we ask for this fraction of what is left, as others are taking it too.
_SHARE = 3
_SHARED_FOR = 10.0

_MOST_PASSED_OVER = 64
_RESURVEY_AFTER = 0.1
_LEAST_SPACING, _MOST_SPACING = 0.002, 0.02

#: Growth between surveys that suggests a starved Get.
_PILING_UP = 16
#: More than this are passed over only if Gets always overlap, and keeping quiet does not cure that.
_BEYOND_SAVING = 1024
#: Time for the other readers to survey too, and then for the server's offer.
_QUIET = 0.25
#: The ranges of those times. The second outlasts the wait for an offer.
_AFTER_OFFER, _AFTER_FILLER = (0.005, 0.06), (0.11, 0.15)


def fitting(messages: Sequence[Message]) -> int:
    """Return how many messages like these fit in one reply."""
    return max(BATCH_BYTES // max(1, *(len(message.body) for message in messages)), 1)


class Backlog:
    """What one reader knows of a channel. Times are from a monotonic clock."""

    def __init__(self) -> None:
        #: Messages known to be waiting.
        self.left = 0
        #: The mean pause to make before a Get.
        self.spacing = 0.0
        #: How long to keep quiet after the last survey or Get.
        self.quiet = 0.0
        #: How many messages like the last ones fit in a reply.
        self.fitting = 1
        self._end = self._seen = self._passed_over = 0
        self._run, self._run_wanted = 0, _FIRST_RUN
        self._learnt_at = self._shared_until = self._survey_after = self._resurvey_after = 0.0
        self._make_way_after, self._survey_cost = 0.0, math.inf
        self._got_passed_over = self._got_older = False

    def is_shared(self, now: float) -> bool:
        return now < self._shared_until

    def batch_size(self, now: float) -> int:
        if now - self._learnt_at > _QUICK:
            return 1
        share = self.left // _SHARE if self.is_shared(now) else self.left
        return max(min(share, self.fitting), 1)

    def wants_survey(self, now: float) -> bool:
        if self.left:
            return self.is_shared(now) and now >= self._resurvey_after
        if self._got_passed_over:
            return True
        return self._run >= self._run_wanted and now >= self._survey_after

    def surveyed(self, depth: Depth | None, started: float, now: float) -> None:
        self.left, self._end = depth or (0, 0)
        fruitful = self.left > 1
        self._run, self._got_passed_over = 0, False
        self._run_wanted = _FIRST_RUN if fruitful else min(self._run_wanted * 2, _LONGEST_RUN)
        self._survey_after = now + (now - started) * (2 if fruitful else 50)
        # One slow answer may be our own thread's wait, not the server's work.
        self._survey_cost = min(now - started, self._survey_cost * 2)
        self._resurvey_after = now + max(_RESURVEY_AFTER, self._survey_cost * 20)
        self._learnt_at = now
        # With nothing newer left, the server offers those passed over to the Gets that wait.
        newer = self._end - self._seen
        passed_over = max(self.left - newer, 0) if newer else 0
        piling_up = passed_over - self._passed_over > _PILING_UP and not self._got_older
        starved = piling_up and _MOST_PASSED_OVER < passed_over <= _BEYOND_SAVING
        self.quiet = _QUIET if starved else 0.0
        self._passed_over, self._got_older = passed_over, False
        if passed_over > _MOST_PASSED_OVER:
            self.spacing = min(max(self.spacing * 1.5, _LEAST_SPACING), _MOST_SPACING)
        else:
            self.spacing = self.spacing / 1.5 if self.spacing >= _LEAST_SPACING else 0.0

    def saw_one(self) -> None:
        self.left = max(self.left, 1)

    def gave_back(self, messages: Sequence[Message]) -> None:
        self.left += len(messages)
        self._seen = min(message.sequence for message in messages) - 1

    def met_filler(self, now: float) -> None:
        """After `took`, report a filler that came to a Get which needed none."""
        # Spare fillers come one after another, with real messages waiting behind them.
        if now >= self._make_way_after:
            self.quiet = random.uniform(*_AFTER_FILLER)
            self._make_way_after = now + 2 * self.quiet

    def took(self, messages: Sequence[Message], started: float, now: float) -> None:
        if now - started < _QUICK and messages:
            self._run += 1
        else:
            self._run, self._run_wanted = 0, _FIRST_RUN
        if not messages:
            self.left, self.spacing, self.quiet = 0, 0.0, 0.0
            return
        last = max(message.sequence for message in messages)
        if self._seen and last != self._seen + len(messages):
            self._shared_until = now + _SHARED_FOR
        self._got_passed_over = now - started >= _QUICK and last < max(self._seen, self._end)
        self.quiet = random.uniform(*_AFTER_OFFER) if self._got_passed_over else 0.0
        self._got_older |= any(message.sequence < self._seen for message in messages)
        self._seen = max(self._seen, last)
        self.left = max(min(self.left - len(messages), self._end - self._seen), 0)
        self.fitting = fitting(messages)
        self._learnt_at = now
