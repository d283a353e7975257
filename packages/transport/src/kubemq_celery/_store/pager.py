"""Every Get of messages goes through here: one page at a time, settled before the next.

The server strands other messages behind an open transaction, so nobody holds two on a channel.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

from kubemq_celery_common.client import Client
from kubemq_celery_common.downstream import Downstream
from kubemq_celery_common.errors import TimedOut, TooLarge
from kubemq_celery_common.messages import Message, Transaction

#: A page stays within these, if bodies stay as large as they were.
PAGE_MESSAGES, PAGE_BYTES = 256, 8 * 2**20
#: Seconds after which the server takes back a page of a shared channel, so that a frozen process
#: holds up nobody for long. It is doubled for as long as it proves too short.
_HOLD = 3.0


def largest(messages: Iterable[Message]) -> int:
    return max((len(message.body) for message in messages), default=0)


class Page:
    """Messages in an open transaction. Nothing is settled for certain until `confirm` returns."""

    def __init__(self, stream: Downstream, taken: Transaction, asked: int) -> None:
        self._stream, self._taken = stream, taken
        self.messages = taken.messages
        self.asked = asked
        #: How many of the messages have not been settled.
        self.left = len(taken.messages)
        self._finished = False
        self._confirmed = True

    def ack(self, messages: Sequence[Message]) -> None:
        self._stream.ack(self._taken, messages)
        self._count(messages)

    def move(self, messages: Sequence[Message], channel: str) -> None:
        """Have the server copy each message to the tail of a channel, and then remove it."""
        self._stream.move(self._taken, messages, channel)
        self._count(messages)

    def confirm(self) -> None:
        if not self._confirmed:
            self._stream.confirm(self._taken)
            self._confirmed = True

    def finish(self) -> None:
        """Return what was not settled to the head of its channel, and confirm."""
        if self.left and not self._finished:
            self._stream.release(self._taken)
            self._finished, self._confirmed = True, False
        self.confirm()

    def _count(self, messages: Sequence[Message]) -> None:
        self.left -= len(messages)
        self._confirmed = self._confirmed and not messages


class Pager:
    """Used by one thread, which must close it."""

    def __init__(self, client: Client, *, shared: bool, hold: float = _HOLD) -> None:
        self._client = client
        self._shortest_hold = hold
        self._hold = hold if shared else None
        self._most = PAGE_MESSAGES
        self._stream: Downstream | None = None

    def __enter__(self) -> "Pager":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextlib.contextmanager
    def take(self, channel: str, count: int, size: int = 0) -> Iterator[Page]:
        """Take up to `count` messages of about `size` bytes. If fewer are there, it takes 1 s.

        The block's end finishes the page. If the block raises, the server gets back whatever it
        had not settled by then.
        """
        budget = min(PAGE_BYTES, self._client.settings.max_receive_size // 2)
        started = time.monotonic()
        try:
            page = self._get(channel, max(min(count, self._most, budget // max(size, 1)), 1))
            yield page
            page.finish()
        except BaseException as error:
            self.close()
            if self._hold and isinstance(error, TimedOut):
                self._hold, self._most = self._hold * 2, 1
            raise
        self._most = min(self._most * 2, PAGE_MESSAGES)
        if self._hold:
            self._hold = max(self._shortest_hold, self._hold / 2, (time.monotonic() - started) * 2)

    def prepare(self) -> Downstream:
        """Have a stream ready for the next page."""
        if self._stream and (self._stream.worn or self._stream.time_left < (self._hold or 0)):
            self.close()
        # The extra second is how long one stream serves page after page.
        self._stream = self._stream or self._client.downstream(self._hold and self._hold + 1)
        return self._stream

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def _get(self, channel: str, count: int) -> Page:
        while True:
            stream = self.prepare()
            try:
                return Page(stream, stream.get(channel, count), count)
            except TooLarge:
                # Large bodies after small ones can make a reply too large, which ends the stream.
                self.close()
                if count == 1:
                    raise
                count = self._most = max(count // 4, 1)
