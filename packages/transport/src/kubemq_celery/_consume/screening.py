"""Deciding whether a message that has arrived is fit for a consumer."""

from kubemq_celery_common.messages import Message
from kubemq_celery_common.timings import timings

from .._model import envelope as env
from .._model.routing import QueueSpec
from .._store.queues import Queues


def screen(server: Queues, queue: QueueSpec, message: Message) -> env.Envelope | None:
    """Return a message's envelope, or else put a copy where the message belongs instead."""
    now = server.client.now()
    if (envelope := env.load(message.body)) is None:
        server.set_aside(queue.name, message)
    elif now > env.expires_at(message, queue.ttl):
        server.dead_letter(queue.name, message, "expired")
    elif server.settings.failed_too_often(queue, message):
        server.dead_letter(queue.name, message, "max_receive_count")
    elif (due := _due(message, envelope)) > now + timings.early_enough:
        early = env.copy(message)
        early.tags[env.DUE] = f"{due:.3f}"
        server.send([server.placed(queue.name, early)])
    else:
        envelope["properties"]["delivery_info"]["redelivered"] = env.FAILURES in message.tags
        return envelope
    return None


def _due(message: Message, envelope: env.Envelope) -> float:
    """Go by the tag, as the ladder does. Another package's producer sends none."""
    return env.number(message, env.DUE) or env.due(env.task_of(envelope))
