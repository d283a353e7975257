"""Peeking at a queue channel without knowing how many messages it has.

The server answers a peek for more messages than there are only after a second. So when an answer is
late, we fill the peek up with *pads*: empty messages, which every reader of ours discards.
"""

import secrets
from collections import deque
from collections.abc import Callable

from .client import Client
from .errors import TimedOut, TooLarge
from .formats import Format
from .messages import Message
from .settings import SERVER_MAX_SIZE

__all__ = ["Peeker", "is_pad", "pad"]

_PAD = Format("kombu-filler", 1).label
#: A peek stays within this many bytes, if bodies stay as large as they were.
_PEEK_BYTES = 2 * 2**20
#: An answer is late after this many round trips, and this long for each message.
_ROUND_TRIPS, _PER_MESSAGE = 2, 0.0001


def pad(channel: str, id: str = "", expiration: int = 0) -> Message:
    return Message(channel, b"", metadata=_PAD, id=id, expiration=expiration)


def is_pad(message: Message) -> bool:
    return message.metadata == _PAD


class Peeker:
    """Used by one thread at a time. Its pads stay until they are taken, or for `expiration`."""

    def __init__(
        self, client: Client, channel: str, expiration: int = 0, patience: float = 0.0
    ) -> None:
        self._client, self.channel, self._expiration = client, channel, expiration
        #: Seconds to wait beyond the usual, for a caller who expects the messages to be there.
        self._patience = patience
        #: Our pads are numbered from 1. These are the last that was sent, and the last removed.
        self.pads_sent = self.pads_removed = self._pads_doubted = 0
        #: How many messages the last peek asked for.
        self.asked = 0
        self._id = f"{secrets.token_hex(6)}-"
        #: The largest body of late, and how many bytes a peek's deadline allows for.
        self._largest, self._size = 1, _PEEK_BYTES
        #: The latest sendings of pads, which a slow peek's answer may have overtaken.
        self._sendings: deque[Callable[[float], None]] = deque(maxlen=8)

    def peek(self, count: int, *, fill: bool = True) -> list[Message]:
        """Return the oldest messages, pads included, in the order that the server gave them.

        It asks for fewer than `count` if the server or the size of the bodies allows no more.
        """
        while True:
            most = min(self._client.most_in_a_read(), _PEEK_BYTES // self._largest)
            self.asked = max(min(count, most), 1)
            try:
                found = self._peek(self.asked, fill)
            except TooLarge:
                if self.asked == 1:
                    raise
                count = self.asked // 2
            except TimedOut:
                # The bodies may be far larger than any so far.
                self._largest, self._size = _PEEK_BYTES, min(self._size * 4, SERVER_MAX_SIZE)
                raise
            else:
                self._largest = max([self._largest // 2, 1, *(len(each.body) for each in found)])
                return found

    def number_of(self, message: Message) -> int:
        """Return the number of one of our own pads, or 0 for any other message."""
        return int(message.id.removeprefix(self._id)) if message.id.startswith(self._id) else 0

    def doubt_pads(self) -> None:
        """Stop counting on the pads sent so far to fill a peek."""
        self._pads_doubted = self.pads_sent

    def new_pads(self, count: int) -> list[Message]:
        """Return pads for the caller to send."""
        numbers = range(self.pads_sent + 1, self.pads_sent + count + 1)
        self.pads_sent += count
        return [pad(self.channel, f"{self._id}{each}", self._expiration) for each in numbers]

    def await_pads(self) -> None:
        """Wait until the pads that were sent are on the channel."""
        while self._sendings:
            self._sendings.popleft()(self._client.settings.connection_timeout)

    def _peek(self, count: int, fill: bool) -> list[Message]:
        client = self._client
        if self._expiration:
            self.doubt_pads()
        missing = count - self.pads_sent + max(self.pads_removed, self._pads_doubted)
        call = client.start_peek(self.channel, count, self._size)
        usual = _ROUND_TRIPS * client.round_trip() + count * _PER_MESSAGE
        if missing <= 0 or not fill or call.wait(usual + self._patience):
            return call.messages()
        self._sendings.append(raise_if_refused := client.start_sending(self.new_pads(missing)))
        if len(found := call.messages()) < count:
            raise_if_refused(0)
        return found
