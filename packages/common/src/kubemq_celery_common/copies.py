"""Copying messages so that a step which is done twice does not deliver them twice.

A message moves by being copied and then removed, and a process can stall in between, so that
another makes the same copy. Each copy therefore has a tag, ``READER/KEY``, whose key is the same
whoever made it. A reader that has lately removed a message with that key drops the copy. The one
exception is a copy that names this very reader: that is a message coming back, and not its double.
"""

import hashlib
import zlib

from .messages import Message

__all__ = ["COPY_TAG", "key_of", "moved", "tag_after"]

COPY_TAG = "kombu-copy"


def key_of(message: Message) -> str:
    if tag := message.tags.get(COPY_TAG):
        return tag.partition("/")[2]
    # Other producers need not make their IDs unique.
    return f"{message.id[-24:]}.{message.sequence}.{zlib.crc32(message.body):x}"


def tag_after(key: str) -> str:
    """Return the tag for the copy of the message that has this key."""
    return f"/{hashlib.blake2b(key.encode(), digest_size=10).hexdigest()}"


def moved(message: Message, channel: str, key: str = "") -> Message:
    """Return the copy with which to move a stored message to the tail of a channel."""
    tags = {**message.tags, COPY_TAG: tag_after(key or key_of(message))}
    return Message(channel, message.body, tags, message.metadata)
