"""Declarations, and AMQP's rules for matching them. No I/O."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kubemq_celery_common import ConfigurationError, values
from kubemq_celery_common.errors import warn_once

from .channels import TOP_LEVEL, queue_channel

_IGNORED_ARGUMENTS = ("x-dead-letter-exchange", "x-max-length", "x-max-length-bytes")
_NUMBERS: dict[str, Callable[[object], float]] = {
    "x-max-priority": values.count,
    "x-message-ttl": values.seconds,
    "x-expires": values.seconds,
}
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


class QueueSpec(NamedTuple):
    name: str
    max_priority: int = 0
    ttl: float = math.inf
    durable: bool = True
    #: Auto-delete or exclusive: the queue is not meant to outlive its consumer.
    temporary: bool = False
    #: A temporary queue that belongs to one process. It has no channel of its own.
    private: bool = False
    #: For a private one, the seconds after which it goes if it is not used.
    expires: float = math.inf

    @classmethod
    def declared(
        cls,
        name: str,
        arguments: Mapping[str, Any],
        durable: bool,
        auto_delete: bool,
        exclusive: bool,
    ) -> "QueueSpec":
        temporary = auto_delete or exclusive
        # Celery's control and monitoring queues are fed by events alone.
        listens = is_mailbox(name) or name.startswith(("celeryev.", "bcast."))
        private = not listens and (exclusive or (auto_delete and is_generated(name)))
        for key in _IGNORED_ARGUMENTS:
            if key in arguments:
                warn_once(f"KubeMQ ignores the queue argument {key!r}.")
        # A temporary queue goes with its consumer anyway.
        if arguments.get("x-expires") is not None and not temporary:
            warn_once(
                "KubeMQ ignores the queue argument 'x-expires'. The server drops any queue that "
                "has been unused for STORE_MAX_PURGE_INACTIVE; for messages, set x-message-ttl."
            )
        numbers = {}
        for key, read in _NUMBERS.items():
            try:
                if arguments.get(key) is not None:
                    numbers[key] = read(arguments[key])
            except ValueError:
                raise ConfigurationError(
                    f"{key} of queue {name!r} must be a number, 0 or more, not {arguments[key]!r}"
                ) from None
        ttl = numbers.get("x-message-ttl", math.inf) / 1000
        expires, top = numbers.get("x-expires", math.inf) / 1000, numbers.get("x-max-priority", 0)
        return cls(name, int(top), ttl, durable, temporary, private, expires)

    @classmethod
    def of(cls, queue: Any) -> "QueueSpec":
        """Read a Kombu queue, as far as is needed to know its channels."""
        arguments = {"x-max-priority": queue.max_priority, **(queue.queue_arguments or {})}
        flags = map(bool, (queue.durable, queue.auto_delete, queue.exclusive))
        return cls.declared(queue.name, arguments, *flags)

    @property
    def channels(self) -> list[str]:
        return [queue_channel(self.name, level) for level in self.levels]

    @property
    def levels(self) -> range:
        return range(min(self.max_priority, TOP_LEVEL) + 1)

    def level_of(self, priority: int) -> int:
        """Up to TOP_LEVEL each priority has a level. A wider range is spread over them."""
        priority = min(priority, self.max_priority)
        return math.ceil(priority * TOP_LEVEL / max(self.max_priority, TOP_LEVEL))


class Binding(NamedTuple):
    exchange: str
    type: str
    pattern: str
    #: Empty for the listeners, who are reached by an event.
    queue: str


def is_mailbox(exchange: str) -> bool:
    """Whether an exchange carries Kombu's remote control, which needs no bindings."""
    return exchange.endswith(".pidbox")


def is_generated(queue: str) -> bool:
    """Whether a program made up this name, as it does for a queue on which it awaits replies."""
    return bool(_UUID.search(queue))


def is_listener(queue: QueueSpec, exchange: str, exchange_type: str) -> bool:
    """Whether a queue gets this exchange's messages as events, leaving nothing on the server."""
    if is_mailbox(exchange):
        return True
    if exchange_type == "topic":
        return queue.temporary and not queue.durable
    return queue.temporary and exchange_type == "fanout"


def route(bindings: Iterable[Binding], routing_key: str) -> list[Binding]:
    return [binding for binding in bindings if matches(binding, routing_key)]


def matches(binding: Binding, routing_key: str) -> bool:
    if binding.type == "topic":
        return _topic_matches(binding.pattern, routing_key)
    return binding.type == "fanout" or binding.pattern == routing_key


@functools.lru_cache(maxsize=4096)
def _topic_matches(pattern: str, routing_key: str) -> bool:
    """``*`` is one word and ``#`` is none or more. Kombu's own matcher needs one for ``#``."""
    words = routing_key.split(".") if routing_key else []
    used = {0}  # how many words the pattern so far can account for
    for part in pattern.split(".") if pattern else []:
        if part == "#":
            used = set(range(min(used), len(words) + 1))
        else:
            used = {n + 1 for n in used if n < len(words) and part in ("*", words[n])}
        if not used:
            return False
    return len(words) in used
