"""Learning that a worker has seen all that was on its queues, on any broker.

That the queues are empty is not enough, as a task may be between the server and the worker. But a
message that is sent to each queue arrives behind any such. Priority levels keep no order among
themselves, so a queue that has them must also be empty first.
"""

import uuid
from collections.abc import Callable
from typing import Any

from kombu import Producer

from .._wire import PROBE_TASK


class Probes:
    """It belongs to the worker's thread."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        #: For each round, the queues whose message is still out, and what to call when none is.
        self._rounds: dict[str, tuple[set[str], Callable[[], None]]] = {}
        consumer.strategies[PROBE_TASK] = self._receive

    def send(self, on_back: Callable[[], None]) -> bool:
        """Start a round, unless it is too early. Return whether it was started."""
        source, round_id = self._consumer.task_consumer, uuid.uuid4().hex
        queues = [q for q in source.queues if not (q.exchange and q.exchange.type == "fanout")]
        for queue in filter(_has_priorities, queues):
            if source.channel.queue_declare(queue.name, passive=True).message_count:
                return False
        if not (names := {queue.name for queue in queues}):
            on_back()
            return True
        self._rounds[round_id] = set(names), on_back
        producer = Producer(source.channel, auto_declare=False)
        for name in names:
            producer.publish("", name, headers={"task": PROBE_TASK, "id": round_id, "queue": name})
        return True

    def _receive(self, message: Any, *_: Any) -> None:
        message.ack()
        if (round_id := message.headers["id"]) in self._rounds:
            out, on_back = self._rounds[round_id]
            out.discard(message.headers["queue"])
            if not out:
                del self._rounds[round_id]
                on_back()


def _has_priorities(queue: Any) -> bool:
    return bool(queue.max_priority or (queue.queue_arguments or {}).get("x-max-priority"))
