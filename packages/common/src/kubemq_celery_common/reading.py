"""Peeking at a queue channel without knowing how many messages it has.

The server answers a peek for more messages than there are only after a second. So when an answer is
late, we fill the peek up with *pads*: empty messages, which every reader of ours discards.
"""

import secrets

from .client import Client
from .errors import TooLarge
from .formats import Format
from .messages import Message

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

    def __init__(self, client: Client, channel: str, expiration: int = 0) -> None:
        self._client, self.channel, self._expiration = client, channel, expiration
        #: Our pads are numbered from 1. These are the last that was sent, and the last removed.
        self.pads_sent = self.pads_removed = 0
        #: How many messages the last peek asked for.
        self.asked = 0
        self._id = f"{secrets.token_hex(6)}-"
        self._largest = 1

    def peek(self, count: int) -> list[Message]:
        """Return the oldest messages, pads included, in the order that the server gave them.

        It asks for fewer than `count` if the server or the size of the bodies allows no more.
        """
        while True:
            most = min(self._client.most_in_a_read(), _PEEK_BYTES // self._largest)
            self.asked = max(min(count, most), 1)
            try:
                found = self._peek_and_fill(self.asked)
            except TooLarge:
                if self.asked == 1:
                    raise
                count = self.asked // 2
            else:
                self._largest = max([self._largest // 2, 1, *(len(each.body) for each in found)])
                return found

    def number_of(self, message: Message) -> int:
        """Return the number of one of our own pads, or 0 for any other message."""
        return int(message.id.removeprefix(self._id)) if message.id.startswith(self._id) else 0

    def new_pads(self, count: int) -> list[Message]:
        """Return pads for the caller to send."""
        numbers = range(self.pads_sent + 1, self.pads_sent + count + 1)
        self.pads_sent += count
        return [pad(self.channel, f"{self._id}{each}", self._expiration) for each in numbers]

    def _peek_and_fill(self, count: int) -> list[Message]:
        client = self._client
        missing = count - (0 if self._expiration else self.pads_sent - self.pads_removed)
        call = client.start_peek(self.channel, count)
        if missing <= 0 or call.wait(_ROUND_TRIPS * client.round_trip() + count * _PER_MESSAGE):
            return call.messages()
        raise_if_refused = client.start_sending(self.new_pads(missing))
        if len(found := call.messages()) < count:
            raise_if_refused()
        return found
