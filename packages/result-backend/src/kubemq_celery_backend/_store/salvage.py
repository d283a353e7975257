"""Bringing along what a shard's old channels hold, after the shard has moved.

A dead reader offers each message that it holds again now and then, but only to a reader that is
open at that instant: every two seconds if it was a peek, and every two minutes if it was a take. So
the salvager keeps a peek open, and copies whatever it is shown.
"""

import time
from collections.abc import Callable

from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import TooLarge
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad, pad

from .._format.entries import new_id
from .._format.packs import Listing, gaps, listings_in
from .channel import Channel, DeadReader
from .shard import Shard

#: A dead reader that has shown nothing for this many seconds, or two offers, has nothing left.
#: One offer shows only some of what it has, so it is not enough that nothing was new.
QUIET_SECONDS = 250.0
#: In case what has been copied cannot be removed, it ends after this many of those with no news.
_HOPELESS = 15
#: The server prefers a dead reader that has room to us, so we fill it with this many pads.
_FILLERS = 64


def salvage(client: Client, old: Shard, new: Shard, stopping: Callable[[], bool]) -> None:
    """Copy the listings and the entries of a generation that nobody writes to any more."""
    listings: list[Listing] = []

    def adopt(messages: list[Message]) -> None:
        found = [each for message in messages for each in listings_in(message)]
        new.adopt(found)
        listings.extend(found)

    _drain(client, old.index.channel.name, adopt, None, stopping)
    packed = max((each.last for each in listings), default=0)
    _drain(client, old.inbox.name, new.inbox.put, packed + 1, stopping)


def _drain(
    client: Client,
    name: str,
    copy: Callable[[list[Message]], None],
    first: int | None,
    stopping: Callable[[], bool],
) -> None:
    """Copy each message of a channel. From `first` on, its sequence numbers have no gaps."""
    places = {new_id(): place for place in range(_FILLERS)}
    client.send_repeatable(*(pad(name, each) for each in places))
    # Any one of those tells where they begin, which is where the rest ends. They need not all show.
    end = 0
    seen: set[int] = set()
    count = client.most_in_a_read()
    last_shown = last_news = time.monotonic()
    is_hidden = False
    while not stopping():
        quiet_since = min(last_shown, last_news + _HOPELESS * QUIET_SECONDS)
        if time.monotonic() > quiet_since + QUIET_SECONDS:
            return
        try:
            if shown := client.peek(name, count):
                last_shown = time.monotonic()
            # What has been copied would come round again and again, and crowd out the rest.
            if shown and seen.issuperset(each.sequence for each in shown):
                shown = client.take(name, len(shown))
        except TooLarge:
            if count == 1:
                raise
            count //= 2
            continue
        if news := [each for each in shown if each.sequence not in seen]:
            copy([each for each in news if not is_pad(each)])
            seen.update(each.sequence for each in news)
            last_news = time.monotonic()
        end = end or next((e.sequence - places[e.id] for e in shown if e.id in places), 0)
        if end and first and not gaps(((e, e) for e in {*seen, end} if e <= end), first):
            return
        if end and not is_hidden and len(shown) < count:
            try:
                Channel(client, name, expiring=False).steady_head()
            except DeadReader:
                is_hidden = True
            else:
                return
