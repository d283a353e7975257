"""Channel names and client IDs.

These mappings decide where stored messages are found, so their results must never change.
"""

import hashlib
import re
from typing import Literal

__all__ = ["channel_name", "sanitize_queue_name"]

#: The server keeps a channel in a directory, whose 255-byte name has a 9-byte prefix.
MAX_CHANNEL_LENGTH = 246

_SEPARATORS = str.maketrans({"@": ".", "/": ".", "#": ".", "\x06": ".", " ": "_"})
_PLAIN = re.compile(r"[a-zA-Z0-9_-]+(?:\.[a-zA-Z0-9_-]+)*")
_ENCODED = re.compile(r"--[0-9a-f]{24}\Z")


def sanitize_queue_name(name: str) -> str:
    """Return the KubeMQ channel for a Kombu queue or exchange name.

    ``@``, ``/``, ``#`` and ``\\x06`` become dots, a space becomes ``_``, runs of dots collapse
    and outer dots go. A name that is then too long, or still has a character outside
    ``[a-zA-Z0-9._-]``, is shortened and given a digest, so that it stays distinct.
    """
    if not name:
        raise ValueError("A queue name cannot be empty")
    folded = _tidy_dots(name.translate(_SEPARATORS))
    return folded if _is_plain(folded) else _encode(folded or name)


def channel_name(text: str) -> str:
    """Return a channel for any text. Two texts never share one."""
    return text if _is_plain(text) and not _ENCODED.search(text) else _encode(text)


def in_namespace(namespace: str, channel: str) -> str:
    """Return the name under which the server has a channel. A namespace has no dots."""
    if not namespace:
        return channel
    name = f"ns.{namespace}.{channel}"
    return name if len(name) <= MAX_CHANNEL_LENGTH else _encode(name)


def client_id(prefix: str, role: Literal["queues", "pubsub"], number: int = 0) -> str:
    return f"{prefix}-{role}-{number:08x}"


def _is_plain(text: str) -> bool:
    return len(text) <= MAX_CHANNEL_LENGTH and _PLAIN.fullmatch(text) is not None


def _tidy_dots(text: str) -> str:
    return ".".join(filter(None, text.split(".")))


def _encode(text: str) -> str:
    digest = hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:24]
    readable = _tidy_dots(re.sub(r"[^a-zA-Z0-9._-]+", "_", text)[:160])
    return f"{readable}--{digest}"
