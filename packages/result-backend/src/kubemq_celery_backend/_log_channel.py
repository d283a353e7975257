"""A log on a channel of its own, read by one process at a time.

A peek could show only 1,024 entries, so the reader takes them all and hands them back.
"""

from dataclasses import replace

from celery.exceptions import ChordError

from kubemq_celery_common import Refused
from kubemq_celery_common.census import Holding
from kubemq_celery_common.client import Client
from kubemq_celery_common.downstream import Downstream
from kubemq_celery_common.messages import Message

from ._chord import GONE
from ._entries import Entry, Kind
from ._survey import Surveyor

#: Seconds for the server to hand over entries that are known to be there.
_READ_WAIT = 10.0
#: The largest log that is read in one reply, which cannot pass 100 MiB.
_WHOLE_BYTES = 96 * 2**20
_PAGE_BYTES = 16 * 2**20


class LogChannel:
    def __init__(self, client: Client, surveyor: Surveyor, channel: str) -> None:
        self._client, self._surveyor, self.channel = client, surveyor, channel

    def append(self, entry: Entry) -> None:
        self._client.send(entry.to_message(self.channel))

    def read(self, at_least: int) -> list[Entry]:
        """Return the whole log, which ends with a new marker, and leave it there."""
        end = Entry(Kind.MARKER)
        self.append(end)
        survey = self._surveyor.survey()
        limit = min(_WHOLE_BYTES, self._client.settings.max_receive_size // 2)
        if survey and (holding := survey.census[self.channel]).size > limit:
            return self._read_in_pages(end, holding, min(_PAGE_BYTES, limit))
        with self._client.downstream() as stream:
            log = self._read_up_to(stream, end, at_least + 1)
            if len(log) < log[-1].sequence:
                # A Get is assigned all that an earlier read left, and hides what it did not ask
                # for. Now we know how many to ask for.
                log = self._read_up_to(stream, end, log[-1].sequence)
        if len(log) < log[-1].sequence:
            raise ChordError(GONE)
        return log

    def _read_up_to(self, stream: Downstream, end: Entry, count: int) -> list[Entry]:
        held = []
        seen: dict[int, Entry] = {}
        last = 0
        while not last:
            held.append(stream.get(self.channel, count, _READ_WAIT))
            if not held[-1].messages:
                raise ChordError(GONE)
            for entry in map(Entry.or_marker, held[-1].messages):
                seen[entry.sequence] = entry
                last = entry.sequence if entry.id == end.id else last
            count = 1
        for transaction in held:
            stream.release(transaction)
        stream.confirm(held[-1])
        return [seen[sequence] for sequence in sorted(seen) if sequence <= last]

    def _read_in_pages(self, end: Entry, holding: Holding, page_bytes: int) -> list[Entry]:
        """A page that is held or handed back would hide the next, so each moves to the tail."""
        if holding.first_sequence > 1:
            raise ChordError(GONE)
        count = max(1, holding.last_sequence * page_bytes // holding.size)
        seen: dict[int, Entry] = {}
        last, left = 0, holding.waiting
        while not last:
            try:
                messages = self._rotate(max(1, min(count, left)))
            except Refused:
                if count == 1:
                    raise
                count //= 2  # These entries are larger than the average.
                continue
            left -= len(messages)
            for message in messages:
                entry = replace(Entry.or_marker(message), sequence=_first_place(message))
                seen[entry.sequence] = entry
                last = entry.sequence if entry.id == end.id else last
        return [seen[sequence] for sequence in sorted(seen) if sequence <= last]

    def _rotate(self, count: int) -> list[Message]:
        """Move the oldest messages to the tail, each with a tag for its first place."""
        with self._client.downstream() as stream:
            page = stream.get(self.channel, count, _READ_WAIT)
            if not page.messages:
                raise ChordError(GONE)
            for message in page.messages:
                message.tags["place"] = str(_first_place(message))
                self._client.send(message)
            stream.ack(page)
            stream.confirm(page)
        return page.messages


def _first_place(message: Message) -> int:
    try:
        return int(message.tags["place"])
    except (KeyError, ValueError):
        return message.sequence
