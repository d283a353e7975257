"""Bringing along what a shard's old channels hold, after the shard has moved.

A dead reader offers each message that it holds again now and then, but only to a reader that is
open at that instant: every two seconds if it was a peek, and every two minutes if it was a take. So
the salvager keeps a peek open, and copies whatever it is shown.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Set

from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import TooLarge
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad, pad

from .._format.entries import new_id
from .._format.packs import Listing, gaps, listings_in, marks_in
from .binders import SEARCH_WAIT
from .channel import LARGEST_REPLY, Channel, DeadReader
from .shard import Shard

#: Within this many seconds, a dead reader of either kind offers all that it has.
PERIOD = 125.0
#: In case what has been copied cannot be removed, it ends after this many periods with no news.
_HOPELESS = 30
#: The server prefers a dead reader that has room to us, so we fill it with this many pads.
_FILLERS = 64
#: The ID of a pad by which the server notices that a dead take is full, after which it offers us
#: all of that take's messages, and not half.
_NUDGE = "nudge"


def salvage(client: Client, old: Shard, new: Shard, stopping: Callable[[], bool]) -> None:
    """Copy the listings and the entries of a generation that nobody writes to any more."""
    listings: list[Listing] = []
    marks: list[float] = []

    def adopt(messages: list[Message]) -> None:
        found = [each for message in messages for each in listings_in(message)]
        new.adopt(found)
        listings.extend(found)

    def put(messages: list[Message]) -> None:
        new.inbox.put(messages)
        marks.extend(marks_in(messages))

    _drain(client, old.index.channel.name, adopt, None, stopping)
    packed = max((each.last for each in listings), default=0)
    _drain(client, old.inbox.name, put, packed + 1, stopping)
    if old.index.lacks_a_pack(listings, marks):  # We were not open for any offer of it.
        _drain(client, old.index.channel.name, adopt, None, stopping)


def _drain(
    client: Client,
    name: str,
    copy: Callable[[list[Message]], None],
    first: int | None,
    stopping: Callable[[], bool],
) -> None:
    """Copy each message of a channel. From `first` on, its sequence numbers should have no gaps.

    Where those cannot show that nothing is left, it waits until each message has had two offers.
    """
    places = {new_id(): place for place in range(_FILLERS)}
    client.send_repeatable(*(pad(name, each) for each in places))
    # Any one of those tells where they begin, which is where the rest ends. They need not all show.
    end, is_checked, period = 0, False, PERIOD
    seen: set[int] = set()
    began = last_shown = last_news = time.monotonic()
    for shown, is_short in _offers(client, name, seen):
        if news := [each for each in shown if each.sequence not in seen]:
            copy(news)
            seen.update(each.sequence for each in news)
            if not all(map(is_pad, news)):
                period = PERIOD  # If the channel looked sound, it was not.
        now = time.monotonic()
        last_shown, last_news = now if shown else last_shown, now if news else last_news
        end = end or next((e.sequence - places[e.id] for e in shown if e.id in places), 0)
        if end and first and not gaps(((e, e) for e in {*seen, end} if e <= end), first):
            return
        if end and is_short and not is_checked:
            is_checked = True
            with contextlib.suppress(DeadReader):
                Channel(client, name, expiring=False).steady_head()
                # Slow peeks can agree by chance, so a dead peek still gets its turns to offer.
                began, period = time.monotonic(), min(SEARCH_WAIT, PERIOD)
        # A dead peek shows a part at a time, so it is not enough that nothing was new.
        is_empty = now > min(last_shown + SEARCH_WAIT, last_news + _HOPELESS * PERIOD)
        if stopping() or (is_empty and now > max(began + 2 * period, last_news + period)):
            return


def _offers(client: Client, name: str, seen: Set[int]) -> Iterator[tuple[list[Message], bool]]:
    """Yield what each read shows, and whether there was room for more. `seen` has been copied."""
    count = client.most_in_a_read()
    peek = client.start_peek(name, count, LARGEST_REPLY)
    try:
        while True:
            try:
                shown = peek.messages()
                # What has been copied would come round again and again, and crowd out the rest.
                if shown and all(e.sequence in seen or e.id == _NUDGE for e in shown):
                    shown = client.take(name, len(shown))
            except TooLarge:
                if count == 1:
                    raise
                count, shown = count // 2, []
            if real := [each for each in shown if each.id != _NUDGE]:
                client.send(pad(name, _NUDGE))
            peek = client.start_peek(name, count, LARGEST_REPLY)  # Offers go on while we copy.
            yield real, len(shown) < count
    finally:
        peek.close()
