"""The entries of a journal, and what its owner knows of them.

A journal's entries are messages and notes, which name the messages that have been settled. What its
owner still owes is the messages less the notes. A note comes after the messages that it names.
"""

import itertools
import json
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from typing import Literal

from kubemq_celery_common.copies import COPY_TAG, key_of
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message

from . import envelope as env

_NOTE = Format("kombu-settled", 1)
#: How many strays are remembered, in case their share was only late.
_STRAYS = 4096


def entry(message: Message, queue: str, reader: str, page: int) -> Message:
    """Return the journal's copy of a message that a queue's reader has peeked at."""
    copy = env.copy(message)
    copy.tags[env.QUEUE], copy.tags[env.ENTRY] = queue, f"{page}:{reader}/{key_of(message)}"
    return copy


def identity(entry: Message) -> str:
    """Return the name by which notes know an entry. Earlier releases went by its ID."""
    return entry.tags.get(env.ENTRY) or f"{entry.id}/{zlib.crc32(entry.body):x}"


def returned(entry: Message, copy: Message) -> Message:
    """Mark an entry's way back, so that it is dropped if its original never left the queue."""
    if origin := entry.tags.get(env.ENTRY, "").partition(":")[2]:
        copy.tags[COPY_TAG] = origin
    return copy


def note(channel: str, settled: Iterable[str]) -> Message:
    return Message(channel, json.dumps(list(settled)).encode(), metadata=_NOTE.label)


def is_note(entry: Message) -> bool:
    return bool(_NOTE.version_of(entry))


def noted(entries: Iterable[Message]) -> set[str]:
    """Return the identities that the notes among some entries name."""
    settled: set[str] = set()
    for entry in filter(is_note, entries):
        try:
            settled.update(json.loads(entry.body))
        except (RecursionError, TypeError, ValueError):
            continue  # At worst, its messages are delivered again.
    return settled


class Account:
    """An owner's knowledge of its journal. Messages are named by their `identity`.

    A message on the channel that is neither held nor spent is a stray, which no consumer has, and
    which must go back to its queue.
    """

    def __init__(self) -> None:
        #: The size of each message that is on the channel, in about the channel's order.
        self.sizes: dict[str, int] = {}
        #: Those of them that are not settled. The rest are spent.
        self.held: set[str] = set()
        #: The spent ones that no note names yet.
        self.unnoted: set[str] = set()
        #: How much of the channel's bundles and notes each message is.
        self._portions: dict[str, float] = {}
        self._strays: OrderedDict[str, None] = OrderedDict()

    def hold(self, key: str, size: int, bundled: int = 1) -> bool:
        """Enter a message that has been announced. Return False if it is on its way back."""
        if key in self._strays:
            return False
        self.sizes[key] = size
        self.held.add(key)
        self._portions[key] = 1 / bundled
        return True

    def settle(self, key: str) -> None:
        self.sizes.setdefault(key, 0)
        self.held.discard(key)
        self.unnoted.add(key)

    def noted(self, keys: set[str]) -> None:
        self.unnoted -= keys
        for key in keys & self._portions.keys():
            self._portions[key] += 1 / len(keys)

    def forget(self, keys: Iterable[str]) -> None:
        """These have left the channel. If any has not, it is a stray from now on."""
        for key in keys:
            self.sizes.pop(key, None)
            self._portions.pop(key, None)
            self.held.discard(key)

    def state_of(self, key: str) -> Literal["held", "spent", "stray"]:
        return "held" if key in self.held else "spent" if key in self.sizes else "stray"

    def judge(self, key: str) -> Literal["held", "spent", "stray"]:
        """Like `state_of`, but a stray then stays one, even if its share turns up."""
        if (state := self.state_of(key)) == "stray":
            self._strays[key] = None
            if len(self._strays) > _STRAYS:
                self._strays.popitem(last=False)
        return state

    def spent_in_front(self) -> int:
        """Count the spent bundles that are ahead of every held message, and their notes."""
        spent = itertools.takewhile(lambda key: key not in self.held, self.sizes)
        return int(sum(self._portions.get(key, 0) for key in spent) + 1e-6)

    def outweighs_held(self, count: int) -> bool:
        """Whether that many messages are spent, with more bytes than all that is held."""
        return len(self.sizes) - len(self.held) >= count and (
            sum(self.sizes.values()) >= 2 * sum(self.sizes[key] for key in self.held)
        )
