"""Many journal entries in one message, as the server's work is by the message and not the byte."""

from collections.abc import Iterable, Iterator

from kubemq_celery_common.events import pack, unpack
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message, in_batches

from .._model import envelope as env
from .._model.journal import identity

_BUNDLE = Format("kombu-bundle", 1)
#: Unless it has only one entry, a bundle stays within this many bytes, which any server takes.
_BUNDLE_BYTES = 2**20


def bundled(channel: str, entries: Iterable[Message]) -> Iterator[tuple[Message, int]]:
    """Yield bundles, each with the number of its entries."""
    for part in in_batches(entries, _BUNDLE_BYTES):
        yield Message(channel, pack(part), metadata=_BUNDLE.label), len(part)


def rewritten(channel: str, entries: list[Message]) -> list[Message]:
    """Return the messages with which to move entries to their journal's tail."""
    for entry in entries:
        entry.tags[env.ENTRY] = identity(entry)
    return [bundle for bundle, _ in bundled(channel, entries)]


def entries_in(messages: Iterable[Message]) -> list[Message]:
    """A note, or an earlier release's entry, is a message of its own."""
    return [
        entry
        for message in messages
        for entry in (unpack(message.body) if _BUNDLE.version_of(message) else None) or [message]
    ]
